"""picows as an I/O-free frame parser. The only module that uses its private `WSProtocol`."""

import logging
from typing import Any

import picows
from picows import WSAutoPingStrategy, WSFrame, WSListener, WSMsgType, WSTransport

from bridge.http.transport.frame_rules import CLOSE, FINAL, Frame, is_utf8
from bridge.protocol.codes import CloseCode
from bridge.protocol.rules import MAX_FRAME_BYTES

_TEXT = WSMsgType.TEXT
_FIRST_BUFFER_BYTES = 16 * 1024
_HANDSHAKE = (
    b"GET / HTTP/1.1\r\nUpgrade: websocket\r\nConnection: upgrade\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)

_silent = logging.Logger("picows", logging.CRITICAL + 1)


class _Sink(WSListener):
    """Collects the frames. To picows it is the listener, the transport and the socket."""

    __slots__ = ("frames", "has_only_texts", "last", "violation")

    def __init__(self) -> None:
        self.frames: list[Any] = []
        self.has_only_texts = True
        self.last: WSFrame | None = None
        self.violation: CloseCode | None = None

    def on_ws_frame(self, transport: WSTransport, frame: WSFrame) -> None:
        opcode: Any = frame.msg_type  # It is an integer, which picows's type hints do not say.
        reserved, payload = frame.rsv1 or frame.rsv2 or frame.rsv3, frame.get_payload_as_bytes()
        is_whole_text = opcode is _TEXT and frame.fin and not reserved
        if is_whole_text and (payload.isascii() or is_utf8(payload)):
            self.frames.append(payload)
        else:
            self.frames.append(Frame(opcode, frame.fin, reserved, payload))
            self.has_only_texts = False
        self.last = frame

    def write(self, data: bytes) -> None:
        # Apart from its answer to our handshake, picows only ever writes a close, for a violation.
        if data[0] == FINAL | CLOSE:
            self.violation = CloseCode(int.from_bytes(data[2:4]))
            self.has_only_texts = False

    def get_extra_info(self, name: str) -> "_Sink":
        return self  # Also as `ssl_object`, which stops picows from writing to a descriptor itself.

    def _nothing(self, *_: object) -> int:
        return -1

    fileno = getsockopt = setsockopt = get_write_buffer_size = close = _nothing


class FrameParser:
    """Read into `buffer()`, then call `parse`."""

    __slots__ = ("sink", "buffer", "is_large", "unfinished", "_feed")

    def __init__(self) -> None:
        self.is_large = False  # Whether the pool has let its buffer grow.
        self.unfinished = 0  # The bytes that it holds of the next frame.
        self.sink = sink = _Sink()
        protocol = picows.picows.WSProtocol(  # type: ignore[attr-defined]
            host_port=None,
            ws_path=None,
            is_client_side=False,
            ws_listener_factory=lambda _request: sink,
            logger=_silent,
            disconnect_on_exception=True,
            websocket_handshake_timeout=None,
            enable_auto_ping=False,
            auto_ping_idle_timeout=0,
            auto_ping_reply_timeout=0,
            auto_ping_strategy=WSAutoPingStrategy.PING_WHEN_IDLE,
            enable_auto_pong=False,
            max_frame_size=MAX_FRAME_BYTES,
            extra_headers=None,
            read_buffer_init_size=_FIRST_BUFFER_BYTES,
        )
        self.buffer, self._feed = protocol.get_buffer, protocol.buffer_updated
        protocol.connection_made(sink)
        self.buffer(-1)[: len(_HANDSHAKE)] = _HANDSHAKE
        self._feed(len(_HANDSHAKE))

    def parse(self, count: int) -> list[Any]:
        """The frames that `count` more bytes complete: `bytes` for valid texts, else `Frame`."""
        sink = self.sink
        sink.has_only_texts, sink.last = True, None
        self._feed(count)
        self.unfinished = self.unfinished + count if sink.last is None else sink.last.tail_size
        frames, sink.frames = sink.frames, []
        return frames

    def preload(self, start_of_frame: bytes) -> None:
        while start_of_frame:
            buffer = self.buffer(-1)
            part, start_of_frame = start_of_frame[: len(buffer)], start_of_frame[len(buffer) :]
            buffer[: len(part)] = part
            self.parse(len(part))
