"""The bus within one process, for `bridge dev`."""

import asyncio
from collections.abc import Callable, Mapping

from bridge.store.leases import Presence


class MemorySubscription:
    may_have_lost_data = False

    def __init__(self, unsubscribe: Callable[[], object]) -> None:
        self.inbox: asyncio.Queue[bytes | Presence] = asyncio.Queue()
        self._unsubscribe = unsubscribe

    async def receive(self) -> bytes | Presence:
        return await self.inbox.get()

    async def verify(self) -> None:
        """Memory neither loses its data nor moves."""

    async def close(self) -> None:
        self._unsubscribe()


class MemoryBus:
    def __init__(self) -> None:
        self._subscriptions: dict[str, MemorySubscription] = {}

    async def subscribe(self, instance: str) -> MemorySubscription:
        self._subscriptions[instance] = MemorySubscription(
            lambda: self._subscriptions.pop(instance)
        )
        return self._subscriptions[instance]

    def publish(self, batches: Mapping[str, bytes]) -> asyncio.Future[list[object]]:
        for instance in batches.keys() & self._subscriptions.keys():
            self._subscriptions[instance].inbox.put_nowait(batches[instance])
        listeners: asyncio.Future[list[object]] = asyncio.Future()
        listeners.set_result([int(instance in self._subscriptions) for instance in batches])
        return listeners

    def announce(self, presence: Presence) -> None:
        for subscription in self._subscriptions.values():
            subscription.inbox.put_nowait(presence)
