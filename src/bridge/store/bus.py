"""The bus between instances."""

from collections.abc import Callable, Mapping
from typing import NoReturn, Protocol

from bridge.store.errors import StoreUnavailable
from bridge.store.leases import Presence

# An instance that has been away for longer than this must take a new name.
LONGEST_ABSENCE = 600.0

OnPublished = Callable[[list[object] | StoreUnavailable], None]


class Subscription(Protocol):
    """It delivers nothing after a lost message: it then fails, or stays silent for good."""

    # Whether leases may have been lost or set back since this instance's last subscription.
    may_have_lost_data: bool

    async def listen(self, on_message: Callable[[bytes | Presence], None]) -> NoReturn:
        """Pass on all that was and is published to this instance. Raises `StoreUnavailable`."""

    async def verify(self) -> None:
        """Raise `StoreUnavailable` if the store cannot be written, lost its data, or moved."""

    async def close(self) -> None: ...


class Bus(Protocol):
    async def subscribe(self, instance: str) -> Subscription:
        """Returns once publishing reaches this instance. Raises `StoreUnavailable`."""

    def publish(self, batches: Mapping[str, bytes], on_published: OnPublished) -> None:
        """Send each instance its batch, at most once, in the order of the calls.

        `on_published` gets the number of listeners for each instance. Any other result, or
        `StoreUnavailable`, means that the batch may or may not arrive.

        A batch must not begin with `{`, which marks a `Presence` on the same channel.
        """
