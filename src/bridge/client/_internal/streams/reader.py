"""One stream that this agent reads: checks its frames, and holds their items for the program."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from msgspec import Raw

from bridge.client._internal.codec import raise_if_failure
from bridge.client._internal.sender import Sender
from bridge.client._internal.streams.frames import (
    FLUSH_METHOD,
    FRAME_COST,
    OPENED_KEY,
    Abort,
    Cancel,
    Credit,
    Data,
    End,
    Open,
    is_object,
    read_error,
)
from bridge.client._internal.streams.side import Side
from bridge.client.errors import (
    BridgeError,
    NotDelivered,
    OutcomeUnknown,
    RemoteError,
    StreamBroken,
)
from bridge.client.messages import read_payload
from bridge.protocol.codes import ErrorCode

FIRST_CREDIT = 16 * 1024
FLUSH_SECONDS = 30.0
_PEER_GONE = ErrorCode.TARGET_OFFLINE, ErrorCode.TARGET_UNAVAILABLE, ErrorCode.STALE_ROUTE


class Reader(Side):
    """`credit`, `spent`, `need` and `want` are as in docs/streams.md."""

    def __init__(
        self, sender: Sender, peer: str, stream_id: str, on_change: Callable[["Reader"], object]
    ) -> None:
        super().__init__(sender, peer, stream_id)
        self.credit, self.spent, self.need, self.want = FIRST_CREDIT, 0, 0, 0
        self.taken = 0  # The `spent` of the last frame that the program has wholly taken.
        self._on_change = on_change
        self._count = self._handed_over = 0
        self._frames: deque[Data] = deque()
        self._has_news = asyncio.Event()
        self._error: BridgeError | None = None
        self._opening: asyncio.Task[None] | None = None
        self._has_asked = False  # The request to open the stream has been queued.
        self._flushing: asyncio.Task[None] | None = None

    @property
    def is_blocked(self) -> bool:
        return self.need > self.credit

    @property
    def in_flight(self) -> int:
        return 0 if self.is_blocked else max(min(self.credit, self.want) - self.spent, 0)

    # The program's side.

    def open(self, opening: Open, timeout: float) -> None:
        """This waits in a task of its own, so that a broken stream need not wait for `timeout`."""
        self._opening = asyncio.create_task(self._open(opening, timeout))

    async def _open(self, opening: Open, timeout: float) -> None:
        why = "this peer has no streams, and may need a newer client"
        self._has_asked = True
        try:
            answer = await self._sender.request(self.peer, Open.METHOD, opening, None, timeout)
            if raise_if_failure(read_payload(answer)).get(OPENED_KEY) == self.id:
                self._watch()
            else:
                self._finish(RemoteError("streams_unsupported", why))
        except RemoteError as failure:
            self._finish(RemoteError("streams_unsupported", f"{why}; it answered {failure.code}"))
        except NotDelivered as error:
            self._finish(error)
        except OutcomeUnknown:
            why = f"the peer did not answer in {timeout:.3g} s; it may have no streams"
            self.break_off("timeout", why)

    async def next_items(self) -> list[Raw]:
        """Return the next frame's items, or none at the end. The earlier ones count as taken."""
        self.taken = self._handed_over
        self._on_change(self)
        await asyncio.sleep(0)  # Credit is granted even if the program's loop never awaits.
        while not (self._frames or self.is_over):
            self._has_news.clear()
            await self._has_news.wait()
        if self._frames:
            frame = self._frames.popleft()
            self._handed_over = frame.spent
            return frame.items
        if self._error:
            raise self._error
        return []

    def cancel(self, error: BridgeError | None = None) -> None:
        if not self.is_over:
            self._finish(error)
            self._send(Cancel(self.id))

    # The producer's side.

    def on_data(self, data: Data) -> None:
        size = max(FRAME_COST, sum(map(len, data.items)) + len(data.items)) if data.items else 0
        if data.index != self._count:
            self.break_off("gap", "a frame was lost")
        elif not self.spent + size <= data.spent <= self.credit:
            self.break_off("protocol_violation", "the producer sent more than its credit")
        elif not all(map(is_object, data.items)):
            self.break_off("protocol_violation", "an item is not a JSON object")
        else:
            self.spent, self.need, self.want = data.spent, data.need, max(data.want, data.need)
            if data.items:
                self._count += len(data.items)
                self._frames.append(data)
                self._has_news.set()
            self._on_change(self)

    def on_end(self, end: End) -> None:
        if end.count == self._count:
            self._finish(read_error(end.error))
        else:
            self.break_off("gap", "a frame was lost")

    def on_abort(self, abort: Abort) -> None:
        error = read_error(abort.error) or RemoteError("protocol_violation", "it gave no reason")
        why = f"the producer gave up: {error.message}"
        self._finish(StreamBroken(error.code, why, self._count))

    def grant(self, credit: int) -> None:
        self.credit = credit
        self._send(Credit(self.id, credit))

    def keep_alive(self) -> None:
        if self._has_asked:  # The producer would abort a stream that it has not heard of.
            self.grant(self.credit)

    def on_refused(self, error: NotDelivered) -> None:
        if error.code not in _PEER_GONE:
            super().on_refused(error)
        elif not (self._flushing or self.is_over):
            self._flushing = asyncio.create_task(self._break_after_flush(error))

    async def _break_after_flush(self, error: NotDelivered) -> None:
        """A refusal overtakes the frames that the bridge has queued, which may end the stream well.

        Sources take turns in that queue, so it has nothing more of the peer's once a request from
        this agent to itself returns with none of the peer's messages before it.
        """
        sender, before = self._sender, None
        with suppress(BridgeError):
            while before != sender.received_from[self.peer]:
                before = sender.received_from[self.peer]
                await sender.request(sender.machine_id, FLUSH_METHOD, None, None, FLUSH_SECONDS)
        super().on_refused(error)

    def break_off(self, code: str, message: str) -> None:
        self.cancel(StreamBroken(code, message, self._count))

    def _finish(self, error: BridgeError | None) -> None:
        if self.is_over:
            return
        self._stop_watching()
        self._error = error
        self._has_news.set()
        self._on_change(self)
        for task in self._opening, self._flushing:
            if task:
                task.cancel()
