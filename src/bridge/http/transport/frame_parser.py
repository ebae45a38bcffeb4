"""picows as an I/O-free frame parser. The only module that uses its private `WSProtocol`.

A parser's buffer never shrinks, so sockets share parsers. A socket keeps one only while it is in
the middle of a frame, and an idle connection holds no buffer, whatever it once sent.
"""

import logging
from collections import deque
from typing import Any

import picows
from picows import WSAutoPingStrategy, WSFrame, WSListener, WSMsgType, WSTransport

from bridge.http.transport.frame_rules import CLOSE, FINAL, Frame
from bridge.protocol.codes import CloseCode
from bridge.protocol.rules import MAX_FRAME_BYTES

_TEXT = WSMsgType.TEXT
_FIRST_BUFFER_BYTES = 16 * 1024
_SPARE_PARSERS = 64
_HANDSHAKE = (
    b"GET / HTTP/1.1\r\nUpgrade: websocket\r\nConnection: upgrade\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)

_silent = logging.Logger("picows", logging.CRITICAL + 1)


class _Sink(WSListener):
    """Collects the frames. To picows it is the listener, the transport and the socket."""

    __slots__ = ("frames", "has_only_texts", "last", "is_between_frames", "violation")

    def __init__(self) -> None:
        self.frames: list[Any] = []
        self.has_only_texts = True
        self.last: WSFrame | None = None
        self.is_between_frames = True
        self.violation: CloseCode | None = None

    def on_ws_frame(self, transport: WSTransport, frame: WSFrame) -> None:
        opcode: Any = frame.msg_type  # It is an integer, which picows's type hints do not say.
        reserved = frame.rsv1 or frame.rsv2 or frame.rsv3
        if opcode is _TEXT and frame.fin and not reserved:
            self.frames.append(frame.get_payload_as_bytes())
        else:
            self.frames.append(Frame(opcode, frame.fin, reserved, frame.get_payload_as_bytes()))
            self.has_only_texts = False
        self.last = frame

    def write(self, data: bytes) -> None:
        # Apart from its answer to our handshake, picows only ever writes a close, for a violation.
        if data[0] == FINAL | CLOSE:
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
        sink.has_only_texts, sink.last = True, None
        self._feed(count)
        sink.is_between_frames = sink.last is not None and not sink.last.tail_size
        frames, sink.frames = sink.frames, []
        return frames


class ParserPool:
    """`free` is always between frames, so any socket may read into it."""

    def __init__(self) -> None:
        self.free = FrameParser()
        self.spares: deque[FrameParser] = deque(maxlen=_SPARE_PARSERS)

    def replace_free(self) -> None:
        self.free = self.spares.pop() if self.spares else FrameParser()
