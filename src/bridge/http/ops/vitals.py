"""The facts behind the verdict that no single reading gives: recent trends, and the stores' health.

The stores are checked only while somebody asks for reports, and at most once a second.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic
from uuid import UUID

from msgspec import Struct

from bridge import metrics
from bridge.actors.incidents import RECENT_SECONDS
from bridge.actors.supervisor import Supervisor
from bridge.store.errors import StoreUnavailable, recent_failures

CHECK_INTERVAL = 1.0
# A report waits this long for a check, well within the 2 s that a worker has for its answer.
CHECK_WAIT_SECONDS = 1.0
# For this long, the last check's result may be used without waiting for the next.
FRESH_SECONDS = 3.0
# Several ids reach several masters of a cluster.
_NOBODY = [str(UUID(int=number)) for number in range(8)]
_OUR_FAILURES = "service_unavailable", "unknown", "routing_stopped"


class Vitals(Struct):
    connections_limit: int = 0
    partitions: int = 1
    partitions_down: int = 0
    registry_failure: str = ""
    sessions_failure: str = ""
    crashing: list[str] = []
    # The rest are about the last `RECENT_SECONDS`.
    store_failures: list[str] = []
    crashes: int = 0
    failed_messages: int = 0
    overloaded_seconds: int = 0
    loop_lag: float = 0.0  # The mean.


class _Sample(Struct):
    crashes: int
    failed_messages: int
    lag: float  # The sum over all of these timers.
    timers: int
    is_overloaded: bool


def _sample() -> _Sample:
    crashes = *metrics.actor_crashes.series.values(), *metrics.task_crashes.series.values()
    messages = metrics.messages.series.items()
    return _Sample(
        crashes=sum(counter.value for counter in crashes),
        failed_messages=sum(c.value for (result, _), c in messages if result in _OUR_FAILURES),
        lag=metrics.loop_lag.total,
        timers=sum(metrics.loop_lag.counts),
        is_overloaded=metrics.throttled_connections.of("overload").value > 0,
    )


class _StoreCheck:
    def __init__(self, store: str, call: Callable[[], Awaitable[object]]) -> None:
        self._store, self._call = store, call
        self._wanted, self._ended = asyncio.Event(), asyncio.Event()
        self._asked_at = self._ended_at = float("-inf")
        self._failure = ""

    async def run(self) -> None:
        while True:
            await self._wanted.wait()
            try:
                await self._call()
                self._failure = ""
            except StoreUnavailable as failure:
                self._failure = str(failure)
            self._ended_at = monotonic()
            self._wanted.clear()
            self._ended.set()

    async def failure(self) -> str:
        """Why the store cannot be used, or an empty text."""
        now = monotonic()
        if not self._wanted.is_set() and now - self._asked_at >= CHECK_INTERVAL:
            self._asked_at = now
            self._ended.clear()
            self._wanted.set()
        is_fresh = now - self._ended_at < FRESH_SECONDS
        if is_fresh and (self._failure or now - self._asked_at < CHECK_WAIT_SECONDS):
            return self._failure
        if not self._ended.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    self._ended.wait(), self._asked_at + CHECK_WAIT_SECONDS - now
                )
        if self._ended.is_set():
            return self._failure
        return f"{self._store}: no answer within {CHECK_WAIT_SECONDS:g} s"


class Monitor:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._stores = supervisor, supervisor.stores
        self._samples = deque([_sample()], RECENT_SECONDS)
        registry = "PostgreSQL" if supervisor.settings.database_url else "SQLite"
        self._checks = (
            _StoreCheck(registry, lambda: self._stores.registry.revisions(_NOBODY[:1])),
            _StoreCheck("the session store", self._read_sessions),
        )
        supervisor.supervise("health_checks", self._keep_sampling)
        for check in self._checks:
            supervisor.supervise("health_checks", check.run)

    async def _keep_sampling(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._samples.append(_sample())

    async def _read_sessions(self) -> None:
        if len(await self._stores.sessions.users(_NOBODY)) < len(_NOBODY):
            raise StoreUnavailable("the session store: some reads fail")

    async def read(self) -> Vitals:
        registry, sessions = await asyncio.gather(*(check.failure() for check in self._checks))
        supervisor, first, last = self._supervisor, self._samples[0], _sample()
        return Vitals(
            connections_limit=supervisor.settings.max_connections,
            partitions=len(self._stores.partitions),
            partitions_down=supervisor.partitions_down,
            registry_failure=registry,
            sessions_failure=sessions,
            crashing=supervisor.crashing,
            store_failures=recent_failures(RECENT_SECONDS),
            crashes=last.crashes - first.crashes,
            failed_messages=last.failed_messages - first.failed_messages,
            overloaded_seconds=sum(sample.is_overloaded for sample in self._samples),
            loop_lag=round((last.lag - first.lag) / max(1, last.timers - first.timers), 4),
        )
