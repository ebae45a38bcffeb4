"""Combines many users' calls into one statement. There is no timer: a lone call goes at once."""

import asyncio
from collections.abc import Awaitable, Callable
from copy import copy
from typing import Generic, TypeVar

from bridge.store.errors import Abandoned, StoreUnavailable

A = TypeVar("A")
R = TypeVar("R")

# When statements are slow, this many calls for each of them is the most that can get through.
MOST_CALLS = 1024


class Batcher(Generic[A, R]):
    """Calls that come while a statement is in flight share the next one."""

    def __init__(self, run: Callable[[list[A]], Awaitable[list[R]]]) -> None:
        self._run = run
        self._waiting: list[tuple[A, asyncio.Future[R], asyncio.Event | None]] = []
        self._task: asyncio.Task[None] | None = None

    def __call__(self, argument: A, unless: asyncio.Event | None) -> asyncio.Future[R]:
        self._waiting.append((argument, result := asyncio.Future[R](), unless))
        self._task = self._task or asyncio.create_task(self._work())
        return result

    async def _work(self) -> None:
        while batch := self._next_batch():
            try:
                results = await self._run([argument for argument, _, _ in batch])
            except Exception as error:
                # The queued calls fail too, since they would pile up while each batch times out.
                failed, self._waiting = batch + self._waiting, []
                # Each caller gets a copy, since every raise adds to an exception's traceback.
                is_ours = isinstance(error, StoreUnavailable)
                for _, waiter, _ in failed:
                    if not waiter.done():
                        waiter.set_exception(copy(error) if is_ours else error)
            else:
                for (_, waiter, _), result in zip(batch, results, strict=True):
                    if not waiter.done():
                        waiter.set_result(result)
        self._task = None

    def _next_batch(self) -> list[tuple[A, asyncio.Future[R], asyncio.Event | None]]:
        for _, waiter, unless in self._waiting:
            if unless and unless.is_set() and not waiter.done():
                waiter.set_exception(Abandoned())
        wanted = [call for call in self._waiting if not call[1].done()]
        self._waiting = wanted[MOST_CALLS:]
        return wanted[:MOST_CALLS]
