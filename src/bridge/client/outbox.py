"""One connection's outgoing frames: written in the order given, as the pacer and socket allow.

Whoever queues a frame waits for its turn, so the queue is no longer than the program has senders.
"""

import asyncio
from collections import deque
from time import monotonic

from bridge.client.link import Link
from bridge.client.pacing import Pacer

# True once its frame is written, False if the connection ends first. Cancelling withdraws it.
Turn = asyncio.Future[bool]


class Outbox:
    def __init__(self, link: Link, pacer: Pacer) -> None:
        self._link, self._pacer = link, pacer
        self._queue: deque[tuple[bytes, Turn]] = deque()
        self._timer: asyncio.TimerHandle | None = None
        link.on_writable = self._drain

    def offer(self, frame: bytes) -> bool:
        """Write a frame now, or not at all."""
        if self._queue or not self._link.is_writable or self._pacer.take(len(frame), monotonic()):
            return False
        self._link.write(frame)
        return True

    def put(self, frame: bytes) -> Turn | None:
        """Write a frame now, or queue it and return its turn."""
        if self.offer(frame):
            return None
        turn: Turn = self._link.loop.create_future()
        self._queue.append((frame, turn))
        self._drain()
        return turn

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        for _, turn in self._queue:
            if not turn.done():
                turn.set_result(False)
        self._queue.clear()

    def _drain(self) -> None:
        while self._queue and not self._timer and self._link.is_writable:
            frame, turn = self._queue[0]
            if not turn.cancelled():
                if wait := self._pacer.take(len(frame), monotonic()):
                    self._timer = self._link.loop.call_later(wait, self._wake)
                    return
                self._link.write(frame)
                turn.set_result(True)
            self._queue.popleft()

    def _wake(self) -> None:
        self._timer = None
        self._drain()
