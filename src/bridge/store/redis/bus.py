"""The bus on Redis Pub/Sub: a channel for each instance, on a connection that never reconnects."""

import asyncio
from collections.abc import Mapping

from redis.asyncio.connection import AbstractConnection

from bridge.store.errors import StoreUnavailable
from bridge.store.leases import Presence
from bridge.store.redis.client import TIMEOUT, RedisClient
from bridge.store.redis.keys import Keys
from bridge.store.redis.leases import decode_presence
from bridge.store.redis.server import DRIVER_ERRORS

_CANARY_MS = 10_000
_OPENING_BRACE = ord("{")


class RedisSubscription:
    def __init__(self, client: RedisClient, connection: AbstractConnection, canary: str) -> None:
        self._client = client
        self._connection = connection
        self._canary = canary

    async def receive(self) -> bytes | Presence:
        try:
            data: bytes = (await self._connection.read_response())[2]
        except DRIVER_ERRORS as error:
            raise self._client.server.explain(error) from None
        return decode_presence(data) if data[0] == _OPENING_BRACE else data

    async def verify(self) -> None:
        server = self._client.server
        if not await self._client.call("SET", self._canary, 1, "XX", "PX", _CANARY_MS):
            raise StoreUnavailable(f"{server.name}: lost its data")
        if await server.has_moved(self._connection):
            raise StoreUnavailable(f"{server.name}: Sentinel named a new master")

    async def close(self) -> None:
        await self._connection.disconnect(nowait=True)


class RedisBus:
    def __init__(self, client: RedisClient, keys: Keys) -> None:
        self._client = client
        self._keys = keys

    async def subscribe(self, instance: str) -> RedisSubscription:
        server, canary = self._client.server, self._keys.canary(instance)
        # After a failover the client may still be with the old master. Both start afresh.
        self._client.close()
        await self._client.call("SET", canary, 1, "PX", _CANARY_MS)
        connection = await server.connect()
        try:
            async with asyncio.timeout(TIMEOUT):
                channel = self._keys.channel(instance)
                await connection.send_command("SUBSCRIBE", channel, check_health=False)
                await connection.read_response()
        except DRIVER_ERRORS as error:
            await connection.disconnect(nowait=True)
            raise server.explain(error) from None
        return RedisSubscription(self._client, connection, canary)

    def publish(self, batches: Mapping[str, bytes]) -> asyncio.Future[list[object]]:
        channel = self._keys.channel
        return self._client.pipeline(
            [("PUBLISH", channel(to), data) for to, data in batches.items()]
        )
