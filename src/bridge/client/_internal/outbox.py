"""One connection's outgoing frames: written in the order given, as the pacer and socket allow.

Whoever queues a frame waits for its turn, so the queue is no longer than the program has senders.
"""

import asyncio
from collections import deque
from time import monotonic

from bridge.client._internal.pacing import Pacer
from bridge.client._internal.websocket import Link

# True once its frame is written, False if the connection ends first. Cancelling withdraws it.
Turn = asyncio.Future[bool]

# With so many frames queued, sending counts as held up.
BACKLOG_FRAMES = 256


class Outbox:
    def __init__(self, link: Link, pacer: Pacer) -> None:
        self._link, self._pacer = link, pacer
        self._queue: deque[tuple[bytes, Turn]] = deque()
        self._has_frames = asyncio.Event()

    def put(self, frame: bytes) -> Turn:
        turn: Turn = asyncio.get_running_loop().create_future()
        self._queue.append((frame, turn))
        self._has_frames.set()
        return turn

    def offer(self, frame: bytes) -> None:
        """Queue a frame that nobody waits for, unless sending is held up."""
        if len(self._queue) < BACKLOG_FRAMES:
            self.put(frame)

    def close(self) -> None:
        for _, turn in self._queue:
            if not turn.done():
                turn.set_result(False)
        self._queue.clear()

    async def run(self) -> None:
        while self._link.is_open:
            if not self._queue:
                self._has_frames.clear()
                await self._has_frames.wait()
                continue
            frame, turn = self._queue[0]
            if turn.cancelled():
                self._queue.popleft()
            elif wait := self._pacer.take(len(frame), monotonic()):
                await asyncio.sleep(wait)
            else:
                self._queue.popleft()
                turn.set_result(True)
                await self._link.write(frame)
