"""What the instance counts. Plain numbers, cheap to add to; the operations port exports them."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import product
from typing import Any, Generic, TypeVar

from bridge.protocol.codes import CloseCode, ErrorCode

T = TypeVar("T")

ACTOR_KINDS = ("connection", "directory", "router", "pubsub")
TASKS = (
    *("pings", "lease_renewals", "login_checks", "revision_checks", "lease_releases"),
    *("last_seen_updates", "audit_checks", "usage_sharing", "loop_lag"),
    *("roster_recovery", "lease_recovery", "history_writes", "trace_writes"),
    *("fleet_reports", "drain"),
    *("main_port", "ops_port", "tls_reload", "memory_release", "health_checks"),
    "worker",  # A whole process, which its parent replaces.
)
STORES = ("postgres", "redis", "sessions")
THROTTLE_REASONS = ("overload", "credit", "memory")

# Reading the clock for every message would cost more than the message. One in this many is
# timed; a prime, so that the sample does not fall into step with the traffic.
SAMPLE_EVERY = 31

_SECONDS = (1e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.5, 1, 5)
_POWERS_OF_TWO = tuple(1 << power for power in range(13))


class Counter:
    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value = 0


class Gauge(Counter):
    __slots__ = ()


class PartitionedGauge:
    """A gauge that combines one value from each partition."""

    def __init__(self, gauge: Gauge, combine: Callable[[Iterable[int]], int]) -> None:
        self._gauge, self._combine = gauge, combine
        self._values: dict[object, int] = {}
        self.value = 0

    def set(self, owner: object, value: int | None) -> None:
        """None withdraws the owner's value."""
        self._values.pop(owner, None)
        if value is not None:
            self._values[owner] = value
        self._gauge.value = self.value = self._combine(self._values.values() or [0])


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


@dataclass(frozen=True)
class Family(Generic[T]):
    """One metric, with every series made up front so that each exists at zero."""

    name: str
    meaning: str
    labels: tuple[str, ...]
    series: dict[tuple[str, ...], T]

    def of(self, *labels: str) -> T:
        return self.series[labels]


FAMILIES: list[Family[Any]] = []


def _family(
    name: str, meaning: str, labels: dict[str, Iterable[str]], new_series: Callable[[], T]
) -> Family[T]:
    series = {key: new_series() for key in product(*labels.values())}
    FAMILIES.append(family := Family(f"bridge_{name}", meaning, tuple(labels), series))
    return family


def _counter(name: str, meaning: str, **labels: Iterable[str]) -> Family[Counter]:
    return _family(f"{name}_total", meaning, labels, Counter)


def _gauges(name: str, meaning: str, **labels: Iterable[str]) -> Family[Gauge]:
    return _family(name, meaning, labels, Gauge)


def _gauge(name: str, meaning: str) -> Gauge:
    return _gauges(name, meaning).of()


def _histogram(
    name: str, meaning: str, bounds: tuple[float, ...] = _SECONDS, /, **labels: Iterable[str]
) -> Family[Histogram]:
    return _family(name, meaning, labels, lambda: Histogram(bounds))


actor_processed = _counter("actor_processed", "Mailbox messages handled.", kind=ACTOR_KINDS)
actor_refused = _counter("actor_refused", "Messages that a full mailbox refused.", kind=ACTOR_KINDS)
actor_crashes = _counter("actor_crashes", "Actors that crashed.", kind=ACTOR_KINDS)
task_crashes = _counter("task_crashes", "Background tasks that crashed.", task=TASKS)
actor_wait = _histogram(
    "actor_wait_seconds", "Time a batch waited in its mailbox, sampled.", kind=ACTOR_KINDS
)
actor_handling = _histogram(
    "actor_handling_seconds", "Time to handle a batch, I/O included, sampled.", kind=ACTOR_KINDS
)
actor_batch = _histogram(
    "actor_batch_messages", "Messages in a batch, sampled.", _POWERS_OF_TWO, kind=ACTOR_KINDS
)

upgrades = _counter(
    "upgrades",
    "WebSocket upgrade requests, by HTTP status.",
    status=("101", "400", "401", "403", "429", "503"),
)
handshakes = _counter(
    "handshakes",
    "Upgraded sockets, by how their hello ended.",
    outcome=(
        "welcomed",
        "abandoned",
        ErrorCode.INVALID_MESSAGE,
        ErrorCode.UNSUPPORTED_PROTOCOL,
        ErrorCode.ENDPOINT_REVOKED,
        ErrorCode.ENDPOINT_LIMIT_EXCEEDED,
        ErrorCode.SERVICE_UNAVAILABLE,
    ),
)
closes = _counter(
    "closes",
    "Connections ended: by the close code we sent, by the peer's close, or by a lost link.",
    code=("peer", "lost", *(str(code) for code in CloseCode if code != CloseCode.NORMAL)),
)

messages = _counter(
    "messages",
    "Agent messages, by result and by whether they crossed instances.",
    result=(
        "delivered",
        "forwarded",
        "fenced",
        "unknown",
        "target_closed",
        "sender_closed",
        "routing_stopped",
        ErrorCode.INVALID_MESSAGE,
        ErrorCode.PAYLOAD_TOO_LARGE,
        ErrorCode.RATE_LIMITED,
        ErrorCode.TARGET_UNAVAILABLE,
        ErrorCode.TARGET_OFFLINE,
        ErrorCode.TARGET_BUSY,
        ErrorCode.STALE_ROUTE,
        ErrorCode.SERVICE_UNAVAILABLE,
    ),
    path=("local", "remote"),
)
received_bytes = _counter("received_bytes", "Bytes of text messages read from endpoints.").of()
routing_latency = _histogram(
    "routing_latency_seconds",
    "Time from reading a message to writing it to its target's socket unqueued, sampled.",
    path=("local", "remote"),
)
publish_batch = _histogram(
    "publish_batch_messages", "Agent messages in one batch to another instance.", _POWERS_OF_TWO
).of()

throttled_connections = _gauges(
    "throttled_connections", "Sockets that the instance is not reading.", reason=THROTTLE_REASONS
)
read_pauses = _counter(
    "read_pauses", "Times that the instance stopped reading a socket.", reason=THROTTLE_REASONS
)
read_buffer_bytes = _gauge("read_buffer_bytes", "Memory reserved for large unfinished messages.")
rest_rate_limited = _counter("rest_rate_limited", "REST requests that got 429.").of()

store_latency = _histogram("store_latency_seconds", "Time of a store call.", store=STORES)
store_errors = _counter("store_errors", "Store calls that failed.", store=STORES)
subscription_losses = _counter("subscription_losses", "Times the subscription was lost.").of()
probe_latency = _histogram(
    "subscription_probe_seconds", "Time for a probe to come back over the subscription."
).of()
data_losses = _counter("redis_data_losses", "Times Redis may have lost or set back data.").of()
suspended_users = PartitionedGauge(
    _gauge("suspended_users", "Users whose messages are refused until recovery."), sum
)
link_gaps = _counter("link_gaps", "Times that messages to another instance were found lost.").of()
silent_links = PartitionedGauge(
    _gauge("silent_links", "Instances that have stopped answering this one."), sum
)
credit_waits = _counter("credit_waits", "Times that a link began to wait for credit.").of()
credit_budget = PartitionedGauge(
    _gauge("credit_budget_bytes", "Credit that this instance shares among senders."), min
)
bus_unreadable = _counter("bus_unreadable", "Unreadable items on this instance's channel.").of()

loop_lag = _histogram("event_loop_lag_seconds", "How late the event loop ran a timer.").of()
logs_dropped = _counter("log_records_dropped", "Log records lost to a stalled reader.").of()
