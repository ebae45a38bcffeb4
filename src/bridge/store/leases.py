"""Leases: which instance holds each endpoint's connection, and in which generation.

A generation is the registry revision that the connection's hello wrote, so it only grows. An older
generation cannot take a lease. An ended lease is kept for a while, so that this stays true.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

# An instance that has not heard its subscription for this long has stopped routing by itself.
FENCE_SECONDS = 2.0


class Lease(Struct, frozen=True, gc=False):
    generation: int
    instance: str  # Empty once the lease has ended.
    seen_at: int
    revoked: bool = False
    expired: bool = False  # It was not renewed in time. Its instance may still reclaim it.
    unclaimed: bool = False  # It was released with no claim on record, so it replaced nothing.
    since: int = 0  # When it was taken, or taken again after an outage.


class Presence(Struct, frozen=True):
    """All of one user's leases, by machine id."""

    user: str
    revision: int  # The newest registry revision that anyone announced.
    leases: dict[str, Lease]
    expires_in_ms: int = 0  # Until the first live lease ends, unless renewed; 0 if none will.


NO_PRESENCE = Presence("", 0, {})  # Stands in until the first has arrived.


class Takeover(Struct, frozen=True):
    replaced: bool  # Whether this call ended a live lease.
    instances_to_fence: list[str]  # These may not know yet that they lost a lease of this user.
    answer_wait: float = 0.0  # After so many seconds they have found out, or stopped routing.
    loss_wait: float = 0.0  # Redis lost data lately, so unknown instances may need this long.

    @property
    def needs_fence(self) -> bool:
        return bool(self.instances_to_fence or self.loss_wait)


class Reclaim(NamedTuple):
    user: str
    connections: list[tuple[str, int]]  # Machine ids and generations.
    is_verified: bool  # Whether the registry has shown that none was revoked or replaced.


class Leases(Protocol):
    """Each call may raise `StoreUnavailable`.

    A change and its announcement are one atomic step: every instance that holds or just lost one
    of the user's leases gets the new `Presence` on its subscription, before anything published
    later. So does the caller of a claim or renewal that did not succeed.
    """

    async def claim(
        self, user: str, machine: str, generation: int, instance: str, previous: int
    ) -> Takeover:
        """Take the lease, unless the same or a newer generation is known.

        `previous` is the generation of the endpoint's last hello in the registry, or 0.
        """

    async def reclaim(self, reclaims: Sequence[Reclaim], instance: str) -> None:
        """Renew or revive this instance's leases, and send it each user's `Presence`.

        A lease that was released stays so. One that is not on record is taken only if verified.
        """

    async def revoke(self, user: str, machine: str, generation: int, previous: int) -> Takeover:
        """End any older lease, and keep older claims out."""

    async def release(self, leases: Sequence[tuple[str, str, int]]) -> None:
        """For each user, machine and generation, end that lease and no other."""

    async def renew(self, generations: Mapping[str, Sequence[int]], instance: str) -> list[int]:
        """Extend each user's listed leases, and end any that have expired.

        Returns, for each user, the ms until another instance's lease expires, or 0.
        """

    async def announce(self, user: str, revision: int) -> None:
        """Make it known that the registry has changed."""

    async def read(self, user: str) -> Presence: ...
