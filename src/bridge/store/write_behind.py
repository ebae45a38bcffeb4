"""Writes that no connection waits for: releasing its lease, and storing when it was last seen.

Both go in batches, and are tried again after an outage.
"""

import asyncio
from collections import deque
from itertools import islice
from time import monotonic

from bridge.store.errors import StoreUnavailable
from bridge.store.leases import Leases
from bridge.store.registry import Registry

BATCH = 500
PAUSE_SECONDS = 0.25


class ReleaseWriter:
    def __init__(self, leases: Leases, lease_ttl: float) -> None:
        self._leases, self._lease_ttl = leases, lease_ttl
        self._releases: deque[tuple[tuple[str, str, int], float]] = deque()  # Each with its time.
        self._has_releases = asyncio.Event()

    @property
    def is_done(self) -> bool:
        return not self._releases

    def release(self, user: str, machine: str, generation: int) -> None:
        self._releases.append(((user, machine, generation), monotonic()))
        self._has_releases.set()

    async def run(self) -> None:
        releases = self._releases
        while await self._has_releases.wait():
            while batch := [lease for lease, _ in islice(releases, BATCH)]:
                try:
                    await self._leases.release(batch)
                    done = len(batch)
                except StoreUnavailable:
                    await asyncio.sleep(PAUSE_SECONDS)
                    expired = monotonic() - self._lease_ttl  # These have ended by themselves.
                    done = sum(left_at < expired for _, left_at in releases)
                for _ in range(done):
                    releases.popleft()
            self._has_releases.clear()


class LastSeenWriter:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._last_seen: dict[tuple[str, str], int] = {}

    @property
    def is_done(self) -> bool:
        return not self._last_seen

    def mark_seen(self, user: str, machine: str, at: int) -> None:
        self._last_seen[user, machine] = max(at, self._last_seen.get((user, machine), 0))

    async def run(self) -> None:
        updates = self._last_seen
        while True:
            await asyncio.sleep(PAUSE_SECONDS)
            while batch := [(*key, at) for key, at in islice(updates.items(), BATCH)]:
                try:
                    await self._registry.mark_seen(batch)
                except StoreUnavailable:
                    await asyncio.sleep(4 * PAUSE_SECONDS)
                    continue
                for user, machine, at in batch:
                    if updates[user, machine] == at:
                        del updates[user, machine]
