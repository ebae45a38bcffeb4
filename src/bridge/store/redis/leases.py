"""Leases in Redis: one document for each user, changed only by `leases.lua`."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import msgspec
from msgspec.structs import replace

from bridge.store.leases import FENCE_SECONDS, Lease, Presence, Reclaim, Takeover
from bridge.store.redis.client import RedisClient, Script
from bridge.store.redis.continuity import CANARY_SECONDS, Continuity
from bridge.store.redis.keys import Keys

decode_presence = msgspec.json.Decoder(Presence).decode

_SCRIPT = Script("leases.lua")


class _StoredLease(Lease, frozen=True):
    expires_at: int = 0


class _Stored(msgspec.Struct):
    revision: int = 0
    leases: dict[str, _StoredLease] = msgspec.field(default_factory=dict)


_decode_stored = msgspec.json.Decoder(_Stored).decode


class RedisLeases:
    def __init__(self, client: RedisClient, keys: Keys, ttl: float, continuity: Continuity) -> None:
        self._client, self._keys, self._continuity = client, keys, continuity
        times = (round(seconds * 1000) for seconds in (ttl, FENCE_SECONDS, CANARY_SECONDS))
        self._constants = (keys.publish_command, keys.channel(""), keys.canary(""), *times)

    async def claim(
        self, user: str, machine: str, generation: int, instance: str, previous: int
    ) -> Takeover:
        return await self._take_over((user, "claim", machine, generation, instance), previous)

    async def revoke(self, user: str, machine: str, generation: int, previous: int) -> Takeover:
        return await self._take_over((user, "revoke", machine, generation), previous)

    async def _take_over(self, call: tuple[Any, ...], previous: int) -> Takeover:
        ((replaced, known, wait_ms, *instances),) = await self._run([call])
        loss_wait = await self._continuity.fence_left(known < previous) if previous else 0.0
        names = [instance.decode() for instance in instances]
        return Takeover(bool(replaced), names, wait_ms / 1000, loss_wait)

    async def reclaim(self, reclaims: Sequence[Reclaim], instance: str) -> None:
        await self._run(
            (user, "reclaim", instance, int(is_verified), *chain(*connections))
            for user, connections, is_verified in reclaims
        )

    async def release(self, leases: Sequence[tuple[str, str, int]]) -> None:
        await self._run((user, "release", *lease) for user, *lease in leases)

    async def renew(self, generations: Mapping[str, Sequence[int]], instance: str) -> list[int]:
        return await self._run((user, "renew", instance, *own) for user, own in generations.items())

    async def announce(self, user: str, revision: int) -> None:
        await self._run([(user, "announce", revision)])

    async def read(self, user: str) -> Presence:
        replies = await self._client.pipeline([("GET", self._keys.leases(user)), ("TIME",)])
        document, (seconds, microseconds) = self._client.server.accepted(replies)
        stored, now = (
            _decode_stored(document or b"{}"),
            int(seconds) * 1000 + int(microseconds) // 1000,
        )
        leases: dict[str, Lease] = {
            machine: lease if lease.expires_at > now else replace(lease, instance="")
            for machine, lease in stored.leases.items()
        }
        return Presence(user, stored.revision, leases)

    async def _run(self, calls: Iterable[tuple[Any, ...]]) -> list[Any]:
        return await self._client.evaluate(
            _SCRIPT, [(self._keys.leases(call[0]), *self._constants, *call) for call in calls]
        )
