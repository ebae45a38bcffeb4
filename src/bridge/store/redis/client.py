"""One pipelined connection to Redis, shared by all callers.

Unlike a pool it keeps commands in order, and many of them share each write and read. It sends
nothing twice: when the connection breaks or a reply is late, every waiting call fails, and the
next call connects afresh. A caller that is cancelled leaves the others' replies in step.
"""

import asyncio
import hashlib
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from importlib.resources import files
from typing import Any

from hiredis import pack_command
from redis.exceptions import NoScriptError, ResponseError

from bridge.store.errors import StoreMisconfigured, StoreUnavailable
from bridge.store.redis.connection import RedisConnection
from bridge.store.redis.errors import IS_A_CLUSTER
from bridge.store.redis.server import RedisServer

TIMEOUT = 1.5

Command = tuple[Any, ...]
Refusal = ResponseError
OnReplies = Callable[[list[Any] | StoreUnavailable], None]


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
        # For each call: who gets its replies, how many there will be, and when it was made.
        self._waiting: deque[tuple[OnReplies, int, float]] = deque()
        self._replies: list[Any] = []  # So far, for the first of those.
        self._session: asyncio.Task[None] | None = None
        self._connection: RedisConnection | None = None

    @property
    def is_idle(self) -> bool:
        return not self._waiting

    def send(self, commands: Sequence[Command], on_replies: OnReplies) -> None:
        """Queue commands now. A command that Redis refuses has a `Refusal` as its reply."""
        is_flush_due = bool(self._unsent)
        self._unsent += map(pack_command, commands)
        self._waiting.append((on_replies, len(commands), time.monotonic()))
        if self._session is None:
            self._session = self._loop.create_task(self._run_session())
        elif len(self._waiting) == 1:
            self._flush()
        elif not is_flush_due:
            self._loop.call_soon(self._flush)  # While Redis is busy, calls share a write.

    def pipeline(self, commands: Sequence[Command]) -> asyncio.Future[list[Any]]:
        """Like `send`, for callers that await the replies."""
        future = self._loop.create_future()
        self.send(commands, partial(_resolve, future))
        return future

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
        self._session = self._connection = None
        self.breaks += 1
        waiting, self._waiting, self._unsent, self._replies = self._waiting, deque(), [], []
        for on_replies, _, _ in waiting:
            on_replies(type(failure)(*failure.args))

    def _flush(self) -> None:
        if self._connection and self._unsent:
            unsent, self._unsent = self._unsent, []
            self._connection.send(b"".join(unsent))

    async def _run_session(self) -> None:
        # On Python 3.11, redis-py can swallow the cancellation from `close` while it connects. So
        # this checks that it is still the session before it touches any call.
        session = asyncio.current_task()
        try:
            connection = await self.server.connect()
        except StoreUnavailable as failure:
            if self._session is session:
                self._fail(failure)
            return
        if self._session is not session:
            await connection.close()
            return
        self._connection = connection
        try:
            self._flush()
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(connection.listen(partial(self._on_reply, connection)))
                tasks.create_task(self._watch_deadline())
        except* Exception as failures:
            if self._session is session:
                self._fail(self.server.record_failure(failures.exceptions[0]))
        finally:
            await connection.close()

    def _on_reply(self, connection: RedisConnection, reply: Any) -> None:
        if connection is not self._connection:
            return  # It was closed a moment ago, and the calls that wait now are the next one's.
        # Recorded here, because not every caller turns a refusal into an exception.
        if isinstance(reply, Refusal) and not isinstance(reply, NoScriptError):
            self.server.record_failure(reply)
        self.server.state.has_answered = True
        self._replies.append(reply)
        if len(self._replies) == self._waiting[0][1]:
            on_replies, _, queued_at = self._waiting.popleft()
            replies, self._replies = self._replies, []
            self.server.latency.observe(time.monotonic() - queued_at)
            on_replies(replies)

    async def _watch_deadline(self) -> None:
        while True:
            waited = time.monotonic() - self._waiting[0][2] if self._waiting else 0
            if waited >= TIMEOUT:
                raise TimeoutError
            await asyncio.sleep(TIMEOUT - waited + 0.001)


def _resolve(future: asyncio.Future[list[Any]], result: list[Any] | StoreUnavailable) -> None:
    if future.cancelled():
        return
    if isinstance(result, StoreUnavailable):
        future.set_exception(result)
    else:
        future.set_result(result)
