"""Statuses, commands and traces in the first partition, and each user's history in their own."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import msgspec

from bridge.store import partition_number
from bridge.store.admin import (
    ENTRY_SECONDS,
    HISTORY_RECORDS,
    HISTORY_SECONDS,
    Command,
    ProcessStatus,
    Record,
)
from bridge.store.errors import StoreUnavailable
from bridge.store.redis.bus import next_message, subscribe
from bridge.store.redis.client import RedisClient, Script
from bridge.store.redis.keys import Keys

T = TypeVar("T")

_ENTRIES, _HISTORY = Script("entries.lua"), Script("history.lua")
_encoder, _decode_lines = msgspec.json.Encoder(), msgspec.json.Decoder(Record).decode_lines


def _put(key: str, field: str, value: object) -> tuple[Any, ...]:
    return key, field, _encoder.encode(value), round(ENTRY_SECONDS * 1000)


def _decode_entries(entries: list[list[bytes]], kind: type[T]) -> dict[str, T]:
    return {field.decode(): msgspec.json.decode(value, type=kind) for field, value in entries}


class RedisAdmin:
    def __init__(self, clients: Mapping[Keys, RedisClient]) -> None:
        self._partitions = list(clients.items())
        self._keys, self._client = self._partitions[0]
        self._has_pruned = False

    # For instances.

    async def report(self, process: str, status: ProcessStatus) -> dict[str, Command]:
        if not self._has_pruned:
            await self.processes()  # Listing removes ended processes, even if nobody else lists.
            self._has_pruned = True
        calls = [_put(self._keys.processes, process, status), (self._keys.commands,)]
        _, commands = await self._client.evaluate(_ENTRIES, calls)
        return _decode_entries(commands, Command)

    async def publish_trace(self, trace: str, records: Sequence[Record]) -> None:
        channel, lines = self._keys.trace(trace), _encoder.encode_lines(records)
        await self._client.call(self._keys.publish_command, channel, lines)

    async def add_history(self, records: Mapping[str, Sequence[Record]]) -> list[str]:
        users: defaultdict[tuple[Keys, RedisClient], list[str]] = defaultdict(list)
        for user in records:
            users[self.partition_of(user)].append(user)

        async def add(keys: Keys, client: RedisClient, own: list[str]) -> list[str]:
            limits = HISTORY_RECORDS, HISTORY_SECONDS
            calls = [(keys.history(u), *limits, _encoder.encode_lines(records[u])) for u in own]
            try:
                await client.evaluate(_HISTORY, calls)
            except StoreUnavailable:
                return own
            return []

        failed = await asyncio.gather(*(add(*partition, own) for partition, own in users.items()))
        return [user for own in failed for user in own]

    # For `bridge admin`. Each may raise `StoreUnavailable`.

    async def processes(self) -> dict[str, ProcessStatus]:
        (entries,) = await self._client.evaluate(_ENTRIES, [(self._keys.processes,)])
        return _decode_entries(entries, ProcessStatus)

    async def commands(self) -> dict[str, Command]:
        (entries,) = await self._client.evaluate(_ENTRIES, [(self._keys.commands,)])
        return _decode_entries(entries, Command)

    async def put_command(self, command_id: str, command: Command) -> None:
        await self._client.evaluate(_ENTRIES, [_put(self._keys.commands, command_id, command)])

    async def history(self, user: str) -> list[Record]:
        keys, client = self.partition_of(user)
        records = _decode_lines(await client.call("GET", keys.history(user)) or b"")
        # A write that timed out is made again, and may have been stored twice.
        return [record for n, record in enumerate(records) if record not in records[:n]]

    @asynccontextmanager
    async def following(self, trace: str) -> AsyncIterator[AsyncIterator[Record]]:
        server = self._client.server
        connection = await server.connect()

        async def records() -> AsyncIterator[Record]:
            while True:
                for record in _decode_lines(await next_message(server, connection)):
                    yield record

        try:
            await subscribe(server, connection, self._keys, self._keys.trace(trace))
            yield records()
        finally:
            await connection.close()

    def partition_of(self, user: str) -> tuple[Keys, RedisClient]:
        return self._partitions[partition_number(user, len(self._partitions))]
