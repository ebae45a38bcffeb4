"""Incoming messages on their way to handlers, in bounded memory.

Each source has two lanes. Its events run one at a time, in order; its requests run side by side.
Reading never pauses for a full lane: a handler may be waiting for a response that is still unread.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from bridge.client.messages import Message

CONCURRENT_REQUESTS = 256
LANE_BYTES = 16 * 1024 * 1024
TOTAL_BYTES = 4 * LANE_BYTES
# What a message is taken to weigh besides its payload.
OVERHEAD_BYTES = 512


class _Lane:
    __slots__ = ("key", "waiting", "weight", "vacancies", "is_worker_due")

    def __init__(self, key: tuple[str, str]) -> None:
        self.key = key
        self.waiting: deque[Message] = deque()
        self.weight = 0  # Of what waits and what runs.
        self.vacancies = CONCURRENT_REQUESTS if key[1] == "request" else 1
        self.is_worker_due = False


class Inbox:
    def __init__(self, handle: Callable[[Message], Awaitable[None]]) -> None:
        self._handle = handle
        self._lanes: dict[tuple[str, str], _Lane] = {}
        self._workers: set[asyncio.Task[None]] = set()
        self._weight = 0
        self._is_closed = False

    def offer(self, message: Message) -> bool:
        """False if there is no room for it."""
        key, weight = (message.source, message.type), len(message.raw) + OVERHEAD_BYTES
        lane = self._lanes.get(key) or _Lane(key)
        if lane.weight + weight > LANE_BYTES or self._weight + weight > TOTAL_BYTES:
            return False
        self._lanes[key] = lane
        lane.waiting.append(message)
        lane.weight += weight
        self._weight += weight
        self._staff(lane)
        return True

    async def close(self) -> None:
        """Cancel the handlers that run, and start no more."""
        self._is_closed = True
        for worker in self._workers:
            worker.cancel()
        await asyncio.gather(*self._workers, return_exceptions=True)

    def _staff(self, lane: _Lane) -> None:
        if lane.waiting and lane.vacancies and not lane.is_worker_due and not self._is_closed:
            lane.vacancies -= 1
            lane.is_worker_due = True
            self._workers.add(worker := asyncio.create_task(self._work(lane)))
            worker.add_done_callback(self._workers.discard)

    async def _work(self, lane: _Lane) -> None:
        lane.is_worker_due = False
        try:
            while lane.waiting and not self._is_closed:
                message = lane.waiting.popleft()
                # One stand-in, in case this handler waits. If none does, two tasks serve a batch.
                self._staff(lane)
                try:
                    await self._handle(message)
                finally:
                    weight = len(message.raw) + OVERHEAD_BYTES
                    lane.weight -= weight
                    self._weight -= weight
        finally:
            lane.vacancies += 1
            self._staff(lane)  # Others still wait if a handler cancelled its own task.
            if not lane.weight and self._lanes.get(lane.key) is lane:
                del self._lanes[lane.key]
