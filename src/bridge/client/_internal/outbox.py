"""Writes outgoing frames in order, as fast as the rate limits and the socket allow.

Each sender waits until its frame is written, so the queue holds at most one frame for each sender.
"""

import asyncio
from collections import deque
from time import monotonic

from bridge.client._internal.pacing import Pacer
from bridge.client._internal.websocket import WebSocket
from bridge.protocol.frames import Limits

BACKLOG_FRAMES = 256


class Outbox:
    def __init__(self) -> None:
        self.pacer = Pacer()
        self.is_open = False
        self._queue: deque[tuple[bytes, asyncio.Future[bool]]] = deque()
        self._has_frames = asyncio.Event()

    def open(self, limits: Limits) -> None:
        self.pacer.set_limits(limits)
        self.is_open = True

    def put(self, frame: bytes) -> asyncio.Future[bool]:
        """The future tells whether the frame was written. Cancel it to withdraw the frame."""
        written: asyncio.Future[bool] = asyncio.Future()
        self._queue.append((frame, written))
        self._has_frames.set()
        return written

    @property
    def backlog(self) -> int:
        return len(self._queue)

    def offer(self, frame: bytes, longest_backlog: int = BACKLOG_FRAMES) -> bool:
        """Queue a frame that nobody waits for, or return False if the queue is already long."""
        if has_room := self.backlog < longest_backlog:
            self.put(frame)
        return has_room

    def close(self) -> None:
        """Drop the queued frames, since none may be sent on a later connection."""
        self.is_open = False
        for _, written in self._queue:
            if not written.done():
                written.set_result(False)
        self._queue.clear()

    async def write_to(self, socket: WebSocket) -> None:
        while socket.is_open:
            if not self._queue:
                self._has_frames.clear()
                await self._has_frames.wait()
                continue
            frame, written = self._queue[0]
            if written.cancelled():
                self._queue.popleft()
            elif wait := self.pacer.take(len(frame), monotonic()):
                await asyncio.sleep(wait)
            else:
                self._queue.popleft()
                written.set_result(True)
                await socket.write(frame, self.pacer.bytes_per_ping)
