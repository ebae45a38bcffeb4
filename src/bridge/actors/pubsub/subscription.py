"""Listening on this instance's channel, and checking by a probe that nothing is being missed."""

import asyncio
from time import monotonic

import msgspec
from msgspec import Struct

from bridge.actors.messages import Barrier, BarrierAck, Parcel, Refused
from bridge.actors.runtime import Address
from bridge.store.bus import Bus, Subscription
from bridge.store.errors import StoreUnavailable
from bridge.store.leases import FENCE_SECONDS, Presence

PROBE_SECONDS = 0.25
# A probe that comes back proves that nothing published before it was missed. It counts this long.
TRUST_SECONDS = FENCE_SECONDS - PROBE_SECONDS


class Probe(Struct, array_like=True, tag=4, gc=False):
    sent_at: float


Item = Parcel | Refused | Barrier | BarrierAck | Probe

encode_items = msgspec.msgpack.Encoder().encode
decode_items = msgspec.msgpack.Decoder(list[Item]).decode


class Arrived(Struct, gc=False):
    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)


class SubscriptionLost(Struct):
    reason: str


class SubscriptionStatus:
    """What the pub/sub actor reports to the supervisor. It outlasts the actor's restarts."""

    def __init__(self) -> None:
        self.trusted_until = 0.0
        self.was_ready = asyncio.Event()
        self.last_failure = ""


async def listen(
    bus: Bus, instance: str, listener: Address[Arrived | Presence | SubscriptionLost]
) -> None:
    """Put all that arrives into the listener's mailbox, until the subscription fails."""

    async def read(subscription: Subscription) -> None:
        while True:
            received = await subscription.receive()
            listener.tell(received if isinstance(received, Presence) else Arrived(received))

    async def probe() -> None:
        while True:
            await bus.publish({instance: encode_items([Probe(monotonic())])})
            await asyncio.sleep(PROBE_SECONDS)

    async def verify(subscription: Subscription) -> None:
        while True:
            await asyncio.sleep(2 * PROBE_SECONDS)
            await subscription.verify()

    try:
        subscription = await bus.subscribe(instance)
        try:
            async with asyncio.TaskGroup() as tasks:
                for work in read(subscription), probe(), verify(subscription):
                    tasks.create_task(work)
        finally:
            await subscription.close()
    except* StoreUnavailable as failures:
        listener.tell(SubscriptionLost(str(failures.exceptions[0])))
