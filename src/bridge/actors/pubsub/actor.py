"""One actor for each partition of an instance.

It owns the subscription, and the links to and from other instances. It accepts `ToPubSub` messages
and all that arrives on the subscription. Each user's parcels are published in order and only once,
and arrivals go to the router in order. It outlasts any outage of Redis.
A crash loses the links, so its users' connections close with 1013 and it takes a new name.
"""

from collections import defaultdict
from enum import Enum, auto
from functools import partial
from time import monotonic

from msgspec import Struct

from bridge import metrics
from bridge.actors import messages
from bridge.actors.messages import Forward, Router, Settle, ToPubSub, Undeliverable
from bridge.actors.pubsub import subscription, wire
from bridge.actors.pubsub.fences import Fences
from bridge.actors.pubsub.inbound import InboundLinks, Position
from bridge.actors.pubsub.outbound import OutboundLink
from bridge.actors.pubsub.subscription import Arrived, SubscriptionStatus
from bridge.actors.router.outcomes import Outcomes
from bridge.actors.runtime import Actor, Backlog, Scheduler
from bridge.logs import log
from bridge.protocol import problems
from bridge.settings import KIB
from bridge.store.bus import LONGEST_ABSENCE, Bus
from bridge.store.errors import StoreUnavailable
from bridge.store.leases import Presence

# A round is one write of publishes to Redis. The next waits for its answer, so a probe never waits
# behind much more than this.
ROUND_BYTES = 512 * KIB
# A second round need not wait for one that is smaller than this. Otherwise an instance that pauses
# between polls could stay one round behind for good, and each message would wait an extra pause.
SMALL_ROUND_BYTES = 32 * KIB
# Reports wait this long, so that one covers many batches.
REPORT_SECONDS = 0.05
# An instance that comes back at the very end of the grace needs this long to report.
SETTLE_MARGIN = 4.0
# A link to a silent instance stops asking once nobody has used it for this long.
UNUSED_SECONDS = 60.0


class Published(Struct, gc=False):
    """Redis has answered a round: for each instance, its number of listeners or a failure."""

    listeners: dict[str, object]


class CheckFence(Struct, gc=False):
    token: int


class Timer(Enum):
    REPORT = auto()


Message = ToPubSub | subscription.Event | Published | CheckFence | Timer


class PubSubActor(Actor[Message]):
    KIND = "pubsub"
    CAPACITY = 131_072

    _router: Router
    _inbound: InboundLinks

    def __init__(
        self,
        scheduler: Scheduler,
        instance: str,
        bus: Bus,
        outcomes: Outcomes,
        status: SubscriptionStatus,
        grace: float,
    ) -> None:
        super().__init__(scheduler)
        self._instance, self._bus, self._outcomes = instance, bus, outcomes
        self._status, self._grace = status, grace
        self._subscribed_at: float | None = None
        self._probed_at = monotonic()
        self._last_failure = ""
        self._links: dict[str, OutboundLink] = {}
        self._due: dict[str, OutboundLink] = {}  # Links that may have something to publish.
        self._control: defaultdict[str, list[wire.Record]] = defaultdict(list)  # Needs no credit.
        self._rounds: list[int] = []  # The sizes of those that Redis has not answered yet.
        self._has_report_timer = False
        self._fences = Fences()
        self._settling: list[tuple[Settle, float]] = []
        self._barriers: list[tuple[str, int]] = []  # To answer after the next flush.
        self._flushing: tuple[list[Position], list[tuple[str, int]]] | None = None

    def start(self, router: Router) -> None:
        self._router, self._inbound = router, InboundLinks(router)
        self.start_task(subscription.stay_subscribed(self._bus, self._instance, self._status, self))

    def receive(self, batch: list[Message]) -> None:
        now = monotonic()
        for message in batch:
            if type(message) is Forward:
                self._forward(message, now)
            elif type(message) is Arrived:
                origin, records = wire.decode(message.data)
                for record in records:
                    self._on_record(origin, record, now)
            elif type(message) is Published:
                del self._rounds[0]
                for instance, listeners in message.listeners.items():
                    if link := self._links.get(instance):
                        link.on_published(listeners, now)
            else:
                self._handle(message, now)
        # Once for the batch, since a shutdown sends a `Settle` for every connection.
        if self._settling and self._settling[-1][1] == now:
            self._check_settling(now)
        if self._inbound.unreported or self._inbound.is_urgent or self._barriers:
            self._schedule_reports()
        if (self._due or self._control) and self._subscribed_at and self._may_publish():
            self._publish(now)

    def _handle(self, message: Message, now: float) -> None:
        match message:
            case Presence():
                self._router.tell(message)
            case Undeliverable(parcel, problem):
                refusal = wire.Refusal(parcel.number, len(parcel.frames), problem)
                self._inbound.refuse(parcel.origin, refusal)
            case messages.Flush():
                self._send_reports()
            case Timer.REPORT:
                self._has_report_timer = False
                self._inbound.is_urgent |= bool(self._inbound.unreported)
            case Settle():
                self._settling.append((message, now))
            case messages.Fence():
                token = self._fences.add(message, now)
                for instance, barrier in self._fences.barriers(token):
                    self._control[instance].append(barrier)
                self._check_fence(token, now)
            case CheckFence(token):
                self._check_fence(token, now)
            case messages.Subscribed():
                self._subscribed_at = now
                for link in self._links.values():
                    link.on_subscribed(now)
                if message.may_have_lost_data:
                    metrics.data_losses.value += 1
                    log.warning("subscription.data_in_doubt", instance=self._instance)
                self._router.tell(message)
            case messages.Suspended(reason):
                self._suspend(reason)
                self._router.tell(message)

    def _on_record(self, origin: str, record: wire.Record, now: float) -> None:
        match record:
            case wire.Batch():
                self._inbound.on_batch(origin, record, now)
            case wire.Report() if link := self._links.get(origin):
                link.on_report(record, now)
                self._due[origin] = link
                self._check_settling(now)
            case wire.Sync():
                self._inbound.on_sync(origin, record, now)
            case wire.Probe(sent_at) if origin == self._instance:
                self._on_probe(sent_at, now)
            case wire.Barrier(token):
                self._barriers.append((origin, token))
            case wire.BarrierAck(token):
                self._check_fence(token, now, answered_by=origin)

    # Sending.

    def _forward(self, forward: Forward, now: float) -> None:
        if not self._subscribed_at:
            self._router.tell(Undeliverable(forward.parcel, problems.SERVICE_UNAVAILABLE))
            return
        if (link := self._links.get(forward.instance)) is None:
            link = self._links[forward.instance] = OutboundLink(self._router, self._outcomes, now)
        link.add(forward.parcel, now)
        self._due[forward.instance] = link

    def _may_publish(self) -> bool:
        return not self._rounds or (len(self._rounds) == 1 and self._rounds[0] < SMALL_ROUND_BYTES)

    def _publish(self, now: float) -> None:
        """Each round carries what has gathered during the one before, from each link in turn."""
        records, self._control = self._control, defaultdict(list)
        room = ROUND_BYTES
        for instance, link in list(self._due.items()):
            del self._due[instance]
            if record := link.next_record(room, now):
                records[instance].append(record)
            if type(record) is wire.Batch and (room := room - record.size) <= 0:
                self._due[instance] = link
                break
        if records:
            self._rounds.append(ROUND_BYTES - room)
            data = {to: wire.encode(self._instance, each) for to, each in records.items()}
            self._bus.publish(data, partial(self._on_reply, list(data)))

    def _on_reply(self, instances: list[str], reply: list[object] | StoreUnavailable) -> None:
        results = reply if isinstance(reply, list) else [None] * len(instances)
        self.tell(Published(dict(zip(instances, results, strict=True))))

    def _check_settling(self, now: float) -> None:
        if not self._settling:
            return
        links = [(link.is_silent, link.targets_by_sender()) for link in self._links.values()]
        waiting, self._settling = self._settling, []
        for settle, since in waiting:
            # A silent instance will never report on a connection that has since ended.
            is_settled = all(
                (targets := by_sender.get((settle.user, settle.generation))) is None
                or (is_silent and not targets & settle.peers)
                for is_silent, by_sender in links
            )
            if is_settled or now - since > SETTLE_MARGIN:
                settled = messages.Settled(settle.user, settle.generation, is_settled)
                self._router.tell_after_others(settled)
            else:
                self._settling.append((settle, since))

    def _check_fence(self, token: int, now: float, answered_by: str = "") -> None:
        if now >= self._status.trusted_until:
            self._fences.fail_all()
        elif left := self._fences.check(token, now, answered_by):
            self.tell_later(left, CheckFence(token))

    def backlog(self) -> Backlog | None:
        backlog = super().backlog()
        for link in self._links.values():
            if link.waiting_bytes:
                waiting = Backlog(len(link.waiting()), link.waiting_bytes, link.waiting_since())
                backlog = waiting.plus(backlog)
        return backlog

    # Reporting. A flush through the router and the connections first brings in every refusal.

    def _schedule_reports(self) -> None:
        if self._flushing:
            return
        if self._inbound.is_urgent or self._barriers:
            self._flushing, self._barriers = (self._inbound.positions(), self._barriers), []
            self._router.tell(messages.Flush())
        elif not self._has_report_timer:
            self._has_report_timer = True
            self.tell_later(REPORT_SECONDS, Timer.REPORT)

    def _send_reports(self) -> None:
        assert self._flushing
        (positions, barriers), self._flushing = self._flushing, None
        for origin, report in self._inbound.reports(positions):
            self._control[origin].append(report)
        for origin, token in barriers:
            self._control[origin].append(wire.BarrierAck(token))

    # The subscription.

    def _on_probe(self, sent_at: float, now: float) -> None:
        if not self._subscribed_at or sent_at < self._probed_at:
            return
        if sent_at - self._probed_at > LONGEST_ABSENCE and self._status.was_ready:
            self.stop()  # The others have forgotten what they had sent to our connections.
            return
        metrics.probe_latency.observe(now - sent_at)
        if not self._status.trusted_until:
            log.info("subscription.ready", instance=self._instance)
            self._last_failure = ""
            self._status.was_ready = True
        self._probed_at, self._status.trusted_until = sent_at, sent_at + subscription.TRUST_SECONDS
        self._router.tell(messages.Trusted(self._status.trusted_until))

        self._inbound.on_probe(sent_at, now - sent_at)
        self._check_links(sent_at, had_time_to_sync=sent_at > self._subscribed_at + SETTLE_MARGIN)
        self._check_settling(now)
        for instance, barrier in self._fences.barriers():
            self._control[instance].append(barrier)

    def _check_links(self, probed_at: float, had_time_to_sync: bool) -> None:
        overdue_before = probed_at - self._grace - SETTLE_MARGIN if had_time_to_sync else 0
        for instance, link in list(self._links.items()):
            unused = probed_at - link.used_at
            if unused > (UNUSED_SECONDS if link.is_idle else LONGEST_ABSENCE + self._grace):
                del self._links[instance]
                self._due.pop(instance, None)
            else:
                link.on_probe(probed_at, overdue_before)
                self._due[instance] = link
        metrics.silent_links.set(self, sum(link.is_silent for link in self._links.values()))

    def _suspend(self, reason: str) -> None:
        if self._status.trusted_until:
            metrics.subscription_losses.value += 1
            log.error("subscription.lost", instance=self._instance, reason=reason)
        elif reason != self._last_failure:
            self._last_failure = reason
            log.warning("store.waiting", reason=reason)
        self._subscribed_at, self._status.trusted_until = None, 0.0
        self._fences.fail_all()
        for link in self._links.values():
            link.on_suspended()

    def on_stop(self, unhandled: list[Message]) -> None:
        self._status.trusted_until = 0.0
        self._subscribed_at = None
        metrics.silent_links.set(self, None)
        metrics.credit_budget.set(self._inbound, None)
        parcels = [message.parcel for message in unhandled if type(message) is Forward]
        parcels += [parcel for link in self._links.values() for parcel in link.waiting()]
        for parcel in parcels:
            self._outcomes.record(parcel, "routing_stopped")
