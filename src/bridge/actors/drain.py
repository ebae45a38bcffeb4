"""Closing an instance's connections at an even pace before a shutdown, the longest silent first.

An endpoint that has been silent for long is the least likely to be waiting for a response or
working on one, so few requests are cut, although the bridge knows nothing of requests.
"""

import asyncio
import heapq
from collections.abc import Iterable
from time import monotonic
from typing import Any, Protocol

from bridge.actors.messages import CloseGracefully
from bridge.logs import log

# Closes that fall due within this time of each other are made together.
_SHORTEST_WAIT = 0.01


class Drainable(Protocol):
    is_stopped: bool
    last_message_at: float

    def tell(self, message: CloseGracefully) -> None: ...


class Drain:
    """The instance must accept no more connections, since this closes only those it is given."""

    def __init__(self, connections: Iterable[Any], seconds: float) -> None:
        # Each entry has the time of the connection's last message, as it was when last looked at.
        self._heap: list[tuple[float, int, Drainable]] = [
            (each.last_message_at, number, each) for number, each in enumerate(connections)
        ]
        heapq.heapify(self._heap)
        self._interval = seconds / max(1, len(self._heap))
        self._next_close_at = monotonic() + self._interval
        self._closed = 0

    async def run(self) -> None:
        while self._heap:
            await asyncio.sleep(max(_SHORTEST_WAIT, self._next_close_at - monotonic()))
            while self._next_close_at <= monotonic() and (connection := self.take_longest_silent()):
                connection.tell(CloseGracefully())
                self._closed += 1
                self._next_close_at += self._interval
        log.info("bridge.drained", closed=self._closed)
        await asyncio.Event().wait()  # A supervised task never returns.

    def take_longest_silent(self) -> Drainable | None:
        """A message only moves a connection back, so only the first entry needs to be current."""
        while self._heap:
            noted_at, number, connection = self._heap[0]
            if connection.is_stopped:
                heapq.heappop(self._heap)
            elif connection.last_message_at > noted_at:
                heapq.heapreplace(self._heap, (connection.last_message_at, number, connection))
            else:
                return heapq.heappop(self._heap)[2]
        return None
