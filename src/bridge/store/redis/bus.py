"""The bus on Redis Pub/Sub: a channel for each instance, on a connection that never reconnects."""

import asyncio
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NoReturn

from bridge.store.bus import OnPublished
from bridge.store.errors import StoreUnavailable
from bridge.store.leases import Presence
from bridge.store.redis.client import TIMEOUT, RedisClient, Refusal
from bridge.store.redis.connection import RedisConnection
from bridge.store.redis.continuity import Continuity
from bridge.store.redis.errors import ClusterDown
from bridge.store.redis.keys import Keys
from bridge.store.redis.leases import decode_presence
from bridge.store.redis.server import DRIVER_ERRORS, RedisServer


async def subscribe(
    server: RedisServer, connection: RedisConnection, keys: Keys, channel: str
) -> None:
    try:
        async with asyncio.timeout(TIMEOUT):
            if isinstance(reply := await connection.call(keys.subscribe_command, channel), Refusal):
                raise reply
    except DRIVER_ERRORS as error:
        raise server.record_failure(error) from None


async def next_message(server: RedisServer, connection: RedisConnection) -> bytes:
    try:
        return _published_data(server, await connection.next_reply())
    except DRIVER_ERRORS as error:
        raise server.record_failure(error) from None


def _published_data(server: RedisServer, reply: Any) -> bytes:
    if isinstance(reply, Refusal):
        raise reply
    if not isinstance(data := reply[-1], bytes):  # It is the count in a `sunsubscribe`.
        raise StoreUnavailable(f"{server.name}: a slot has moved")
    return data


class RedisSubscription:
    def __init__(
        self, client: RedisClient, connection: RedisConnection, continuity: Continuity
    ) -> None:
        self.may_have_lost_data, continuity.is_in_doubt = continuity.is_in_doubt, False
        self._client, self._connection, self._continuity = client, connection, continuity
        self._client_breaks = client.breaks

    async def listen(self, on_message: Callable[[bytes | Presence], None]) -> NoReturn:
        server = self._client.server

        def on_reply(reply: Any) -> None:
            data = _published_data(server, reply)
            on_message(_read_notice(data) if data.startswith(b"{") else data)

        try:
            await self._connection.listen(on_reply)
        except DRIVER_ERRORS as error:
            raise server.record_failure(error) from None

    async def verify(self) -> None:
        server = self._client.server
        if self._client.breaks != self._client_breaks:
            # The new connection may lead to another server.
            raise StoreUnavailable(f"{server.name}: the connection for commands broke")
        await self._write_canary()
        if self._continuity.is_in_doubt:
            raise StoreUnavailable(f"{server.name}: lost its data")
        await server.require_master(self._connection)

    async def _write_canary(self) -> None:
        """Another master's failover stops the whole cluster briefly, but not its Pub/Sub.

        Waiting for it to end is safe, since trust runs out by itself while no probe is sent.
        """
        while True:
            with suppress(ClusterDown):
                return await self._continuity.write_canary()
            await asyncio.sleep(0.05)

    async def close(self) -> None:
        await self._connection.close()


class RedisBus:
    def __init__(self, client: RedisClient, keys: Keys, continuity: Continuity) -> None:
        self._client, self._keys, self._continuity = client, keys, continuity

    async def subscribe(self, instance: str) -> RedisSubscription:
        # After a failover the client may still be with the old master, so it connects again too.
        self._client.close()
        connection = await self._client.server.connect()
        try:
            async with asyncio.timeout(TIMEOUT):
                self._continuity.note_server(instance, await _identity(connection))
            channel = self._keys.channel(instance)
            await subscribe(self._client.server, connection, self._keys, channel)
            await self._continuity.write_canary()
        except BaseException as error:
            await connection.close()
            if isinstance(error, DRIVER_ERRORS):
                raise self._client.server.record_failure(error) from None
            raise
        return RedisSubscription(self._client, connection, self._continuity)

    def publish(self, batches: Mapping[str, bytes], on_published: OnPublished) -> None:
        publish, channel = self._keys.publish_command, self._keys.channel
        commands = [(publish, channel(to), data) for to, data in batches.items()]
        self._client.send(commands, on_published)


def _read_notice(data: bytes) -> Presence | bytes:
    """Data that is not from the lease script is passed on, and later counted as unreadable."""
    try:
        return decode_presence(data)
    except (ValueError, RecursionError):
        return data


async def _identity(connection: RedisConnection) -> str | None:
    """The first id changes when Redis restarts, and the second when it copies another's data."""
    if isinstance(reply := await connection.call("INFO"), Refusal):
        return None
    info = reply.decode(errors="replace")
    return " ".join(re.findall(r"^(?:run_id|master_replid):(\w+)", info, re.MULTILINE)) or None
