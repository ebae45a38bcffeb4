"""The sending end of a link to another instance.

A parcel waits here for credit, is published once, and is remembered until a report settles it.
After a gap or a silence the link opens a new epoch, and publishes nothing until the receiver has
said how far it got. Only then is it certain which parcels were lost.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from math import inf

from bridge import metrics
from bridge.actors.messages import Overdue, Parcel, Refused, Router, Throttle, Undeliverable
from bridge.actors.pubsub.subscription import PROBE_SECONDS, TRUST_SECONDS
from bridge.actors.pubsub.wire import Batch, Report, Sync
from bridge.actors.router.outcomes import Outcomes
from bridge.protocol import problems
from bridge.protocol.frames import Problem
from bridge.settings import KIB

# Without a report for this long, the link opens a new epoch.
REOPEN_SECONDS = 0.5
# Without a report for this long, it publishes nothing more, and refuses what waits.
SILENCE_SECONDS = TRUST_SECONDS
# A socket is not read while its user has this much waiting on one link.
THROTTLE_BYTES = 512 * KIB
# What a parcel adds to its frames on the wire.
PARCEL_OVERHEAD = 200

# One counter serves all links, so that a link that was forgotten begins with a newer epoch.
_epochs = itertools.count(1)


class _UserQueue:
    __slots__ = ("parcels", "size", "throttled")

    def __init__(self) -> None:
        self.parcels: deque[tuple[Parcel, int, float]] = deque()  # With its size and arrival time.
        self.size = 0
        self.throttled: tuple[int, ...] = ()  # Generations.


class OutboundLink:
    def __init__(self, router: Router, outcomes: Outcomes, now: float) -> None:
        self.waiting_bytes = 0
        self.is_silent = False
        self.used_at = now
        self._router, self._outcomes = router, outcomes
        self._queues: dict[str, _UserQueue] = {}  # By user, in the order of their turns.
        self._unsettled: deque[tuple[Parcel, int, float]] = deque()  # With size and publish time.
        self._unsettled_bytes = self._settled = self._credit = 0
        self._epoch, self._is_open = next(_epochs), False
        self._needs_sync = True
        self._has_asked_for_credit = False
        self._heard_at = 0.0
        self._awaits_report_since = now
        self._absent_since = inf  # Since when Redis has said that nobody listens there.
        self._overdue = 0  # The router has been told of the parcels up to this number.

    @property
    def is_idle(self) -> bool:
        return not self._queues and not self._unsettled

    def add(self, parcel: Parcel, now: float) -> None:
        self.used_at = now
        if self.is_silent:
            self._router.tell(Undeliverable(parcel, problems.TARGET_UNREACHABLE))
            return
        if (queue := self._queues.get(parcel.user)) is None:
            if not self._queues and not self._unsettled:
                self._awaits_report_since = now
            queue = self._queues[parcel.user] = _UserQueue()
        size = parcel.size + PARCEL_OVERHEAD
        queue.parcels.append((parcel, size, now))
        queue.size += size
        self.waiting_bytes += size
        if queue.size > THROTTLE_BYTES and parcel.source_generation not in queue.throttled:
            queue.throttled += (parcel.source_generation,)
            self._router.tell(Throttle(parcel.user, parcel.source_generation, True))

    def next_record(self, room: int, now: float) -> Batch | Sync | None:
        """What to publish now. A batch holds about `room` bytes at most."""
        if self._queues and now - self._heard_at > SILENCE_SECONDS:
            self._reopen()  # The receiver may have died since, and could then never settle them.
        first, before = self._published + 1, self._unsettled_bytes
        parcels = self._take_in_turn(room, now) if self._is_open else []
        wants = self.waiting_bytes
        if self._is_open and wants <= self._credit - self._unsettled_bytes:
            wants = 0
        starts_waiting = bool(wants) and not self._has_asked_for_credit
        if not (parcels or starts_waiting or self._needs_sync):
            return None
        metrics.credit_waits.value += starts_waiting and self._is_open
        self._needs_sync, self._has_asked_for_credit = False, bool(wants)
        if parcels:
            size = self._unsettled_bytes - before
            return Batch(self._epoch, self._settled, wants, first, size, parcels)
        return Sync(self._epoch, self._settled, wants, self._published)

    def _take_in_turn(self, room: int, now: float) -> list[Parcel | None]:
        """One parcel from each user in turn. A user whose parcel lacks credit keeps their place."""
        taken: list[Parcel | None] = []
        queues, record, users = self._queues, self._outcomes.record, list(self._queues)
        for user in users:  # A user who has more goes to the end of both the list and the dict.
            queue = queues[user]
            parcel, size, _ = queue.parcels[0]
            if self._unsettled_bytes + size > self._credit:
                continue
            queue.parcels.popleft()
            queue.size -= size
            self.waiting_bytes -= size
            self._unsettled.append((parcel, size, now))
            self._unsettled_bytes += size
            taken.append(parcel)
            record(parcel, "forwarded")
            del queues[user]
            if queue.parcels:
                queues[user] = queue
                users.append(user)
            if queue.throttled and queue.size <= THROTTLE_BYTES // 2:
                self._unthrottle(user, queue)
            if (room := room - size) <= 0:
                break
        return taken

    def on_report(self, report: Report, now: float) -> None:
        if report.epoch != self._epoch:
            return
        refusals = {refusal.number: refusal for refusal in report.refusals}
        while self._unsettled and self._settled < report.settled:
            parcel, size, _ = self._unsettled.popleft()
            self._unsettled_bytes -= size
            self._settled += 1
            if self._settled <= report.unknown:
                self._give_up([parcel])
            elif refusals and (refusal := refusals.get(self._settled)):
                ids = parcel.message_ids()[-refusal.count :]
                sender = parcel.user, parcel.source_generation
                self._router.tell(Refused(*sender, ids, refusal.problem))
        if not self._is_open and self._unsettled:
            # The receiver never got these, and will accept nothing more of the old epoch.
            metrics.link_gaps.value += 1
            for parcel, _, _ in self._unsettled:
                self._router.tell(Undeliverable(parcel, problems.SERVICE_UNAVAILABLE))
            self._unsettled.clear()
            self._unsettled_bytes = self._overdue = 0
        self._is_open, self.is_silent, self._credit = True, False, report.credit
        self._heard_at = self._awaits_report_since = now
        self._absent_since = inf
        if report.has_gap:
            self._reopen()

    def on_published(self, listeners: object, now: float) -> None:
        """The count of listeners settles nothing, since a replica may pass a message on."""
        if listeners == 0:
            self._absent_since = min(self._absent_since, now)
        elif type(listeners) is int:
            self._absent_since = inf
            return
        if self._is_open:
            self._reopen()

    def on_probe(self, sent_at: float, overdue_before: float) -> None:
        """Judge silence by our own probe, so that our own delay never counts against the peer."""
        if self.is_idle and not self.is_silent:
            return
        quiet = sent_at - self._awaits_report_since
        if quiet > REOPEN_SECONDS:
            self._reopen()
        self._needs_sync |= not self._is_open or self._has_asked_for_credit
        if quiet > SILENCE_SECONDS or sent_at - self._absent_since > PROBE_SECONDS:
            self.is_silent = True
            self._refuse_waiting(problems.TARGET_UNREACHABLE)
        if self._overdue < self._published and self._unsettled:
            told = max(0, self._overdue - self._settled)
            unsettled = itertools.islice(self._unsettled, told, None)
            if overdue := [parcel for parcel, _, at in unsettled if at < overdue_before]:
                self._overdue = self._settled + told + len(overdue)
                self._give_up(overdue)

    def on_suspended(self) -> None:
        self._refuse_waiting(problems.SERVICE_UNAVAILABLE)
        self._reopen()

    def on_subscribed(self, now: float) -> None:
        self._awaits_report_since, self._absent_since = now, inf

    def waiting(self) -> Iterator[tuple[Parcel, int, float]]:
        return itertools.chain.from_iterable(queue.parcels for queue in self._queues.values())

    def senders(self) -> set[tuple[str, int]]:
        """The connections whose messages are not settled, by user and generation."""
        entries = itertools.chain(self.waiting(), self._unsettled)
        return {(parcel.user, parcel.source_generation) for parcel, _, _ in entries}

    @property
    def _published(self) -> int:
        return self._settled + len(self._unsettled)

    def _reopen(self) -> None:
        if self._is_open:
            self._epoch, self._is_open, self._needs_sync = next(_epochs), False, True

    def _give_up(self, parcels: list[Parcel]) -> None:
        for parcel in parcels:
            self._outcomes.record(parcel, "unknown")
        self._router.tell(Overdue(parcels))

    def _refuse_waiting(self, problem: Problem) -> None:
        for parcel, _, _ in self.waiting():
            self._router.tell(Undeliverable(parcel, problem))
        for user, queue in self._queues.items():
            self._unthrottle(user, queue)
        self._queues, self.waiting_bytes = {}, 0

    def _unthrottle(self, user: str, queue: _UserQueue) -> None:
        for generation in queue.throttled:
            self._router.tell(Throttle(user, generation, False))
        queue.throttled = ()
