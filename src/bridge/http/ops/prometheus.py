"""The instance in Prometheus's text format: what it has counted, and gauges read at the scrape."""

import os
import platform
import resource
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from bridge import __version__, metrics
from bridge.actors.runtime import Kind
from bridge.actors.supervisor import Supervisor
from bridge.http.ops.actor_report import in_slices
from bridge.http.transport.http_sockets import file_limit
from bridge.http.transport.tls_transport import Certificate

_STARTED_AT = time.time()
# In the order of the figures in `_mailboxes`.
_MAILBOX_GAUGES = {
    "actors": "Live actors.",
    "mailbox_messages": "Messages in all mailboxes, send queues included.",
    "mailbox_bytes": "Bytes in all mailboxes, send queues included.",
    "mailbox_deepest_messages": "Messages in the mailbox that has most.",
    "mailbox_deepest_bytes": "Bytes in the mailbox that has most.",
    "mailbox_oldest_age_seconds": "Age of the oldest message that waits.",
}


@dataclass
class _Collected(Collector):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def as_text(families: list[Metric]) -> bytes:
    return generate_latest(_Collected(families))


async def read_gauges(supervisor: Supervisor, tls: Certificate | None) -> list[Metric]:
    gauges = await _mailboxes(supervisor.scheduler.kinds.values())
    gauges += [*_instance(supervisor, tls), *await read_gauges_of_process()]
    gauges += [_counted(family) for family in metrics.FAMILIES if _holds(family, metrics.Gauge)]
    return gauges + worker_gauges(1, answering=1)


def read_counts() -> list[Metric]:
    """The counters and histograms: all that only grows."""
    counts = [_counted(family) for family in metrics.FAMILIES if not _holds(family, metrics.Gauge)]
    cpu = CounterMetricFamily("bridge_process_cpu_seconds", "CPU time used.", time.process_time())
    return [*counts, cpu]


async def read_gauges_of_process() -> list[Metric]:
    return [*_process(await _count_open_files())]


def worker_gauges(workers: int, answering: int) -> list[Metric]:
    return [
        _gauge("workers", "Processes that should serve the main port.", workers),
        _gauge("workers_answering", "Workers that answered this scrape in time.", answering),
    ]


def _holds(family: metrics.Family[Any], kind: type) -> bool:
    return isinstance(next(iter(family.series.values())), kind)


def _counted(family: metrics.Family[Any]) -> Metric:
    if not _holds(family, metrics.Histogram):
        kind = GaugeMetricFamily if _holds(family, metrics.Gauge) else CounterMetricFamily
        numbers = kind(family.name, family.meaning, labels=family.labels)
        for labels, number in family.series.items():
            numbers.add_metric(labels, number.value)
        return numbers
    histograms = HistogramMetricFamily(family.name, family.meaning, labels=family.labels)
    for labels, histogram in family.series.items():
        bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
        buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
        histograms.add_metric(labels, buckets, histogram.total)
    return histograms


async def _mailboxes(kinds: Iterable[Kind]) -> list[Metric]:
    gauges = [
        GaugeMetricFamily(f"bridge_{name}", meaning, labels=["kind"])
        for name, meaning in _MAILBOX_GAUGES.items()
    ]
    for kind in kinds:
        actors, backlogs = list(kind.live), []
        async for part in in_slices(actors):
            backlogs += [backlog for actor in part if (backlog := actor.backlog())]
        now = time.monotonic()
        depths, sizes, since = zip((0, 0, now), *backlogs, strict=True)
        figures = len(actors), sum(depths), sum(sizes), max(depths), max(sizes), now - min(since)
        for gauge, figure in zip(gauges, figures, strict=True):
            gauge.add_metric([kind.name], figure)
    return [*gauges]


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"bridge_{name}", meaning, value)


def _instance(supervisor: Supervisor, tls: Certificate | None) -> Iterator[Metric]:
    settings, is_up = supervisor.settings, supervisor.is_subscribed
    budget, free = settings.instance_queue_bytes, supervisor.queue_budget.free
    yield _gauge("connections", "Open WebSockets.", len(supervisor.connections))
    yield _gauge("connections_limit", "Most WebSockets allowed.", settings.max_connections)
    yield _gauge("send_queue_bytes", "Bytes in all send queues.", budget - free)
    yield _gauge("send_queue_limit_bytes", "Most bytes allowed in all send queues.", budget)
    yield _gauge(
        "read_buffer_limit_bytes",
        "Most memory allowed for large unfinished messages.",
        settings.instance_read_bytes,
    )
    yield _gauge("subscription_up", "1 while probes return through Redis.", is_up)
    yield _gauge(
        "partitions_down", "Partitions whose probes do not return.", supervisor.partitions_down
    )
    yield _gauge("draining", "1 from the start of a drain until shutdown.", supervisor.is_draining)
    yield _gauge("stopping", "1 while the instance shuts down.", supervisor.is_stopping)
    yield _gauge(
        "tls_certificate_expiry_timestamp_seconds",
        "When the served certificate expires, Unix time; 0 without TLS.",
        tls.expires_at.timestamp() if tls else 0,
    )
    build = {"version": __version__, "python": platform.python_version()}
    yield InfoMetricFamily("bridge_build", "Versions of the bridge and of Python.", build)


def _process(open_files: int) -> Iterator[Metric]:
    yield _gauge("process_start_time_seconds", "When the process started, Unix time.", _STARTED_AT)
    yield _gauge("process_open_fds", "Open files, sockets included.", open_files)
    yield _gauge("process_max_fds", "The limit on open files.", file_limit())
    with suppress(FileNotFoundError):  # Linux only.
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        resident = pages * resource.getpagesize()
        yield _gauge("process_resident_memory_bytes", "Resident memory.", resident)


async def _count_open_files() -> int:
    # prometheus_client's collector would block the event loop while it lists a file per socket.
    with os.scandir("/dev/fd") as files:
        return sum([len(part) async for part in in_slices(files)])
