"""One pipelined connection to Redis, shared by all callers.

Unlike a pool it keeps commands in order, and many of them share each write and read. It sends
nothing twice: when the connection breaks or a reply is late, every waiting call fails, and the
next call connects afresh. A caller that is cancelled leaves the others' replies in step.
"""

import asyncio
import hashlib
import time
from collections import deque
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from hiredis import pack_command
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import NoScriptError, ResponseError

from bridge.store.errors import StoreMisconfigured, StoreUnavailable
from bridge.store.redis.errors import IS_A_CLUSTER
from bridge.store.redis.server import RedisServer

TIMEOUT = 1.5

Command = tuple[Any, ...]
Refusal = ResponseError


class Script:
    """A Lua file of this package that takes one key."""

    def __init__(self, name: str) -> None:
        self.source = (files("bridge.store.redis") / name).read_bytes()
        self.sha = hashlib.sha1(self.source, usedforsecurity=False).hexdigest()


class RedisClient:
    def __init__(self, server: RedisServer) -> None:
        self.server = server
        self.breaks = 0  # How often the connection has ended.
        self._loop = asyncio.get_running_loop()
        self._unsent: list[bytes] = []
        self._has_unsent = asyncio.Event()
        self._waiting: deque[tuple[asyncio.Future[list[Any]], int, float]] = deque()
        self._session: asyncio.Task[None] | None = None

    @property
    def is_idle(self) -> bool:
        return not self._waiting

    def pipeline(self, commands: Sequence[Command]) -> asyncio.Future[list[Any]]:
        """Queue commands now. A command that Redis refuses has a `Refusal` as its reply."""
        replies = self._loop.create_future()
        self._unsent += map(pack_command, commands)
        self._waiting.append((replies, len(commands), time.monotonic()))
        self._has_unsent.set()
        if self._session is None:
            self._session = self._loop.create_task(self._run_session())
        return replies

    async def call(self, *command: str | bytes | int | float) -> Any:
        return self.server.accepted(await self.pipeline([command]))[0]

    async def evaluate(self, script: Script, calls: Sequence[Command]) -> list[Any]:
        """Run a script once for each key and its arguments."""
        replies = await self.pipeline([("EVALSHA", script.sha, 1, *call) for call in calls])
        # Redis forgets its scripts on a restart. These calls did not run, so they may be repeated.
        if not_run := [n for n, reply in enumerate(replies) if isinstance(reply, NoScriptError)]:
            again = [("EVALSHA", script.sha, 1, *calls[n]) for n in not_run]
            loaded, *late = await self.pipeline([("SCRIPT", "LOAD", script.source), *again])
            self.server.accepted([loaded])
            for n, reply in zip(not_run, late, strict=True):
                replies[n] = reply
        return self.server.accepted(replies)

    async def info(self) -> dict[str, str]:
        """The fields of INFO, or none if it is refused. Most hosted servers refuse CONFIG GET."""
        (reply,) = await self.pipeline([("INFO",)])
        lines = [] if isinstance(reply, Refusal) else reply.decode(errors="replace").splitlines()
        return dict(line.split(":", 1) for line in lines if ":" in line)

    async def require_matching_mode(self) -> None:
        """A cluster's node redirects only some keys, so a plain URL might work at first."""
        (hello,) = await self.pipeline([("HELLO",)])  # Unlike INFO, it needs no right.
        if not self.server.cluster_seeds and isinstance(hello, list) and b"cluster" in hello:
            raise StoreMisconfigured(f"{self.server.name}: {IS_A_CLUSTER}")

    def close(self) -> None:
        """Drop the connection and fail the waiting calls."""
        if self._session:
            self._session.cancel()
        self._fail(StoreUnavailable(f"{self.server.name}: the connection was closed"))

    def _fail(self, failure: StoreUnavailable) -> None:
        self._session = None
        self.breaks += 1
        self._unsent = []
        while self._waiting:
            replies = self._waiting.popleft()[0]
            if not replies.done():
                replies.set_exception(type(failure)(*failure.args))

    async def _run_session(self) -> None:
        # After `close`, the reader and the writer may run once more before they are cancelled.
        # They must not touch the calls of the next session, so they check this count.
        breaks = self.breaks
        try:
            connection = await self.server.connect()
        except StoreUnavailable as failure:
            self._fail(failure)
            return
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._write(connection, breaks))
                tasks.create_task(self._read(connection, breaks))
                tasks.create_task(self._watch_deadline())
        except* Exception as failures:
            if self._session is asyncio.current_task():
                self._fail(self.server.explain(failures.exceptions[0]))
        finally:
            await connection.disconnect(nowait=True)

    async def _write(self, connection: AbstractConnection, breaks: int) -> None:
        # Checked each time, because redis-py would quietly reconnect and leave replies out of step.
        while await self._has_unsent.wait() and connection.is_connected and self.breaks == breaks:
            self._has_unsent.clear()
            unsent, self._unsent = self._unsent, []
            await connection.send_packed_command(unsent, check_health=False)
        raise ConnectionResetError

    async def _read(self, connection: AbstractConnection, breaks: int) -> None:
        replies: list[Any] = []
        while True:
            try:
                replies.append(await connection.read_response())
            except Refusal as refusal:
                replies.append(refusal.with_traceback(None))
                # Reported here, because not every caller turns a refusal into an exception.
                if not isinstance(refusal, NoScriptError):
                    self.server.explain(refusal)
            self.server.state.has_answered = True
            if self.breaks != breaks:
                raise ConnectionResetError
            waiter, expected, queued_at = self._waiting[0]
            if len(replies) == expected:
                self._waiting.popleft()
                self.server.latency.observe(time.monotonic() - queued_at)
                if not waiter.done():
                    waiter.set_result(replies)
                replies = []

    async def _watch_deadline(self) -> None:
        while True:
            waited = time.monotonic() - self._waiting[0][2] if self._waiting else 0
            if waited >= TIMEOUT:
                raise TimeoutError
            await asyncio.sleep(TIMEOUT - waited + 0.001)
