"""One WebSocket. Frames arrive by callback and leave in batches, with no task in between."""

import asyncio
import logging
from collections.abc import Callable
from time import monotonic
from typing import Any

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.frames import CloseCode, Frame, Opcode
from websockets.protocol import Event, State

from bridge.client.access import Access
from bridge.client.errors import Unreachable
from bridge.client.framing import WHOLE_TEXT, masks, payload_span, text_frame
from bridge.client.reconnect import after_refusal
from bridge.protocol.rules import MAX_FRAME_BYTES

BATCH_BYTES = 64 * 1024
OPEN_SECONDS = 10.0
CLOSE_SECONDS = 5.0

# At DEBUG, websockets logs the cookie and every frame. No configuration reaches this logger.
_SILENT = logging.Logger("bridge.client.link", logging.CRITICAL + 1)


class Link(ClientConnection):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.on_frame: Callable[[bytes], None] = lambda _: None
        self.on_writable: Callable[[], None] = lambda: None
        self.ended: asyncio.Future[int] = self.loop.create_future()  # With the close code.
        self._fragments: bytearray | None = None
        self._partial: list[bytes] = []  # The start of a frame, which lacks `_lacking` bytes.
        self._lacking = 0
        self._heard_at = monotonic()
        self._batch: list[bytes] = []
        self._batched = 0
        self._masks = masks()

    # Writing.

    @property
    def is_writable(self) -> bool:
        """False once a batch is full, which makes a sender in a tight loop give way to reading."""
        return self._batched < BATCH_BYTES and not self.paused and self.protocol.state is State.OPEN

    def write(self, frame: bytes) -> None:
        if not self._batched:
            self.loop.call_soon(self._flush)
        self._batched += len(frame)
        self._batch.append(text_frame(frame, next(self._masks)))

    def _flush(self) -> None:
        self._batched = 0
        if not self.transport.is_closing():
            self.send_data()
            self.on_writable()

    def send_data(self) -> None:
        # Ours first, so that none follows a close. Joining drops the empty chunk that asks for a
        # half-close, which `finish` makes needless.
        batch, self._batch = self._batch, []
        if data := b"".join(batch + self.protocol.data_to_send()):
            self.transport.write(data)

    def resume_writing(self) -> None:
        super().resume_writing()
        self.on_writable()

    # Reading.

    def data_received(self, data: bytes) -> None:
        self._heard_at = monotonic()
        if self.response is None:
            # No further than the end of the headers, so that we know where the first frame starts.
            lines = iter(data.splitlines(keepends=True))
            while self.response is None and (line := next(lines, b"")):
                self._delegate(line)
            data = b"".join(lines)
        self._partial.append(data)
        self._lacking -= len(data)
        if self._lacking <= 0:
            self._split(b"".join(self._partial))

    def _split(self, data: bytes) -> None:
        at, size, self._lacking = 0, len(data), 0
        while at + 2 <= size and not self.ended.done():
            start, end = payload_span(data, at)
            if start <= size and (end - start > MAX_FRAME_BYTES or data[at + 1] & 0x80):
                self._delegate(data[at:])  # Too large, or masked: this fails the connection.
            elif end > size:
                self._lacking = (end if start <= size else start) - size
                break
            elif data[at] == WHOLE_TEXT and self._fragments is None:
                self.on_frame(data[start:end])
            else:
                self._delegate(data[at:end])
            at = end
        self._partial = [] if at >= size or self.ended.done() else [data[at:]]

    def _delegate(self, data: bytes) -> None:
        super().data_received(data)
        if self.protocol.close_rcvd or self.protocol.parser_exc:
            self._end()

    def process_event(self, event: Event) -> None:
        if not isinstance(event, Frame):
            super().process_event(event)
        elif event.opcode is Opcode.TEXT:
            self._fragments = bytearray(event.data)
        elif event.opcode is Opcode.CONT and self._fragments is not None:
            self._fragments += event.data
            if event.fin:
                frame, self._fragments = bytes(self._fragments), None
                self.on_frame(frame)

    # The end.

    async def watch(self, interval: float, timeout: float) -> int:
        """Wait for the close code. Silence for a heartbeat and its timeout counts as 1006."""
        patience = interval + timeout / 2
        while not self.ended.done():
            heard_at = self._heard_at
            await asyncio.wait([self.ended], timeout=heard_at + patience - monotonic())
            if self._heard_at == heard_at and self.protocol.state is State.OPEN:
                # The bridge's own ping is overdue. Ask, in case it was this process that slept.
                self.protocol.send_ping(b"")
                self.send_data()
                await asyncio.wait([self.ended], timeout=timeout / 2)
            if self._heard_at == heard_at:
                self._end()
        return self.ended.result()

    async def finish(self) -> None:
        """The bridge answers a close once our last messages have left it, so wait for that."""
        try:
            if not self.ended.done() and self.protocol.state is State.OPEN:
                self.protocol.send_close(CloseCode.NORMAL_CLOSURE)
                self.send_data()
                await asyncio.wait([self.ended], timeout=CLOSE_SECONDS)
        finally:
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._end()

    def _end(self) -> None:
        if not self.ended.done():
            close = self.protocol.close_rcvd
            self.ended.set_result(int(close.code if close else CloseCode.ABNORMAL_CLOSURE))


class _connect_without_redirects(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        return exc


async def open_link(access: Access) -> Link:
    """Raises `Stopped` or `Unreachable`."""
    try:
        link = await _connect_without_redirects(
            access.socket_url,
            additional_headers=access.headers,
            ssl=access.tls,
            proxy=None if access.is_loopback else True,
            compression=None,
            ping_interval=None,
            open_timeout=OPEN_SECONDS,
            max_size=MAX_FRAME_BYTES,
            logger=_SILENT,
            create_connection=Link,
        )
    except InvalidStatus as refusal:
        retry_after = "".join(refusal.response.headers.get_all("Retry-After")[:1])
        raise after_refusal(refusal.response.status_code, retry_after) from None
    except (OSError, WebSocketException, ImportError) as error:  # The last: a SOCKS proxy.
        raise Unreachable.because_of(error) from None
    assert isinstance(link, Link)
    return link
