"""Leases within one process, for `bridge dev`. They end with the process, so none expires."""

from collections.abc import Mapping, Sequence

from bridge.protocol.rules import unix_ms
from bridge.store.leases import FENCE_SECONDS, Lease, Presence, Reclaim, Takeover
from bridge.store.local.bus import MemoryBus


class MemoryLeases:
    def __init__(self, bus: MemoryBus) -> None:
        self._bus = bus
        self._users: dict[str, Presence] = {}

    async def claim(
        self, user: str, machine: str, generation: int, instance: str, previous: int
    ) -> Takeover:
        return await self._take_over(user, machine, Lease(generation, instance, unix_ms()))

    async def revoke(self, user: str, machine: str, generation: int, previous: int) -> Takeover:
        old = (await self.read(user)).leases.get(machine, Lease(0, "", 0))
        seen_at = unix_ms() if old.instance else old.seen_at
        return await self._take_over(user, machine, Lease(generation, "", seen_at, revoked=True))

    async def reclaim(self, reclaims: Sequence[Reclaim], instance: str) -> None:
        for reclaim in reclaims:
            await self.announce(reclaim.user, 0)

    async def release(self, leases: Sequence[tuple[str, str, int]]) -> None:
        for user, machine, generation in leases:
            lease = (await self.read(user)).leases.get(machine)
            if lease and lease.generation == generation:
                await self._change(user, 0, {machine: Lease(generation, "", unix_ms())})

    async def renew(self, generations: Mapping[str, Sequence[int]], instance: str) -> list[int]:
        return [0] * len(generations)

    async def announce(self, user: str, revision: int) -> None:
        await self._change(user, revision, {})

    async def read(self, user: str) -> Presence:
        return self._users.get(user) or Presence(user, 0, {})

    async def _take_over(self, user: str, machine: str, lease: Lease) -> Takeover:
        old = (await self.read(user)).leases.get(machine)
        wins = old is None or old.generation < lease.generation
        await self._change(user, lease.generation, {machine: lease} if wins else {})
        to_fence = [old.instance] if wins and old and old.instance else []
        return Takeover(bool(to_fence), to_fence, FENCE_SECONDS)

    async def _change(self, user: str, revision: int, leases: dict[str, Lease]) -> None:
        old = await self.read(user)
        self._users[user] = Presence(user, max(old.revision, revision), old.leases | leases)
        self._bus.announce(self._users[user])
