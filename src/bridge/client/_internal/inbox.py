"""Incoming messages on their way to handlers, in bounded memory.

Each message runs in a task of its own, so nothing that a handler does to its task affects another.
Each source has two lanes. Its events run one at a time, in order; its requests run side by side.
Reading never pauses for a full lane: a handler may be waiting for a response that is still unread.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from bridge.client._internal.log import log_failure
from bridge.client.messages import Message

CONCURRENT_REQUESTS = 256
LANE_BYTES = 16 * 1024 * 1024
TOTAL_BYTES = 4 * LANE_BYTES
# What a message is taken to weigh besides its payload.
OVERHEAD_BYTES = 512


class _Lane:
    __slots__ = ("key", "waiting", "weight", "vacancies")

    def __init__(self, key: tuple[str, str]) -> None:
        self.key = key
        self.waiting: deque[Message] = deque()
        self.weight = 0  # Of what waits and what runs.
        self.vacancies = CONCURRENT_REQUESTS if key[1] == "request" else 1


class Inbox:
    def __init__(self, handle: Callable[[Message], Coroutine[Any, Any, None]]) -> None:
        self._handle = handle
        self._lanes: dict[tuple[str, str], _Lane] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._weight = 0
        self.is_closed = False

    def offer(self, message: Message) -> bool:
        """False if there is no room for it."""
        key, weight = (message.source, message.type), _weight(message)
        lane = self._lanes.get(key) or _Lane(key)
        if lane.weight + weight > LANE_BYTES or self._weight + weight > TOTAL_BYTES:
            return False
        self._lanes[key] = lane
        lane.waiting.append(message)
        lane.weight += weight
        self._weight += weight
        self._start_next(lane)
        return True

    async def close(self) -> None:
        """Cancel the handlers that run, and start no more."""
        if self.is_closed:
            return
        self.is_closed = True
        others = self._tasks - {asyncio.current_task()}  # A handler may close its own agent.
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    def _start_next(self, lane: _Lane) -> None:
        if lane.waiting and lane.vacancies and not self.is_closed:
            lane.vacancies -= 1
            message = lane.waiting.popleft()
            self._tasks.add(task := asyncio.create_task(self._handle(message)))
            task.add_done_callback(partial(self._finish, lane, message))

    def _finish(self, lane: _Lane, message: Message, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        # Left in the task, an exception would be logged by asyncio with its text.
        if not task.cancelled() and (error := task.exception()):
            log_failure(f"the handler of {message!r}", error)
        lane.vacancies += 1
        lane.weight -= _weight(message)
        self._weight -= _weight(message)
        self._start_next(lane)
        if not lane.weight:
            del self._lanes[lane.key]


def _weight(message: Message) -> int:
    return len(message.raw) + OVERHEAD_BYTES
