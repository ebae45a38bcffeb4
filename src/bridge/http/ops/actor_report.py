"""The report behind `/actors`: the instance's state, and the mailboxes of single actors.

It is computed on request, so routing pays nothing for it. The event loop runs between slices of
actors, which means that the figures are spread over some milliseconds.
"""

import asyncio
import heapq
import re
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from itertools import islice
from operator import attrgetter
from time import monotonic
from typing import Any, Self, TypeVar

from msgspec import Struct, field

from bridge import metrics
from bridge.actors.incidents import Incident
from bridge.actors.runtime import Actor
from bridge.actors.supervisor import Supervisor
from bridge.http.ops.vitals import Monitor, Vitals

T = TypeVar("T")

SORTS = ("depth", "bytes", "oldest_age", "high_water", "processed", "refused")
MOST_ROWS = 1000
SLICE = 500
_START_OF_ID = "[0-9a-f-]{0,36}"


class BadQuery(Exception):
    """Names the parameter and the rule, never the value."""


class Row(Struct, gc=False):
    kind: str
    user: str | None
    machine_id: str | None
    depth: int
    bytes: int
    oldest_age: float
    high_water: int
    processed: int
    refused: int
    worker: int = 1


class Finding(Struct):
    level: str  # "problem", "warning" or "notice".
    text: str


class Report(Struct):
    state: str
    connections: int
    matched: int
    actors: list[Row]
    # These have defaults, so that `bridge top` can read an instance that does not send them.
    suspended_users: int = 0
    silent_links: int = 0
    link_gaps: int = 0
    credit_waits: int = 0
    throttled_connections: dict[str, int] = {}  # By reason.
    read_pauses: dict[str, int] = {}  # By reason.
    read_buffer_bytes: int = 0
    rest_rate_limited: int = 0
    workers: int = 1
    missing_workers: list[int] = []  # Those that did not answer.
    verdict: str = ""
    findings: list[Finding] = []  # The worst first.
    incidents: list[Incident] = []
    vitals: Vitals = field(default_factory=Vitals)


class Query(Struct, frozen=True):
    sort: str = "depth"
    limit: int = 50
    kind: str = ""
    user: str = ""  # An id, or the start of one.
    id: str = ""  # The same, for a user or a machine.

    @classmethod
    def from_text(cls, texts: Mapping[str, str]) -> Self:
        """A blank parameter keeps its default. Raises `BadQuery`."""
        given = {name.lower(): text.strip().lower() for name, text in texts.items()}
        if given.keys() - cls.__struct_fields__:
            raise BadQuery(f"the parameters are {', '.join(cls.__struct_fields__)}")
        sort = re.sub("[ -]", "_", given.get("sort") or cls().sort)
        limit = given.get("limit") or str(cls().limit)
        kind, user = given.get("kind", ""), given.get("user", "")
        if sort not in SORTS:
            raise BadQuery(f"sort must be one of {', '.join(SORTS)}")
        if not (re.fullmatch("[0-9]{1,4}", limit) and 1 <= int(limit) <= MOST_ROWS):
            raise BadQuery(f"limit must be a whole number from 1 to {MOST_ROWS}")
        if kind and kind not in metrics.ACTOR_KINDS:
            raise BadQuery(f"kind must be one of {', '.join(metrics.ACTOR_KINDS)}")
        if not re.fullmatch(_START_OF_ID, user):
            raise BadQuery("user must be a user's UUID, or the start of one")
        if not re.fullmatch(_START_OF_ID, either := given.get("id", "")):
            raise BadQuery("id must be the UUID of a user or a machine, or its start, not a name")
        return cls(sort, int(limit), kind, user, either)

    def matches(self, actor: Actor[Any]) -> bool:
        has_id = actor.user.startswith(self.id) or actor.machine.startswith(self.id)
        return has_id and actor.user.startswith(self.user)

    @property
    def rank(self) -> Callable[[Row], Any]:
        """Among equals, such as empty mailboxes, those that have had trouble come first."""
        return attrgetter(self.sort, "depth", "refused", "high_water", "processed")


async def in_slices(items: Iterable[T]) -> AsyncIterator[list[T]]:
    remaining = iter(items)
    while part := list(islice(remaining, SLICE)):
        yield part
        await asyncio.sleep(0)


async def build_report(supervisor: Supervisor, monitor: Monitor, query: Query) -> Report:
    vitals = await monitor.read()
    first_rows: list[Row] = []
    matched = 0
    for kind in [query.kind] if query.kind else metrics.ACTOR_KINDS:
        async for actors in in_slices(list(supervisor.scheduler.kinds[kind].live)):
            rows = [_row(actor) for actor in actors if query.matches(actor)]
            matched += len(rows)
            first_rows = heapq.nlargest(query.limit, first_rows + rows, key=query.rank)
    return Report(
        state=supervisor.state,
        connections=len(supervisor.connections),
        matched=matched,
        actors=first_rows,
        suspended_users=metrics.suspended_users.value,
        silent_links=metrics.silent_links.value,
        link_gaps=metrics.link_gaps.value,
        credit_waits=metrics.credit_waits.value,
        throttled_connections=_by_reason(metrics.throttled_connections),
        read_pauses=_by_reason(metrics.read_pauses),
        read_buffer_bytes=metrics.read_buffer_bytes.value,
        rest_rate_limited=metrics.rest_rate_limited.value,
        incidents=supervisor.journal.incidents.listed(),
        vitals=vitals,
    )


def _by_reason(family: metrics.Family[Any]) -> dict[str, int]:
    return {reason: family.of(reason).value for reason in metrics.THROTTLE_REASONS}


def _row(actor: Actor[Any]) -> Row:
    depth, size, since = actor.backlog() or (0, 0, 0.0)
    return Row(
        kind=actor.KIND,
        user=actor.user or None,
        machine_id=actor.machine or None,
        depth=depth,
        bytes=size,
        oldest_age=round(monotonic() - since, 3) if depth else 0.0,
        high_water=max(actor.high_water, depth),
        processed=actor.processed,
        refused=actor.refused,
    )
