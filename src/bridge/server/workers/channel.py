"""What the parent and a worker say to each other, over a socket pair that only they hold."""

import asyncio
import pickle
import socket
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from prometheus_client.core import Metric

from bridge.http.ops.actor_report import Query, Report
from bridge.server.fleet import Identity
from bridge.settings import Settings

_LENGTH_BYTES = 4


@dataclass
class Assignment:
    """A worker's standard input. Settings hold passwords, so they stay off the command line."""

    number: int
    settings: Settings
    identity: Identity
    main_port: int  # This and the next are inherited file descriptors.
    load_table: int  # Its lock also gives the processes turns to write the log.


@dataclass
class Question:
    id: int
    query: Query | None  # None asks for the gauges.


@dataclass
class Answer:
    id: int
    content: Report | list[Metric]


@dataclass
class Counts:
    """A worker's counters and histograms. Sent regularly, they also show that it is alive."""

    families: list[Metric]


class Started:
    """The worker accepts connections."""


@dataclass
class Failed:
    """The worker could not start, and is about to exit."""

    error: Exception


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)

    async def flush(self) -> None:
        self._writer.transport.set_write_buffer_limits(0)
        with suppress(OSError):
            await self._writer.drain()

    async def messages(self) -> AsyncIterator[Any]:
        """Ends when the other process has gone."""
        with suppress(EOFError, OSError):
            while True:
                length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
                yield pickle.loads(await self._reader.readexactly(length))

    def close(self) -> None:
        self._writer.transport.abort()
