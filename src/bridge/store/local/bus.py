"""The bus within one process, for `bridge dev`."""

import asyncio
from collections.abc import Callable, Mapping
from typing import NoReturn

from bridge.store.bus import OnPublished
from bridge.store.leases import Presence


class MemorySubscription:
    may_have_lost_data = False

    def __init__(self, unsubscribe: Callable[[], object]) -> None:
        self.inbox: asyncio.Queue[bytes | Presence] = asyncio.Queue()
        self._unsubscribe = unsubscribe

    async def listen(self, on_message: Callable[[bytes | Presence], None]) -> NoReturn:
        while True:
            on_message(await self.inbox.get())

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

    def publish(self, batches: Mapping[str, bytes], on_published: OnPublished) -> None:
        for instance in batches.keys() & self._subscriptions.keys():
            self._subscriptions[instance].inbox.put_nowait(batches[instance])
        on_published([int(instance in self._subscriptions) for instance in batches])

    def announce(self, presence: Presence) -> None:
        for subscription in self._subscriptions.values():
            subscription.inbox.put_nowait(presence)
