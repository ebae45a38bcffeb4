"""The receiving ends of links from other instances, and the credit that they share.

Credit bounds what can pile up in Redis for this instance, which Redis would otherwise answer by
dropping the subscription. A link has standing credit that follows its recent traffic, and can ask
for a grant of more. Each kind adds up to about one budget over all links.
"""

from collections.abc import Iterator
from typing import NamedTuple

from bridge import metrics
from bridge.actors.messages import Router
from bridge.actors.pubsub.wire import Batch, Refusal, Report, Sync
from bridge.protocol import problems
from bridge.settings import KIB, MIB

# Every link has this much, so that small messages never wait for a grant.
LEAST_CREDIT = 16 * KIB
# A grant is at least this large if it is wanted, because no parcel is larger.
GRANT_BYTES = 512 * KIB
MOST_BUDGET = 2 * MIB
# The budget shrinks while probes take longer than this, since they queue behind the data.
TIMELY_PROBE_SECONDS = 0.2
# A sender that has not used its grant in this long has stopped, so others get that credit.
GRANT_SECONDS = 0.4
# By now a sender that has been quiet has discarded its credit.
INACTIVE_SECONDS = 5.0
# A quiet link is forgotten after this, which is far longer than its sender remembers it.
FORGET_SECONDS = 3600.0


class _Link:
    def __init__(self, accepted: int) -> None:
        self.epoch = 0
        self.accepted = self.unknown_up_to = accepted
        self.has_gap = False
        self.refusals: list[Refusal] = []  # Until the sender confirms them.
        self.standing = LEAST_CREDIT
        self.granted = self.wants = 0
        self.unreported_bytes = 0
        self.heard_at = 0.0


class Position(NamedTuple):
    """How far a link had got when the router was asked to flush."""

    origin: str
    epoch: int
    accepted: int


class InboundLinks:
    def __init__(self, router: Router) -> None:
        self.unreported: set[str] = set()
        self.is_urgent = False  # Whether the next reports should go without the usual delay.
        self._router = router
        self._links: dict[str, _Link] = {}
        self._active: dict[str, _Link] = {}
        self._asking: dict[str, _Link] = {}  # Those that wait for a grant, in turn.
        self._budget = MOST_BUDGET

    def on_sync(self, origin: str, sync: Sync, now: float) -> None:
        link = self._links.get(origin) or self._links.setdefault(origin, _Link(sync.published))
        if sync.epoch < link.epoch:
            return
        if sync.epoch > link.epoch:
            link.epoch, link.has_gap = sync.epoch, False
            link.standing, link.granted = LEAST_CREDIT, 0
            if sync.published < link.accepted:  # The sender had forgotten the link.
                link.accepted, link.unknown_up_to, link.refusals = sync.published, 0, []
        elif sync.published > link.accepted:
            link.has_gap = True
        self._note(origin, link, sync, now)
        self.is_urgent = True

    def on_batch(self, origin: str, batch: Batch, now: float) -> None:
        if (link := self._links.get(origin)) is None or batch.epoch != link.epoch:
            return
        self._note(origin, link, batch, now)
        if link.has_gap or batch.first != link.accepted + 1:
            self.is_urgent |= not link.has_gap
            link.has_gap = True
            return
        for parcel in batch.parcels:
            link.accepted += 1
            if parcel is None:
                self.refuse(origin, Refusal(link.accepted, 0, problems.SERVICE_UNAVAILABLE))
            else:
                parcel.origin, parcel.number = origin, link.accepted
                self._router.tell(parcel)
        link.unreported_bytes += batch.size
        link.granted = max(0, link.granted - batch.size)
        self.is_urgent |= bool(batch.wants) or 2 * link.unreported_bytes >= link.standing

    def refuse(self, origin: str, refusal: Refusal) -> None:
        self._links[origin].refusals.append(refusal)

    def _note(self, origin: str, link: _Link, record: Sync | Batch, now: float) -> None:
        link.heard_at, link.wants = now, record.wants
        if not record.wants:
            link.granted = 0
        if link.refusals:
            link.refusals = [each for each in link.refusals if each.number > record.settled]
        self._active[origin] = link
        self.unreported.add(origin)

    def positions(self) -> list[Position]:
        """The links that are due a report, which includes any that get a grant now."""
        self._grant()
        links, due, self.unreported = self._links, self.unreported, set()
        self.is_urgent = False
        return [Position(origin, links[origin].epoch, links[origin].accepted) for origin in due]

    def reports(self, positions: list[Position]) -> Iterator[tuple[str, Report]]:
        """Call once the router and the connections have handled all up to these positions."""
        share = self._budget // max(1, len(self._active))
        for origin, epoch, accepted in positions:
            if (link := self._links[origin]).epoch == epoch:
                recent = max(link.standing // 2, 4 * link.unreported_bytes)
                link.standing, link.unreported_bytes = max(LEAST_CREDIT, min(recent, share)), 0
                refusals = [each for each in link.refusals if each.number <= accepted]
                credit = link.standing + link.granted
                yield (
                    origin,
                    Report(epoch, accepted, refusals, credit, link.has_gap, link.unknown_up_to),
                )

    def _grant(self) -> None:
        for origin, link in self._active.items():
            if link.granted < min(link.wants, GRANT_BYTES):
                self._asking.setdefault(origin, link)
        if not self._asking:
            return
        # What is left of a grant is too small to use, and must not keep others from the budget.
        for link in self._asking.values():
            link.granted = 0
        free = self._budget - sum(link.granted for link in self._active.values())
        share = max(GRANT_BYTES, self._budget // (len(self._asking) + 1))
        for origin, link in list(self._asking.items()):
            if (grant := min(link.wants, share)) > free:
                break
            link.granted, free = grant, free - grant
            del self._asking[origin]
            self.unreported.add(origin)

    def on_probe(self, sent_at: float, latency: float) -> None:
        factor = min(1.5, TIMELY_PROBE_SECONDS / max(latency, 1e-6))
        self._budget = max(GRANT_BYTES, min(MOST_BUDGET, int(self._budget * factor)))
        metrics.credit_budget.set(self, self._budget)
        for origin, link in list(self._links.items()):
            quiet = sent_at - link.heard_at
            if quiet > GRANT_SECONDS:
                link.granted = link.wants = 0
                self._asking.pop(origin, None)
            if quiet > INACTIVE_SECONDS:
                link.standing = LEAST_CREDIT
                self._active.pop(origin, None)
            if quiet > FORGET_SECONDS:
                del self._links[origin]
        self.is_urgent |= bool(self._asking)
