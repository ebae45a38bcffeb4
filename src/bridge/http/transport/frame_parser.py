"""picows as an I/O-free frame parser. The only module that uses its private `WSProtocol`.

A parser's buffer never shrinks, so sockets share parsers: one keeps a parser only while it is in
the middle of a frame. An idle connection therefore holds no buffer, whatever it once sent.
"""

import logging
from typing import Any

import picows
from msgspec import Struct
from picows import WSAutoPingStrategy, WSFrame, WSListener, WSMsgType, WSTransport

from bridge.protocol.codes import CloseCode
from bridge.protocol.rules import MAX_FRAME_BYTES

_TEXT = WSMsgType.TEXT
_FIRST_BUFFER_BYTES = 16 * 1024
_SPARE_PARSERS = 64
_HANDSHAKE = (
    b"GET / HTTP/1.1\r\nUpgrade: websocket\r\nConnection: upgrade\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)
_CLOSE_HEADER = 0x88

_silent = logging.Logger("picows", logging.CRITICAL + 1)


class Frame(Struct, gc=False):
    """Any frame other than a whole text message."""

    opcode: Any  # An integer enumeration.
    is_final: int
    has_reserved_bits: int
    payload: bytes


class _Sink(WSListener):
    """Stands in for picows's listener, transport and socket."""

    __slots__ = ("frames", "is_plain", "last", "is_between_frames", "violation")

    def __init__(self) -> None:
        self.frames: list[Any] = []
        self.is_plain = True
        self.last: WSFrame | None = None
        self.is_between_frames = True
        self.violation: CloseCode | None = None

    def on_ws_frame(self, transport: WSTransport, frame: WSFrame) -> None:
        opcode, reserved = frame.msg_type, frame.rsv1 or frame.rsv2 or frame.rsv3
        if opcode is _TEXT and frame.fin and not reserved:
            self.frames.append(frame.get_payload_as_bytes())
        else:
            self.frames.append(Frame(opcode, frame.fin, reserved, frame.get_payload_as_bytes()))
            self.is_plain = False
        self.last = frame

    def write(self, data: bytes) -> None:
        # Apart from its answer to our handshake, picows only ever writes a close, for a violation.
        if data[0] == _CLOSE_HEADER:
            self.violation = CloseCode(int.from_bytes(data[2:4]))

    def get_extra_info(self, name: str) -> "_Sink":
        return self  # Also as `ssl_object`, which stops picows from writing to a descriptor itself.

    def _nothing(self, *_: object) -> int:
        return -1

    fileno = getsockopt = setsockopt = get_write_buffer_size = close = _nothing


class FrameParser:
    """Read into `buffer()`, then call `parse`."""

    __slots__ = ("sink", "buffer", "_feed")

    def __init__(self) -> None:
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
        """The frames that `count` more bytes complete: `bytes` for whole texts, else `Frame`."""
        sink = self.sink
        sink.is_plain, sink.last = True, None
        self._feed(count)
        sink.is_between_frames = sink.last is not None and not sink.last.tail_size
        frames, sink.frames = sink.frames, []
        return frames


class ParserPool:
    """`free` is always between frames, so any socket may read into it."""

    __slots__ = ("free", "_spares")

    def __init__(self) -> None:
        self.free = FrameParser()
        self._spares: list[FrameParser] = []

    def take_free(self) -> None:
        self.free = self._spares.pop() if self._spares else FrameParser()

    def give_back(self, parser: FrameParser) -> None:
        if len(self._spares) < _SPARE_PARSERS:
            self._spares.append(parser)
