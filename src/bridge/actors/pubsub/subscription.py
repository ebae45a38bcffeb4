"""Staying subscribed to this instance's channel, and probing it to show that nothing is missed."""

import asyncio
from time import monotonic

from msgspec import Struct

from bridge.actors.messages import Subscribed, Suspended
from bridge.actors.pubsub import wire
from bridge.actors.runtime import Address
from bridge.store.bus import Bus, Subscription
from bridge.store.errors import StoreUnavailable
from bridge.store.leases import FENCE_SECONDS, Presence

PROBE_SECONDS = 0.25
# A probe that comes back proves that nothing published before it was missed. It counts this long.
TRUST_SECONDS = FENCE_SECONDS - PROBE_SECONDS
RETRY_SECONDS = 0.1


class Arrived(Struct, gc=False):
    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)


Event = Subscribed | Arrived | Presence | Suspended


class SubscriptionStatus:
    """What the pub/sub actor reports to the supervisor. It outlasts the actor's restarts."""

    def __init__(self) -> None:
        self.trusted_until = 0.0
        self.was_ready = False


async def stay_subscribed(
    bus: Bus, instance: str, status: SubscriptionStatus, listener: Address[Event]
) -> None:
    """Put all that arrives into the listener's mailbox, and tell it of every interruption."""
    while True:
        started = monotonic()
        try:
            # Each attempt gets a task, since a failed `TaskGroup` leaves its task half cancelled.
            await asyncio.create_task(_listen(bus, instance, status, listener))
        except* StoreUnavailable as failures:
            listener.tell(Suspended(str(failures.exceptions[0])))
        await asyncio.sleep(started + RETRY_SECONDS - monotonic())


async def _listen(
    bus: Bus, instance: str, status: SubscriptionStatus, listener: Address[Event]
) -> None:
    def on_message(received: bytes | Presence) -> None:
        listener.tell(Arrived(received) if isinstance(received, bytes) else received)

    async def probe(subscription: Subscription) -> None:
        while True:
            sent_at = monotonic()
            await subscription.verify()
            # The reply says nothing that the probe's return, or its silence, does not.
            bus.publish({instance: wire.encode(instance, [wire.Probe(sent_at)])}, lambda _: None)
            await asyncio.sleep(sent_at + PROBE_SECONDS - monotonic())

    async def fail_when_silent() -> None:
        await asyncio.sleep(TRUST_SECONDS)
        while (left := status.trusted_until - monotonic()) > 0:
            await asyncio.sleep(left)
        raise StoreUnavailable("the subscription went silent")

    subscription = await bus.subscribe(instance)
    listener.tell(Subscribed(subscription.may_have_lost_data))
    try:
        async with asyncio.TaskGroup() as tasks:
            for work in subscription.listen(on_message), probe(subscription), fail_when_silent():
                tasks.create_task(work)
    finally:
        await subscription.close()
