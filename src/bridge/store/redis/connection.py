"""A connection that redis-py has opened and logged in, and whose replies hiredis then parses.

redis-py's own reading and writing cost several turns of the event loop for each message between
instances, and reconnect without saying so. This is the only module that uses its private `_writer`.
"""

import asyncio
from collections.abc import Callable
from typing import Any, NoReturn, Self

import hiredis
from redis import exceptions
from redis.asyncio.connection import Connection, DefaultParser

_INCOMPLETE = False  # What hiredis returns for half a reply. Version 2 of RESP has no booleans.


class RedisConnection(asyncio.Protocol):
    """Its methods raise redis-py's exceptions or `OSError`. A refusal is a reply like any other."""

    def __init__(self, opened: Connection) -> None:
        self.address = getattr(opened, "host", ""), getattr(opened, "port", 0)
        self._opened = opened
        self._transport: asyncio.Transport = opened._writer.transport  # type: ignore
        self._transport.set_protocol(self)
        self._reader = hiredis.Reader(exceptions.InvalidResponse, DefaultParser.parse_error)
        self._on_reply: Callable[[Any], None] | None = None
        self._failure: Exception | None = None
        self._has_changed = asyncio.Event()

    @classmethod
    async def open(cls, connection: Connection) -> Self:
        try:
            await connection.connect()  # type: ignore[no-untyped-call]
            # A server that turns us away says why and closes, perhaps before we take over.
            if await connection.can_read():
                await connection.read_response()
        except BaseException:
            await connection.disconnect(nowait=True)
            raise
        return cls(connection)

    def send(self, packed_commands: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(packed_commands)

    async def call(self, *command: Any) -> Any:
        self.send(hiredis.pack_command(command))
        return await self.next_reply()

    async def next_reply(self) -> Any:
        while (reply := self._take_reply()) is _INCOMPLETE:
            await self._wait_for_change()
        return reply

    async def listen(self, on_reply: Callable[[Any], None]) -> NoReturn:
        """Pass on each reply as it arrives, until the connection fails or `on_reply` raises."""
        self._on_reply = on_reply
        try:
            self.data_received(b"")  # Some may have arrived already.
            while True:
                await self._wait_for_change()
        finally:
            self._on_reply = None

    async def close(self) -> None:
        self._transport.abort()
        await self._opened.disconnect(nowait=True)

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        if self._on_reply is None:
            self._has_changed.set()
            return
        try:
            while (reply := self._take_reply()) is not _INCOMPLETE:
                self._on_reply(reply)
        except Exception as error:
            self._on_reply = None
            self.connection_lost(error)

    def connection_lost(self, exc: Exception | None) -> None:
        closed = exceptions.ConnectionError("Connection closed by server.")
        self._failure = self._failure or exc or closed
        self._has_changed.set()

    def _take_reply(self) -> Any:
        reply = self._reader.gets()
        if isinstance(reply, exceptions.ConnectionError):  # Such as LOADING or NOAUTH.
            raise reply
        return reply

    async def _wait_for_change(self) -> None:
        if self._failure:
            raise self._failure
        self._has_changed.clear()
        await self._has_changed.wait()
