"""What is left to write when a connection ends: its lease's release, and when it was last seen.

Both go in batches, and are tried again after an outage, so that no connection waits for a store.
"""

import asyncio
from collections import deque
from itertools import islice
from time import monotonic
from typing import TYPE_CHECKING

from bridge.store.errors import StoreUnavailable

if TYPE_CHECKING:
    from bridge.actors.supervisor import Node

BATCH = 500
RETRY_SECONDS = 0.25
GATHER_SECONDS = 0.25


class Departures:
    def __init__(self, node: "Node") -> None:
        self._node = node
        self._releases: deque[tuple[tuple[str, str, int], float]] = deque()
        self._sightings: dict[tuple[str, str], int] = {}

    @property
    def is_done(self) -> bool:
        return not self._releases and not self._sightings

    def release(self, user: str, machine: str, generation: int) -> None:
        if not self._releases:
            self._node.spawn(self._write_releases())
        self._releases.append(((user, machine, generation), monotonic()))
        self.mark_seen(user, machine, self._node.stores.registry.now())

    def mark_seen(self, user: str, machine: str, at: int) -> None:
        if not self._sightings:
            self._node.spawn(self._write_sightings())
        self._sightings[user, machine] = max(at, self._sightings.get((user, machine), 0))

    async def _write_releases(self) -> None:
        releases = self._releases
        while batch := [lease for lease, _ in islice(releases, BATCH)]:
            try:
                await self._node.stores.leases.release(batch)
                done = len(batch)
            except StoreUnavailable:
                await asyncio.sleep(RETRY_SECONDS)
                expired = monotonic() - self._node.settings.lease_ttl
                done = sum(left_at < expired for _, left_at in releases)
            for _ in range(done):
                releases.popleft()

    async def _write_sightings(self) -> None:
        sightings = self._sightings
        await asyncio.sleep(GATHER_SECONDS)
        while batch := [(*key, at) for key, at in islice(sightings.items(), BATCH)]:
            try:
                await self._node.stores.registry.mark_seen(batch)
            except StoreUnavailable:
                await asyncio.sleep(4 * RETRY_SECONDS)
                continue
            for user, machine, at in batch:
                if sightings[user, machine] == at:
                    del sightings[user, machine]
