"""Combines the metrics and the actor reports of several processes into those of one instance."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter, itemgetter
from typing import Any

from msgspec.structs import replace
from prometheus_client.core import Metric

from bridge import metrics
from bridge.actors.incidents import ENDPOINTS_OF_A_KIND, Incident
from bridge.http.ops.actor_report import Query, Report
from bridge.http.ops.verdict import with_verdict
from bridge.http.ops.vitals import Vitals
from bridge.store.admin import STATES_WORST_FIRST

_from_parent = itemgetter(0)

# Every other metric is a sum. Most of these show the worker that is worst off.
_RULES: dict[str, Callable[[list[float]], float]] = {
    "bridge_mailbox_deepest_messages": max,
    "bridge_mailbox_deepest_bytes": max,
    "bridge_mailbox_oldest_age_seconds": max,
    "bridge_silent_links": max,
    "bridge_draining": max,
    "bridge_stopping": max,
    "bridge_process_open_fds": max,
    "bridge_process_max_fds": min,
    "bridge_subscription_up": min,
    "bridge_partitions_down": max,
    "bridge_credit_budget_bytes": min,
    "bridge_tls_certificate_expiry_timestamp_seconds": min,
    "bridge_build": max,
    "bridge_process_start_time_seconds": _from_parent,
    "bridge_workers": _from_parent,
    "bridge_workers_answering": _from_parent,
}


def combine_metrics(processes: Iterable[list[Metric]]) -> list[Metric]:
    """The parent's metrics come first."""
    by_name: dict[str, list[Metric]] = {}
    for families in processes:
        for family in families:
            by_name.setdefault(family.name, []).append(family)
    return [_combine(families, _RULES.get(name, sum)) for name, families in by_name.items()]


def zeroed(family: Metric) -> Metric:
    return _combine([family], lambda _: 0)


def _combine(families: list[Metric], rule: Callable[[list[float]], float]) -> Metric:
    series: dict[tuple[str, tuple[tuple[str, str], ...]], list[float]] = {}
    for family in families:
        for sample in family.samples:
            series.setdefault((sample.name, tuple(sample.labels.items())), []).append(sample.value)
    combined = Metric(families[0].name, families[0].documentation, families[0].type)
    for (name, labels), values in series.items():
        combined.add_sample(name, dict(labels), rule(values))
    return combined


def combine_reports(
    answers: Mapping[int, Report | None],
    counts: list[Metric],
    incidents: list[Incident],
    query: Query,
) -> Report:
    """`answers` is by worker. `counts` outlast a worker, and `incidents` are the parent's own."""
    reports = {number: report for number, report in answers.items() if report}
    rows = [replace(row, worker=n) for n, report in reports.items() for row in report.actors]
    states = [report.state for report in reports.values()]
    samples = {family.name.removeprefix("bridge_"): family.samples for family in counts}

    def values(field: str) -> list[Any]:
        return [getattr(report, field) for report in reports.values()]

    def total(name: str) -> int:
        return int(samples[name][0].value)

    throttled = Counter(dict.fromkeys(metrics.THROTTLE_REASONS, 0))
    for by_reason in values("throttled_connections"):
        throttled.update(by_reason)
    combined = Report(
        state=min(states, key=STATES_WORST_FIRST.index, default="unsubscribed"),
        connections=sum(values("connections")),
        matched=sum(values("matched")),
        actors=heapq.nlargest(query.limit, rows, key=query.rank),
        suspended_users=sum(values("suspended_users")),
        silent_links=max(values("silent_links"), default=0),
        link_gaps=total("link_gaps"),
        credit_waits=total("credit_waits"),
        throttled_connections=dict(throttled),
        read_pauses={each.labels["reason"]: int(each.value) for each in samples["read_pauses"]},
        read_buffer_bytes=sum(values("read_buffer_bytes")),
        rest_rate_limited=total("rest_rate_limited"),
        workers=len(answers),
        missing_workers=sorted(answers.keys() - reports.keys()),
        incidents=_combine_incidents([incidents, *values("incidents")]),
        vitals=_combine_vitals(values("vitals") or [Vitals()]),
    )
    return with_verdict(combined)


def _combine_incidents(processes: list[list[Incident]]) -> list[Incident]:
    by_age = attrgetter("age")
    kinds: dict[tuple[str, str], list[Incident]] = {}
    for each in sorted((each for listed in processes for each in listed), key=by_age):
        kinds.setdefault((each.event, each.reason), []).append(each)
    combined = []
    for alike in kinds.values():
        endpoints: dict[object, Any] = {}
        for one in sorted((one for each in alike for one in each.endpoints), key=by_age):
            endpoints.setdefault((one.user, one.machine_id), one)
        count, recent = sum(each.count for each in alike), sum(each.recent for each in alike)
        latest = [*endpoints.values()][:ENDPOINTS_OF_A_KIND]
        combined.append(replace(alike[0], count=count, recent=recent, endpoints=latest))
    return combined


def _combine_vitals(workers: list[Vitals]) -> Vitals:
    def union(lists: Iterable[list[str]]) -> list[str]:
        return sorted({text for texts in lists for text in texts})

    # Every other field shows the worker that is worst off.
    rules: dict[str, Callable[[Any], Any]] = {
        **dict.fromkeys(("connections_limit", "crashes", "failed_messages"), sum),
        **dict.fromkeys(("crashing", "store_failures"), union),
    }
    fields = Vitals.__struct_fields__
    return Vitals(*(rules.get(name, max)(map(attrgetter(name), workers)) for name in fields))
