"""Telling whether Redis still has everything that was written to it.

The instance counts up a key of its own, the canary, with every probe. If the count falls back,
Redis was flushed or restored. A different server process is in doubt even if its count is right,
since it may lack what others wrote while this instance was cut off.
"""

from math import inf
from time import monotonic

from bridge.store.bus import LONGEST_ABSENCE
from bridge.store.leases import FENCE_SECONDS
from bridge.store.redis.client import RedisClient
from bridge.store.redis.keys import Keys

CANARY_SECONDS = int(LONGEST_ABSENCE)


class Continuity:
    def __init__(self, client: RedisClient, keys: Keys) -> None:
        self.is_in_doubt = False  # Until a new subscription has reported it.
        self._client, self._keys = client, keys
        self._canary = ""
        self._count = 0
        self._server: str | None = None
        self._started_at, self._lost_at = 0.0, -inf

    def note_server(self, instance: str, identity: str | None) -> None:
        """`identity` is None for a server that will not tell, and so may be any."""
        if (canary := self._keys.canary(instance)) != self._canary:
            self._canary, self._count, self._started_at = canary, 0, monotonic()
        elif self._count and (identity is None or identity != self._server):
            self._note_loss()
        self._server = identity

    async def write_canary(self) -> None:
        commands = ("INCR", self._canary), ("EXPIRE", self._canary, CANARY_SECONDS)
        count, _ = self._client.server.accepted(await self._client.pipeline(commands))
        if count <= self._count:
            self._note_loss()
        self._count = count

    async def fence_left(self, is_lease_missing: bool) -> float:
        """Seconds for which a connection whose lease Redis has lost may still be routing."""
        since = self._lost_at
        if is_lease_missing:
            # Usually it has just expired. But the loss may be newer than our last probe, or older
            # than this instance.
            known = self._count
            if int(await self._client.call("GET", self._canary) or 0) < known:
                self._note_loss()
            since = max(self._lost_at, self._started_at)
        return max(0.0, since + FENCE_SECONDS - monotonic())

    def _note_loss(self) -> None:
        self.is_in_doubt, self._lost_at = True, monotonic()
