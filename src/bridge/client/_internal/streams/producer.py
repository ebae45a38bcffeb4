"""One stream that this agent produces: runs its generator, and sends the items as credit allows."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import aclosing
from time import monotonic
from uuid import uuid4

from msgspec import Raw

from bridge.client._internal.codec import encode_message, write_payload
from bridge.client._internal.handlers import StreamHandler, failure_of
from bridge.client._internal.log import EXITS, log, log_failure
from bridge.client._internal.sender import Sender
from bridge.client._internal.streams.frames import (
    FRAME_COST,
    Abort,
    Data,
    End,
    Open,
    is_object,
    write_error,
)
from bridge.client._internal.streams.side import Side
from bridge.client.errors import NotDelivered, RemoteError
from bridge.client.messages import Message, Sendable
from bridge.protocol.frames import Rejected

WAITING_BYTES = 512 * 1024
FRAME_BYTES = 64 * 1024
GATHER_SECONDS = 0.01
# A generator that never awaits is interrupted this often, so that the agent's other work goes on.
TURN_SECONDS = 0.002


class Producer(Side):
    def __init__(
        self, sender: Sender, peer: str, opening: Open, on_over: Callable[[], object]
    ) -> None:
        super().__init__(sender, peer, opening.stream)
        self._on_over = on_over
        self._credit, self._spent, self._count, self._announced_need = opening.credit, 0, 0, 0
        self._waiting: deque[Raw] = deque()
        self._waiting_cost = 0
        self._has_room = asyncio.Event()
        self.has_all_items = False  # The generator has ended, though its items may still wait.
        self.has_sent_end = False
        self.stopped = asyncio.Event()
        self._failure: RemoteError | None = None
        self._task: asyncio.Task[None] | None = None
        self._queued: asyncio.Future[bool] | None = None  # The last frame given to the outbox.
        self._gathering: asyncio.TimerHandle | None = None

    def start(self, handler: StreamHandler, request: Message) -> asyncio.Task[None]:
        self._task = asyncio.create_task(self._run(handler, request))
        self._watch()
        return self._task

    def on_credit(self, credit: int) -> None:
        self._credit = max(self._credit, credit)
        self._send_next()

    def keep_alive(self) -> None:
        if self._queued is None:
            self._send_data([])

    def break_off(self, code: str, message: str) -> None:
        if not self.is_over:
            self.stop()
            self._send(Abort(self.id, write_error(code, message)))

    def stop(self) -> None:
        if self.is_over:
            return
        self._stop_watching()
        self.stopped.set()
        self._waiting.clear()
        self._on_over()
        if self._task and self._task is not asyncio.current_task():
            self._task.cancel()

    async def _run(self, handler: StreamHandler, request: Message) -> None:
        try:
            async with aclosing(handler(request)) as items:
                turn_ends = 0.0
                async for item in items:
                    self._add(self._encode(item, request))
                    if self.is_over:  # The generator may have caught its cancellation.
                        break
                    while self._waiting_cost >= WAITING_BYTES:
                        self._has_room.clear()
                        await self._has_room.wait()
                    if monotonic() >= turn_ends:
                        await asyncio.sleep(0)
                        turn_ends = monotonic() + TURN_SECONDS
        except EXITS:
            raise
        except BaseException as error:
            if not self.is_over:
                self._failure = failure_of(request, error)
            elif not isinstance(error, asyncio.CancelledError):
                log_failure(f"the handler of {request!r}", error)
        self.has_all_items = True
        self._send_next()

    def _encode(self, item: Sendable, request: Message) -> Raw:
        limit = self._sender.frame_limit
        try:
            raw = write_payload(item)
            if isinstance(item, bytes):  # Bad JSON would spoil the other items of its frame.
                ids = {"message_id": str(uuid4()), "target": self.peer}
                encode_message(limit, item, type="event", method=Data.METHOD, **ids)
            if is_object(raw) and len(raw) <= limit - FRAME_COST:
                return raw
        except (Rejected, NotDelivered):
            pass
        why = f"an item must be a JSON object of at most {limit - FRAME_COST} bytes"
        log.error("the handler of %r yielded what cannot be sent: %s", request, why)
        raise RemoteError("invalid_response", why)

    def _add(self, item: Raw) -> None:
        self._waiting.append(item)
        self._waiting_cost += _cost(item)
        self._send_next()

    def _send_next(self) -> None:
        """Send one frame if it is due. Everything that can make one due calls this."""
        if self.is_over or self._queued:
            return
        if not self._waiting:
            if self.has_all_items:
                self._send_end()
        elif (need := self._need()) > self._credit:
            if need != self._announced_need:
                self._send_data([])
        elif not self._gathering or self.has_all_items or self._waiting_cost >= FRAME_BYTES:
            self._gather()
            self._send_data(self._take_frame())

    def _need(self) -> int:
        return self._spent + (FRAME_COST + _cost(self._waiting[0]) if self._waiting else 0)

    def _take_frame(self) -> list[Raw]:
        largest = min(FRAME_BYTES, self._sender.frame_limit)
        room = min(self._credit - self._spent, largest) - FRAME_COST
        items: list[Raw] = []
        cost = 0
        while self._waiting and (not items or cost + _cost(self._waiting[0]) <= room):
            items.append(self._waiting.popleft())
            cost += _cost(items[-1])
        self._waiting_cost -= cost
        self._spent += FRAME_COST + cost
        self._has_room.set()
        return items

    def _send_data(self, items: list[Raw]) -> None:
        need = self._announced_need = self._need()
        frames = min(len(self._waiting), 1 + self._waiting_cost // (FRAME_BYTES - FRAME_COST))
        want = self._spent + self._waiting_cost + frames * FRAME_COST
        frame = Data(self.id, self._count, items, self._spent, need, want)
        self._count += len(items)
        self._queued = self._send(frame)
        if self._queued:
            self._queued.add_done_callback(self._after_writing)

    def _after_writing(self, _: object) -> None:
        self._queued = None
        self._send_next()

    def _gather(self) -> None:
        if self._gathering:
            self._gathering.cancel()
        loop = asyncio.get_running_loop()
        self._gathering = loop.call_later(GATHER_SECONDS, self._after_gathering)

    def _after_gathering(self) -> None:
        self._gathering = None
        self._send_next()

    def _send_end(self) -> None:
        end = End(self.id, self._count)
        if self._failure:
            end.error = write_error(self._failure.code, self._failure.message)
        self._queued = self._send(end)
        if self._queued:
            self.has_sent_end = True
            self._queued.add_done_callback(lambda _: self.stop())


def _cost(item: Raw) -> int:
    return len(item) + 1
