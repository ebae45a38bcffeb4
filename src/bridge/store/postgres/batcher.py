"""Combines many users' calls into one statement. There is no timer: a lone call goes at once."""

import asyncio
from collections.abc import Awaitable, Callable
from copy import copy
from typing import Generic, TypeVar

from bridge.store.errors import StoreUnavailable

A = TypeVar("A")
R = TypeVar("R")

MOST_CALLS = 256


class Batcher(Generic[A, R]):
    """Calls that come while a statement is in flight share the next one."""

    def __init__(self, run: Callable[[list[A]], Awaitable[list[R]]]) -> None:
        self._run = run
        self._waiting: list[tuple[A, asyncio.Future[R]]] = []
        self._task: asyncio.Task[None] | None = None

    def __call__(self, argument: A) -> asyncio.Future[R]:
        self._waiting.append((argument, result := asyncio.Future[R]()))
        self._task = self._task or asyncio.create_task(self._work())
        return result

    async def _work(self) -> None:
        while batch := self._waiting[:MOST_CALLS]:
            del self._waiting[:MOST_CALLS]
            try:
                results = await self._run([argument for argument, _ in batch])
            except Exception as error:
                # The queued calls fail too, since they would pile up while each batch times out.
                failed, self._waiting = batch + self._waiting, []
                # Each caller gets a copy, since every raise adds to an exception's traceback.
                is_ours = isinstance(error, StoreUnavailable)
                for _, waiter in failed:
                    if not waiter.done():
                        waiter.set_exception(copy(error) if is_ours else error)
            else:
                for (_, waiter), result in zip(batch, results, strict=True):
                    if not waiter.done():
                        waiter.set_result(result)
        self._task = None
