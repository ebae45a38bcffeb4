"""The sending end of a link to another instance.

A parcel waits here for credit, is published once, and is remembered until a report settles it.
After a gap or a silence the link opens a new epoch, and publishes nothing until the receiver has
said how far it got. Only then is it certain which parcels were lost.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from bridge import metrics
from bridge.actors.messages import Overdue, Parcel, Refused, Router, Throttle, Undeliverable
from bridge.actors.pubsub.subscription import PROBE_SECONDS, TRUST_SECONDS
from bridge.actors.pubsub.wire import Batch, Report, Sync
from bridge.actors.router.outcomes import Outcomes
from bridge.protocol import problems
from bridge.protocol.frames import Problem
from bridge.settings import KIB, MIB

# Without a report for this long, the link opens a new epoch.
REOPEN_SECONDS = 0.5
# Without a report for this long, it publishes nothing more, and refuses what waits.
SILENCE_SECONDS = TRUST_SECONDS
# The users who wait on a link share this much room. Past their share, their sockets are not read.
WAITING_BYTES = 16 * MIB
MOST_USER_BYTES = 512 * KIB
LEAST_USER_BYTES = 8 * KIB
# Parcels skip the users' queues while these are empty and the next batch is smaller than this.
READY_BYTES = 256 * KIB
# A small parcel skips them even beside others' backlogs, which leave it this much credit.
SMALL_BYTES = 4 * KIB
# What a parcel adds to its frames on the wire.
PARCEL_OVERHEAD = 200
# A stamped frame has its message id within this many bytes.
ID_BYTES = 80

# One counter serves all links, so that a link that was forgotten begins with a newer epoch.
_epochs = itertools.count(1)


class _UserQueue:
    __slots__ = ("parcels", "size", "throttled")

    def __init__(self) -> None:
        self.parcels: deque[tuple[Parcel, int, float]] = deque()  # With its size and arrival time.
        self.size = 0
        self.throttled: tuple[int, ...] = ()  # Generations.


class _Sent(NamedTuple):
    parcels: list[Parcel]
    size: int
    at: float


class OutboundLink:
    def __init__(self, router: Router, outcomes: Outcomes, now: float) -> None:
        self.waiting_bytes = 0
        self.is_silent = False
        self.used_at = now
        self._router, self._outcomes = router, outcomes
        self._ready: list[Parcel] = []  # The next batch.
        self._ready_bytes = 0
        self._queues: dict[str, _UserQueue] = {}  # By user, in the order of their turns.
        self._unsettled: deque[_Sent] = deque()
        self._settled = self._published = 0  # Parcel numbers.
        self._credit = 0  # What is left after the unsettled and the ready parcels.
        self._epoch, self._is_open = next(_epochs), False
        self._needs_sync = True
        self._has_asked_for_credit = self._is_waiting_for_credit = False
        self._heard_at = 0.0
        self._awaits_report_since = now
        self._absent_since = inf  # Since when Redis has said that nobody listens there.
        self._overdue_before = 0.0  # The router has been told of the batches before this time.

    @property
    def is_idle(self) -> bool:
        return not (self._ready or self._queues or self._unsettled)

    def add(self, parcel: Parcel, now: float) -> None:
        self.used_at = now
        if self.is_silent:
            self._router.tell(Undeliverable(parcel, problems.TARGET_UNREACHABLE))
            return
        if not (self._ready or self._unsettled or self._queues):
            self._awaits_report_since, self._absent_since = now, inf
        size = sum(map(len, parcel.frames)) + PARCEL_OVERHEAD
        self.waiting_bytes += size
        may_skip = not self._queues or (size <= SMALL_BYTES and parcel.user not in self._queues)
        if may_skip and size <= self._credit and self._ready_bytes + size <= READY_BYTES:
            self._ready.append(parcel)
            self._ready_bytes += size
            self._credit -= size
        else:
            self._enqueue(parcel, size, now)

    def _enqueue(self, parcel: Parcel, size: int, now: float) -> None:
        if (queue := self._queues.get(parcel.user)) is None:
            queue = self._queues[parcel.user] = _UserQueue()
        queue.parcels.append((parcel, size, now))
        queue.size += size
        if queue.size > self._user_share() and parcel.source_generation not in queue.throttled:
            queue.throttled += (parcel.source_generation,)
            self._router.tell(Throttle(parcel.user, parcel.source_generation, True))

    def _user_share(self) -> int:
        share = WAITING_BYTES // (len(self._queues) or 1)
        return max(LEAST_USER_BYTES, min(MOST_USER_BYTES, share))

    def next_record(self, room: int, now: float) -> Batch | Sync | None:
        """What to publish now. A batch holds about `room` bytes at most."""
        if self.waiting_bytes and now - self._heard_at > SILENCE_SECONDS:
            self._reopen()  # The receiver may have died since, and could then never settle them.
        if self._is_open and self._queues:
            self._take_in_turn(room)
        # A new epoch or a smaller credit can leave even the ready parcels uncovered.
        has_batch = self._is_open and bool(self._ready) and self._credit >= 0
        wants = self.waiting_bytes - (self._ready_bytes if has_batch else 0)
        if has_batch and wants + SMALL_BYTES <= self._credit:
            wants = 0
        was_waiting = self._is_waiting_for_credit
        self._is_waiting_for_credit = self._is_open and bool(wants)
        metrics.credit_waits.value += self._is_waiting_for_credit and not was_waiting

        if not (has_batch or self._needs_sync or (wants and not self._has_asked_for_credit)):
            return None
        self._needs_sync, self._has_asked_for_credit = False, bool(wants)
        if not has_batch:
            return Sync(self._epoch, self._settled, wants, self._published)
        sent, first = _Sent(self._ready, self._ready_bytes, now), self._published + 1
        self._ready, self._ready_bytes = [], 0
        self.waiting_bytes -= sent.size
        self._published += len(sent.parcels)
        self._unsettled.append(sent)
        self._outcomes.record_forwarded(sent.parcels)
        return Batch(self._epoch, self._settled, wants, first, sent.size, [*sent.parcels])

    def _take_in_turn(self, room: int) -> None:
        """One parcel from each user in turn, until the one whose turn it is lacks credit."""
        queues = self._queues
        while queues and self._ready_bytes < room:
            queue = queues[user := next(iter(queues))]
            parcel, size, _ = queue.parcels[0]
            if size + SMALL_BYTES > self._credit:
                return
            queue.parcels.popleft()
            queue.size -= size
            self._ready.append(parcel)
            self._ready_bytes += size
            self._credit -= size
            del queues[user]
            if queue.parcels:
                queues[user] = queue
            if queue.throttled and queue.size <= self._user_share() // 2:
                self._unthrottle(user, queue)

    def on_report(self, report: Report, now: float) -> None:
        if report.epoch != self._epoch:
            return
        while self._unsettled and self._settled < report.settled:
            parcels, before = self._unsettled.popleft().parcels, self._settled
            self._settled += len(parcels)
            if self._settled <= report.unknown_up_to:
                self._give_up(parcels)
            for refusal in report.refusals:
                if before < refusal.number <= self._settled:
                    parcel = parcels[refusal.number - before - 1]
                    sender = parcel.user, parcel.source_generation
                    ids = parcel.message_ids()[-refusal.count :]
                    self._router.tell(Refused(*sender, ids, refusal.problem))
        if not self._is_open and self._unsettled:
            # The receiver never got these, and will accept nothing more of the old epoch.
            metrics.link_gaps.value += 1
            for parcel in self._unsettled_parcels():
                self._router.tell(Undeliverable(parcel, problems.SERVICE_UNAVAILABLE))
            self._unsettled.clear()
            self._published = self._settled
        used = self._ready_bytes + sum(sent.size for sent in self._unsettled)
        self._is_open, self.is_silent, self._credit = True, False, report.credit - used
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
        for sent in self._unsettled:
            if self._overdue_before <= sent.at < overdue_before:
                self._give_up(sent.parcels)
        self._overdue_before = max(self._overdue_before, overdue_before)

    def on_suspended(self) -> None:
        self._refuse_waiting(problems.SERVICE_UNAVAILABLE)
        self._reopen()

    def on_subscribed(self, now: float) -> None:
        self._awaits_report_since, self._absent_since = now, inf

    def waiting(self) -> list[Parcel]:
        queued = (parcel for queue in self._queues.values() for parcel, _, _ in queue.parcels)
        return [*self._ready, *queued]

    def waiting_since(self) -> float:
        return min((queue.parcels[0][2] for queue in self._queues.values()), default=self.used_at)

    def targets_by_sender(self) -> dict[tuple[str, int], set[int]]:
        """For each user and generation with unsettled messages, their targets' generations."""
        targets = defaultdict(set)
        for parcel in itertools.chain(self.waiting(), self._unsettled_parcels()):
            targets[parcel.user, parcel.source_generation].add(parcel.target_generation)
        return targets

    def _unsettled_parcels(self) -> Iterator[Parcel]:
        return itertools.chain.from_iterable(sent.parcels for sent in self._unsettled)

    def _reopen(self) -> None:
        if self._is_open:
            self._epoch, self._is_open, self._needs_sync = next(_epochs), False, True
            self._credit = 0

    def _give_up(self, parcels: list[Parcel]) -> None:
        """For published parcels that may or may not have arrived."""
        for parcel in parcels:
            self._outcomes.record(parcel, "unknown")
            parcel.frames = [frame[:ID_BYTES] for frame in parcel.frames]  # For a late report.
        self._router.tell(Overdue(parcels))

    def _refuse_waiting(self, problem: Problem) -> None:
        for parcel in self.waiting():
            self._router.tell(Undeliverable(parcel, problem))
        for user, queue in self._queues.items():
            self._unthrottle(user, queue)
        self._ready, self._queues, self._ready_bytes, self.waiting_bytes = [], {}, 0, 0

    def _unthrottle(self, user: str, queue: _UserQueue) -> None:
        for generation in queue.throttled:
            self._router.tell(Throttle(user, generation, False))
        queue.throttled = ()
