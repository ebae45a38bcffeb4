"""Says in words what is wrong with an instance. The page and `bridge top` both show this."""

from collections.abc import Iterator

from msgspec.structs import replace

from bridge.actors.incidents import RECENT_SECONDS
from bridge.http.ops.actor_report import Finding, Report

NEARLY_FULL = 0.9
# Clients' mistakes become a warning at this many, or at this share of the connections if more.
MANY_MISTAKES, MANY_MISTAKES_SHARE = 5, 0.01
OVERLOADED_SECONDS = 3
LAG_SECONDS = 0.1

_LATELY = f"in the last {RECENT_SECONDS} s"
_EVENTS = {
    "upgrade.refused": ("upgrade", "refused"),
    "hello.refused": ("hello", "refused"),
    "connection.closed": ("connection", "closed"),
    "worker.ended": ("worker", "lost"),
}


def with_verdict(report: Report) -> Report:
    mistakes = sum(each.recent for each in report.incidents if each.cause == "client")
    are_many = mistakes >= max(MANY_MISTAKES, MANY_MISTAKES_SHARE * report.connections)
    findings = [Finding("problem", text) for text in _problems(report)]
    findings += [Finding("warning", text) for text in _warnings(report)]
    level = "warning" if are_many else "notice"
    findings += [Finding(level, text) for text in _incidents(report, "client")]
    return replace(report, verdict=_verdict(report, findings), findings=findings)


def _verdict(report: Report, findings: list[Finding]) -> str:
    if report.state != "serving":
        return report.state
    if report.suspended_users:  # The subscription can be up while users wait for their recovery.
        return "suspended"
    levels = {finding.level for finding in findings}
    if "problem" in levels:
        return "degraded"
    return "serving with warnings" if "warning" in levels else "serving"


def _problems(report: Report) -> Iterator[str]:
    """What keeps users from being served at this moment."""
    vitals = report.vitals
    if report.state in ("draining", "stopping"):
        yield f"The instance is {report.state}, and refuses new connections"
    if vitals.partitions_down == vitals.partitions:
        yield "Redis cannot be used, so messages and new connections are refused"
    elif vitals.partitions_down:
        down = f"{vitals.partitions_down} of {vitals.partitions} partitions"
        yield f"Redis cannot be used for {down}, whose users are refused"
    if vitals.registry_failure:
        yield f"Hellos and REST calls cannot be served. {vitals.registry_failure}"
    if vitals.sessions_failure:
        yield f"Logins cannot be checked. {vitals.sessions_failure}"
    if report.suspended_users:
        yield f"Sends are refused for {_counted(report.suspended_users, 'suspended user')}"
    if report.connections >= vitals.connections_limit > 0:
        yield f"The instance is full, at {_counted(report.connections, 'connection')}"
    if vitals.crashing:
        yield f"Background work keeps crashing: {', '.join(vitals.crashing)}"
    if report.missing_workers:
        yield f"Workers are not answering: worker {', '.join(map(str, report.missing_workers))}"


def _warnings(report: Report) -> Iterator[str]:
    """What slows users, is about to fail, or has just failed through no fault of a client."""
    vitals = report.vitals
    if NEARLY_FULL * vitals.connections_limit <= report.connections < vitals.connections_limit:
        yield f"Nearly full: {report.connections:,} of {vitals.connections_limit:,} connections"
    if vitals.overloaded_seconds >= OVERLOADED_SECONDS:
        yield f"Overloaded: senders were throttled for {vitals.overloaded_seconds} s {_LATELY}"
    if vitals.loop_lag >= LAG_SECONDS:
        yield f"The event loop ran {vitals.loop_lag * 1000:,.0f} ms late on average {_LATELY}"
    if waiting := report.throttled_connections.get("memory"):
        yield f"Read buffers are used up, with {_counted(waiting, 'connection')} waiting"
    if report.silent_links:
        yield f"No answer from {_counted(report.silent_links, 'other instance')}"
    if vitals.crashes:
        yield f"{_counted(vitals.crashes, 'actor or task', 'actors or tasks')} crashed {_LATELY}"
    if vitals.failed_messages:
        yield f"The bridge failed to route {_counted(vitals.failed_messages, 'message')} {_LATELY}"
    for failure in vitals.store_failures:
        if failure not in (vitals.registry_failure, vitals.sessions_failure):
            yield f"A store call failed {_LATELY}. {failure}"
    yield from _incidents(report, "bridge")


def _incidents(report: Report, cause: str) -> Iterator[str]:
    for each in sorted(report.incidents, key=lambda each: (each.event, each.reason)):
        if each.recent and each.cause == cause:
            noun, verb = _EVENTS[each.event]
            code = f" with {each.code}" if each.code else ""
            reason = f": {each.reason}" if each.reason else ""
            yield f"{_counted(each.recent, noun)} {verb}{code} {_LATELY}{reason}"


def _counted(count: int, one: str, many: str = "") -> str:
    return f"1 {one}" if count == 1 else f"{count:,} {many or one + 's'}"
