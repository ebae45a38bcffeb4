"""One actor for each instance.

Owns the subscription, the probe that shows it to be alive, and the outbound batches. Accepts what
must go to other instances, and publishes it in that order, once: each round carries whatever
gathered during the one before. What arrives goes to the router, in order. On any doubt it stops,
as a crash does: all connections close with 1013, and a fresh actor subscribes under a new name.
"""

import asyncio
import itertools
import secrets
from collections.abc import Awaitable, Collection
from functools import lru_cache
from time import monotonic
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from bridge import metrics
from bridge.actors.router.outcomes import Parcel
from bridge.actors.runtime import Actor
from bridge.logs import log
from bridge.protocol import problems
from bridge.protocol.frames import Problem
from bridge.settings import MIB
from bridge.store.bus import Subscription
from bridge.store.errors import StoreUnavailable
from bridge.store.leases import FENCE_SECONDS, Presence

if TYPE_CHECKING:
    from bridge.actors.supervisor import Node

PROBE_SECONDS = 0.25
# A probe that came back proves that nothing published before it was missed. It counts this long.
TRUST_SECONDS = FENCE_SECONDS - PROBE_SECONDS
ROUND_BYTES = 1 * MIB
WAITING_BYTES = 64 * MIB


class Bounce(Struct, array_like=True, tag=1, gc=False):
    """Tells a sender which of its messages were not delivered."""

    user: str
    generation: int
    message_ids: list[str]
    problem: Problem


class Barrier(Struct, array_like=True, tag=2, gc=False):
    """Asks an instance to say when its router has handled all that came before."""

    origin: str
    token: int
    is_fence: bool = True


class Passed(Struct, array_like=True, tag=3, gc=False):
    token: int


class Probe(Struct, array_like=True, tag=4, gc=False):
    sent_at: float


Item = Parcel | Bounce | Barrier | Passed | Probe

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[Item]).decode


class Outgoing(Struct, gc=False):
    instance: str
    item: Item
    size: int


class PubSubActor(Actor[Outgoing]):
    KIND = "pubsub"
    CAPACITY = 131_072

    def __init__(self, node: "Node", delay: float) -> None:
        super().__init__(node.scheduler)
        self.instance = secrets.token_hex(8)
        self.trusted_until = 0.0
        self._node = node
        self._bus = node.stores.bus
        self._waiting_bytes = 0
        # Remembers the first answer for each name, since no instance ever takes one up again.
        self._stopped_by = lru_cache(1024)(lambda _instance: monotonic() + FENCE_SECONDS)
        self._tokens = itertools.count()
        self._barriers: dict[int, asyncio.Future[None]] = {}
        self._listening = node.spawn(self._listen(delay))

    def forward(self, instance: str, parcel: Parcel) -> bool:
        size = parcel.size
        if self._waiting_bytes + size > WAITING_BYTES:
            self.count_refused(1)
            return False
        self._waiting_bytes += size
        if self.offer(Outgoing(instance, parcel, size)):
            return True
        self._waiting_bytes -= size
        return False

    def post(self, instance: str, item: Bounce | Barrier | Passed) -> None:
        self.tell(Outgoing(instance, item, 0))

    async def wait_until_heard(self, instances: Collection[str], is_fence: bool = True) -> bool:
        """Whether each instance has acted on all that was published, or no longer listens.

        A fence also waits until an instance that no longer listens must have stopped routing.
        """
        barriers = {next(self._tokens): asyncio.Future[None]() for _ in instances}
        self._barriers |= barriers
        try:
            for instance, token in zip(instances, barriers, strict=True):
                self.post(instance, Barrier(self.instance, token, is_fence))
            if barriers:
                await asyncio.wait(barriers.values(), timeout=FENCE_SECONDS)
            return all(barrier.done() for barrier in barriers.values())
        finally:
            for token in barriers:
                self._barriers.pop(token, None)

    # Outbound.

    def receive(self, batch: list[Outgoing]) -> Awaitable[None] | None:
        items: dict[str, list[Item]] = {}
        size = 0
        for position, message in enumerate(batch):
            if size >= ROUND_BYTES:
                self.put_back(batch[position:])
                del batch[position:]
            else:
                items.setdefault(message.instance, []).append(message.item)
                size += message.size
        self._waiting_bytes -= size
        published = self._bus.publish({to: _encode(its) for to, its in items.items()})
        return self._conclude(batch, published, items)

    async def _conclude(
        self,
        batch: list[Outgoing],
        published: Awaitable[list[object]],
        items: dict[str, list[Item]],
    ) -> None:
        record, count = self._node.ledger.record, 0
        try:
            results = await published
        except StoreUnavailable as failure:
            results = [failure] * len(items)
        batch.clear()  # These are counted here, and so must not be counted again by `on_stop`.
        for listeners, (instance, sent) in zip(results, items.items(), strict=True):
            for item in sent:
                if listeners == 0:
                    self._found_no_listener(instance, item)
                elif type(item) is Parcel:
                    record(item, "forwarded" if type(listeners) is int else "unknown")
                    count += len(item.frames)
        if count:
            metrics.publish_batch.observe(count)
        if any(type(listeners) is not int for listeners in results):
            # No error may name these messages, since they may have arrived. A close says so.
            self._give_up("a publish was not confirmed")

    def _found_no_listener(self, instance: str, item: Item) -> None:
        # It may not know that yet, and go on routing its own connections until its probe is missed.
        stopped_by = self._stopped_by(instance)
        if type(item) is Parcel:
            self._node.router.return_to_sender(item, problems.TARGET_UNREACHABLE)
        elif type(item) is Barrier:
            delay = stopped_by - monotonic() if item.is_fence else 0
            self._scheduler.loop.call_later(delay, self._pass_barrier, item.token)

    def _pass_barrier(self, token: int) -> None:
        if barrier := self._barriers.pop(token, None):
            barrier.set_result(None)

    # Inbound.

    async def _listen(self, delay: float) -> None:
        await asyncio.sleep(delay)
        try:
            subscription = await self._bus.subscribe(self.instance)
            parts = (
                self._read(subscription),
                self._verify(subscription),
                self._probe(),
                self._watch(),
            )
            tasks = [asyncio.create_task(part) for part in parts]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
                await subscription.close()
        except StoreUnavailable as failure:
            self._give_up(str(failure))
        except Exception as error:
            self.crash(error)

    async def _read(self, subscription: Subscription) -> None:
        to_router = self._node.router.tell
        while True:
            received = await subscription.receive()
            if isinstance(received, Presence):
                to_router(received)
                continue
            for item in _decode(received):
                if type(item) is Probe:
                    self._on_probe(item.sent_at)
                elif type(item) is Passed:
                    self._pass_barrier(item.token)
                else:
                    to_router(item)  # type: ignore[arg-type]

    def _on_probe(self, sent_at: float) -> None:
        metrics.probe_latency.observe(monotonic() - sent_at)
        is_first, self.trusted_until = not self.trusted_until, sent_at + TRUST_SECONDS
        if is_first:
            self._node.on_subscribed()

    async def _probe(self) -> None:
        while True:
            await self._bus.publish({self.instance: _encode([Probe(monotonic())])})
            await asyncio.sleep(PROBE_SECONDS)

    async def _verify(self, subscription: Subscription) -> None:
        while True:
            await asyncio.sleep(2 * PROBE_SECONDS)
            await subscription.verify()

    async def _watch(self) -> None:
        await asyncio.sleep(TRUST_SECONDS)
        while (left := self.trusted_until - monotonic()) > 0:
            await asyncio.sleep(left)
        raise StoreUnavailable("the subscription went silent")

    def _give_up(self, reason: str) -> None:
        if self.trusted_until:
            metrics.subscription_losses.value += 1
            log.error("subscription.lost", instance=self.instance, reason=reason)
        elif not self.is_stopped:
            self._node.on_subscribe_failed(reason)
        self.stop()

    def on_stop(self, unhandled: list[Outgoing]) -> None:
        for message in unhandled:
            if type(message.item) is Parcel:
                self._node.ledger.record(message.item, "routing_stopped")
        self.trusted_until = 0.0
        self._listening.cancel()
        self._node.on_routing_stopped()
