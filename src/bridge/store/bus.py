"""The bus between instances."""

from asyncio import Future
from collections.abc import Mapping
from typing import Protocol

from bridge.store.leases import Presence

# An instance that has been away for longer than this must take a new name.
LONGEST_ABSENCE = 600.0


class Subscription(Protocol):
    """It never skips a message and goes on. After a loss it fails, or stays silent for good."""

    # Whether leases may have been lost or set back since this instance's last subscription.
    may_have_lost_data: bool

    async def receive(self) -> bytes | Presence:
        """The next thing published to this instance. Raises `StoreUnavailable`."""

    async def verify(self) -> None:
        """Raise `StoreUnavailable` if the store cannot be written, lost its data, or moved."""

    async def close(self) -> None: ...


class Bus(Protocol):
    async def subscribe(self, instance: str) -> Subscription:
        """Returns once publishing reaches this instance. Raises `StoreUnavailable`."""

    def publish(self, batches: Mapping[str, bytes]) -> Future[list[object]]:
        """Send each instance its batch, at most once, in the order of the calls.

        For each instance the result is the number of listeners. Any other result, or
        `StoreUnavailable`, means that the batch may or may not arrive. A batch must not begin `{`.
        """
