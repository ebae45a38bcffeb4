"""One actor for each instance.

It owns the subscription and the traffic with other instances. It accepts `ToPubSub` messages and
all that arrives on the subscription. It publishes in order and only once, and passes arrivals to
the router in order.
On any doubt it stops, as a crash does. All of this instance's connections then close with 1013,
and a new actor subscribes under a new name.
"""

import asyncio
import itertools
from collections import deque
from enum import Enum, auto
from functools import lru_cache, partial
from time import monotonic

from msgspec import Struct

from bridge import metrics
from bridge.actors import messages
from bridge.actors.messages import AwaitFence, Parcel, Publish, Router, Settle, ToPubSub
from bridge.actors.pubsub import subscription
from bridge.actors.pubsub.subscription import Arrived, Item, SubscriptionLost, SubscriptionStatus
from bridge.actors.router.outcomes import Outcomes
from bridge.actors.runtime import Actor, Backlog, Scheduler
from bridge.logs import log
from bridge.protocol import problems
from bridge.settings import MIB
from bridge.store.bus import Bus
from bridge.store.leases import FENCE_SECONDS, Presence

ROUND_BYTES = 1 * MIB
WAITING_BYTES = 64 * MIB


class Published(Struct):
    """Redis has answered a round of publishing: the listeners of each instance, or a failure."""

    listeners: list[object]


class BarrierOver(Struct):
    token: int
    is_answered: bool


class Timer(Enum):
    TRUST = auto()


class _Wait(Struct):
    request: AwaitFence | Settle
    unanswered: int
    is_certain: bool = True


Message = ToPubSub | Arrived | Presence | SubscriptionLost | Published | BarrierOver | Timer


class PubSubActor(Actor[Message]):
    KIND = "pubsub"
    CAPACITY = 131_072

    _router: Router

    def __init__(
        self,
        scheduler: Scheduler,
        instance: str,
        bus: Bus,
        outcomes: Outcomes,
        status: SubscriptionStatus,
    ) -> None:
        super().__init__(scheduler)
        self._instance, self._bus, self._status = instance, bus, status
        self._record = outcomes.record
        self._unsent: deque[Publish] = deque()
        self._unsent_bytes = 0
        self._in_flight: dict[str, list[Item]] = {}  # One round at a time, by instance.
        self._in_flight_since = 0.0
        self._tokens = itertools.count()
        self._barriers: dict[int, _Wait] = {}
        # This keeps the first answer for each name, since no instance takes up a name again.
        self._stops_routing_by = lru_cache(1024)(lambda _instance: monotonic() + FENCE_SECONDS)

    def start(self, router: Router) -> None:
        self._router = router
        self.start_task(subscription.listen(self._bus, self._instance, self))
        self.tell_later(subscription.TRUST_SECONDS, Timer.TRUST)

    def receive(self, batch: list[Message]) -> None:
        for message in batch:
            if type(message) is Publish:
                self._enqueue(message)
            elif type(message) is Arrived:
                self._pass_on(subscription.decode_items(message.data))
            elif type(message) is Published:
                self._finish_round(message.listeners)
            elif not self.is_stopped:
                self._handle(message)
        if self._unsent and not self._in_flight and not self.is_stopped:
            self._start_round()

    def _handle(self, message: Message) -> None:
        match message:
            case Presence():
                self._router.tell(message)
            case Settle(instances=()):
                self._finish_wait(_Wait(message, 0))
            case AwaitFence() | Settle():
                wait = _Wait(message, len(message.instances))
                for instance in message.instances:
                    self._barriers[token := next(self._tokens)] = wait
                    self._enqueue(Publish(instance, messages.Barrier(self._instance, token)))
                    self.tell_later(FENCE_SECONDS, BarrierOver(token, is_answered=False))
            case BarrierOver(token, is_answered) if token in self._barriers:
                wait = self._barriers.pop(token)
                wait.unanswered -= 1
                wait.is_certain &= is_answered
                if not wait.unanswered:
                    self._finish_wait(wait)
            case Timer.TRUST if (left := self._status.trusted_until - monotonic()) > 0:
                self.tell_later(left, Timer.TRUST)
            case Timer.TRUST:
                self._give_up("the subscription went silent")
            case SubscriptionLost(reason):
                self._give_up(reason)

    def _finish_wait(self, wait: _Wait) -> None:
        if isinstance(request := wait.request, AwaitFence):
            request.answer(None)
        else:
            settled = messages.Settled(request.user, request.generation, wait.is_certain)
            self._router.tell_after_others(settled)

    # Outbound.

    def _enqueue(self, publish: Publish) -> None:
        if type(publish.item) is Parcel and self._unsent_bytes + publish.size > WAITING_BYTES:
            self.count_refused(1)
            self._router.tell(messages.Undeliverable(publish.item, problems.SERVICE_UNAVAILABLE))
        else:
            self._unsent.append(publish)
            self._unsent_bytes += publish.size

    def _start_round(self) -> None:
        """Each round carries what has gathered during the one before."""
        items, size = self._in_flight, 0
        while self._unsent and size < ROUND_BYTES:
            publish = self._unsent.popleft()
            items.setdefault(publish.instance, []).append(publish.item)
            size += publish.size
        self._unsent_bytes -= size
        self._in_flight_since = monotonic()
        batches = {instance: subscription.encode_items(its) for instance, its in items.items()}
        self._bus.publish(batches).add_done_callback(partial(self._on_reply, len(items)))

    def _on_reply(self, count: int, reply: asyncio.Future[list[object]]) -> None:
        self.tell(Published([None] * count if reply.exception() else reply.result()))

    def _finish_round(self, results: list[object]) -> None:
        items, self._in_flight, count = self._in_flight, {}, 0
        for listeners, (instance, sent) in zip(results, items.items(), strict=False):
            for item in sent:
                if listeners == 0:
                    self._found_no_listener(instance, item)
                elif type(item) is Parcel:
                    self._record(item, "forwarded" if type(listeners) is int else "unknown")
                    count += len(item.frames)
        if count:
            metrics.publish_batch.observe(count)
        if any(type(listeners) is not int for listeners in results):
            # These messages may have arrived, so no error may name them. Only a close is true.
            self._give_up("a publish was not confirmed")

    def _found_no_listener(self, instance: str, item: Item) -> None:
        # That instance may not know it yet, and go on routing locally until its probe is missed.
        delay = self._stops_routing_by(instance) - monotonic()
        if type(item) is Parcel:
            self._router.tell(messages.Undeliverable(item, problems.TARGET_UNREACHABLE))
        elif type(item) is messages.Barrier and (wait := self._barriers.get(item.token)):
            is_fence = isinstance(wait.request, AwaitFence)
            self.tell_later(delay if is_fence else 0, BarrierOver(item.token, is_answered=True))

    def backlog(self) -> Backlog | None:
        count = len(self._unsent) + sum(map(len, self._in_flight.values()))
        mail = super().backlog()
        return (
            Backlog(count, self._unsent_bytes, self._in_flight_since).plus(mail) if count else mail
        )

    # Inbound.

    def _pass_on(self, items: list[Item]) -> None:
        for item in items:
            if isinstance(item, subscription.Probe):
                self._on_probe(item.sent_at)
            elif type(item) is messages.BarrierAck:
                self._handle(BarrierOver(item.token, is_answered=True))
            else:
                self._router.tell(item)

    def _on_probe(self, sent_at: float) -> None:
        metrics.probe_latency.observe(monotonic() - sent_at)
        status = self._status
        if not status.trusted_until:
            log.info("subscription.ready", instance=self._instance)
            status.last_failure = ""
            status.was_ready.set()
        status.trusted_until = sent_at + subscription.TRUST_SECONDS
        self._router.tell(messages.Trusted(status.trusted_until))

    def _give_up(self, reason: str) -> None:
        if self._status.trusted_until:
            metrics.subscription_losses.value += 1
            log.error("subscription.lost", instance=self._instance, reason=reason)
        elif reason != self._status.last_failure:
            self._status.last_failure = reason
            log.warning("store.waiting", reason=reason)
        self.stop()

    def on_stop(self, unhandled: list[Message]) -> None:
        self._status.trusted_until = 0.0
        for item in itertools.chain(*self._in_flight.values()):
            if type(item) is Parcel:
                self._record(item, "unknown")
        self._in_flight = {}
        for message in [*self._unsent, *unhandled]:
            if type(message) is Publish and type(message.item) is Parcel:
                self._record(message.item, "routing_stopped")
        self._unsent.clear()
