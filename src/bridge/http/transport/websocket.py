"""A WebSocket on an upgraded transport: the rules of RFC 6455 that picows leaves to its caller.

It implements the actors' `Socket`. Frames go straight between here and a connection's actor,
since ASGI would hide pongs, back-pressure and abort.
"""

import asyncio
import fcntl
import socket
import struct
import termios
from contextlib import suppress
from functools import lru_cache
from typing import Any

from bridge.actors.connection.socket import SocketListener
from bridge.http.transport.frame_parser import Frame, FrameParser, ParserPool
from bridge.protocol.codes import CloseCode
from bridge.protocol.rules import MAX_FRAME_BYTES
from bridge.settings import KIB

CONTINUATION, TEXT, BINARY, CLOSE, PING, PONG = 0x0, 0x1, 0x2, 0x8, 0x9, 0xA

READ_BYTES = 128 * KIB
# Only a flood fits more frames into one read. Its socket sits out a while, and then reads less.
CROWDED_READ = 1024
FLOODER_READ_BYTES = 16 * KIB
PENALTY_PER_FRAME = 10e-6
# Past this much unsent data the kernel takes no more, so a backlog stays where it can be
# measured, bounded and overtaken.
KERNEL_BACKLOG = 256 * KIB
# A ping rides in the stream this often. Its pong shows how far the peer has read, which tells a
# slow reader from a dead one through any number of buffers and proxies.
MARKER_BYTES = 256 * KIB
# The peer has this long to answer our close, and as long again each time that it has read on.
CLOSE_SECONDS = 3.0
CLOSE_EXTENSIONS = 10
# A peer that sends this many bytes a second may have its pong queued behind its own messages.
UPLOAD_RATE = 8 * KIB

_BACKLOG_WORTH_WAITING_FOR = 16 * KIB
_PEER_CLOSE_CODES = (range(1000, 1004), range(1007, 1015), range(3000, 5000))
_discarded = memoryview(bytearray(READ_BYTES))


@lru_cache(maxsize=4096)
def _text_header(size: int) -> bytes:
    if size < 126:
        return bytes((0x80 | TEXT, size))
    if size < 1 << 16:
        return struct.pack("!BBH", 0x80 | TEXT, 126, size)
    return struct.pack("!BBQ", 0x80 | TEXT, 127, size)


def _control_frame(opcode: int, payload: bytes) -> bytes:
    return bytes((0x80 | opcode, len(payload))) + payload


class _Violation(Exception):
    def __init__(self, code: CloseCode) -> None:
        self.code = code


def _checked_text(data: bytes) -> bytes:
    try:
        data.decode()
    except UnicodeDecodeError:
        raise _Violation(CloseCode.INVALID_TEXT) from None
    return data


class WebSocket(asyncio.BufferedProtocol):
    __slots__ = (
        *("_transport", "_listener", "_read_bytes", "_received"),
        *(
            "_parsers",
            "_parser",
            "_fragments",
            "_is_binary",
            "_discards_input",
            "is_paused",
            "_is_penalised",
        ),
        *("_is_writable", "_written", "_marked", "_confirmed", "_owed_pong"),
        *("awaits_pong", "_pinged_at", "_has_closed", "_peer_close", "_close_timer"),
    )
    _listener: SocketListener

    def __init__(self, transport: asyncio.Transport, parsers: ParserPool) -> None:
        self._transport = transport
        self._read_bytes = READ_BYTES
        self._received = 0  # Bytes since the ping, or since the last look for an upload.
        self._parsers = parsers
        self._parser: FrameParser | None = None
        self._fragments: bytearray | None = None
        self._is_binary = False
        self._discards_input = False  # After a violation or the peer's close, input is thrown away.
        self.is_paused = self._is_penalised = False

        self._is_writable = True
        self._written = self._marked = self._confirmed = self._pinged_at = 0  # Stream offsets.
        self._owed_pong: bytes | None = None
        self.awaits_pong = False

        self._has_closed = False
        self._peer_close: bytes | None = None
        self._close_timer: asyncio.TimerHandle | None = None

    def start(self, listener: SocketListener) -> None:
        self._listener = listener
        with suppress(OSError):
            raw = self._transport.get_extra_info("socket")
            raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, KERNEL_BACKLOG)
        self._transport.set_protocol(self)

    # Reading.

    def get_buffer(self, sizehint: int) -> Any:
        if self._discards_input:
            return _discarded
        return (self._parser or self._parsers.free).buffer(-1)[: self._read_bytes]

    def buffer_updated(self, nbytes: int) -> None:
        if self._discards_input:
            return
        self._received += nbytes
        parser = self._parser or self._parsers.free
        frames = parser.parse(nbytes)
        sink = parser.sink
        is_simple = sink.is_plain and not sink.violation
        if self._parser is None and not (is_simple and sink.is_between_frames):
            self._parsers.take_free()
            self._parser = parser

        if not is_simple or self._fragments is not None or self._has_closed:
            self._read_slow_path(frames, sink.violation)
        elif not all(map(bytes.isascii, frames)):
            self._read_slow_path(frames, None)
        elif frames:
            self._listener.on_frames(frames)

        if self._parser is not None and sink.is_between_frames:
            self._parser = None
            self._parsers.give_back(parser)
        if len(frames) > CROWDED_READ:
            self._read_bytes = FLOODER_READ_BYTES
            self._sit_out(len(frames) * PENALTY_PER_FRAME)

    def _read_slow_path(self, frames: list[bytes | Frame], violation: CloseCode | None) -> None:
        texts: list[bytes] = []
        pongs: list[bytes] = []
        empty = 0
        try:
            for frame in frames:
                if isinstance(frame, bytes):
                    if self._fragments is not None:
                        raise _Violation(CloseCode.PROTOCOL_ERROR)
                    texts.append(_checked_text(frame))
                elif frame.has_reserved_bits:
                    raise _Violation(CloseCode.PROTOCOL_ERROR)
                elif frame.opcode == PONG:
                    empty += not self._note_pong(frame.payload)
                elif frame.opcode == PING:
                    pongs.append(_control_frame(PONG, frame.payload))
                elif frame.opcode == CLOSE:
                    self._peer_close, violation = _close_code(frame.payload), None
                    break
                elif (message := self._add_fragment(frame)) is None:
                    empty += not frame.payload
                elif not self._is_binary:
                    texts.append(_checked_text(message))
                elif not self._has_closed:
                    self._pass_on(texts)
                    self._listener.on_binary(message)
                    texts = []
        except _Violation as broken:
            violation = broken.code

        self._answer_pings(pongs)
        self._pass_on(texts)
        if (empty or pongs) and not self._has_closed:
            self._listener.on_empty_frames(empty + len(pongs))
        if violation or self._peer_close is not None:
            # Its parser has seen a close or broken input, and can serve nobody else.
            self._discards_input, self._parser, self._fragments = True, None, None
            if self._has_closed:
                self._hang_up()
            else:
                self._listener.on_end(violation)

    def _pass_on(self, texts: list[bytes]) -> None:
        if texts and not self._has_closed:
            self._listener.on_frames(texts)

    def _add_fragment(self, frame: Frame) -> bytes | None:
        if (frame.opcode == CONTINUATION) != (self._fragments is not None):
            raise _Violation(CloseCode.PROTOCOL_ERROR)
        if frame.opcode != CONTINUATION:
            self._is_binary = frame.opcode == BINARY
        message = bytearray() if self._fragments is None else self._fragments
        if len(message) + len(frame.payload) > MAX_FRAME_BYTES:
            raise _Violation(CloseCode.TOO_LARGE)
        message += frame.payload
        self._fragments = None if frame.is_final else message
        return bytes(message) if frame.is_final else None

    def pause_reading(self) -> None:
        self._set_reading(not self._has_closed, self._is_penalised)

    def resume_reading(self) -> None:
        self._set_reading(False, self._is_penalised)

    def _sit_out(self, seconds: float) -> None:
        if not self._is_penalised:
            self._set_reading(self.is_paused, True)
            loop = asyncio.get_running_loop()
            loop.call_later(seconds, lambda: self._set_reading(self.is_paused, False))

    def _set_reading(self, is_paused: bool, is_penalised: bool) -> None:
        self.is_paused, self._is_penalised = is_paused, is_penalised
        if self._transport.is_closing():
            return
        if is_paused or is_penalised:
            self._transport.pause_reading()
        else:
            self._transport.resume_reading()

    # Writing.

    @property
    def is_open(self) -> bool:
        return not self._has_closed and not self._transport.is_closing()

    def send(self, frames: list[bytes]) -> bool:
        parts: list[bytes] = []
        for frame in frames:
            parts.append(_text_header(len(frame)))
            parts.append(frame)
        if self._written - self._marked >= MARKER_BYTES:
            parts.insert(0, self._mark())
        self._write(b"".join(parts))
        return self._is_writable

    def _write(self, data: bytes) -> None:
        if not self._has_closed and not self._transport.is_closing():
            self._written += len(data)
            self._transport.write(data)

    def pause_writing(self) -> None:
        self._is_writable = False

    def resume_writing(self) -> None:
        self._is_writable = True
        if self._owed_pong:
            self._answer_pings([self._owed_pong])
        self._listener.on_writable()

    # Pings and pongs.

    def ping(self) -> None:
        self._write(self._mark())
        if not self.awaits_pong:
            self.awaits_pong, self._pinged_at, self._received = True, self._marked, 0

    def is_uploading(self, seconds: float) -> bool:
        received, self._received = self._received, 0
        is_inside_message = self._parser is not None or self._fragments is not None
        return received >= (1 if is_inside_message else UPLOAD_RATE * seconds)

    def _mark(self) -> bytes:
        self._marked = self._written
        return _control_frame(PING, self._ping_payload(self._marked))

    def _ping_payload(self, offset: int) -> bytes:
        """Signed with the process's hash key, so that only reading a ping can yield its pong."""
        return b"%d.%x" % (offset, hash(b"%d %d" % (id(self), offset)) & 0xFFFFFFFF)

    def _note_pong(self, payload: bytes) -> bool:
        digits = payload.partition(b".")[0]
        offset = int(digits) if digits.isdigit() else -1
        if offset <= self._confirmed or payload != self._ping_payload(offset):
            return False
        self._confirmed = offset
        if self.awaits_pong and offset >= self._pinged_at:
            self.awaits_pong = False
            self._listener.on_pong()
        return True

    def _answer_pings(self, pongs: list[bytes]) -> None:
        # A peer that does not read is owed only the latest (RFC 6455, 5.5.3).
        if pongs and self._is_writable:
            self._owed_pong = None
            self._write(b"".join(pongs))
        elif pongs:
            self._owed_pong = pongs[-1]

    def progress(self) -> int:
        horizon = self._written
        if self.awaits_pong and self._is_writable and not self._has_closed:
            # The kernel of a hung peer goes on taking data, so only what is before the ping counts.
            horizon = self._pinged_at - _BACKLOG_WORTH_WAITING_FOR
        if horizon > self._confirmed:
            horizon = min(horizon, self._written - self._unsent())
        return self._confirmed + horizon

    def _unsent(self) -> int:
        if self._transport.is_closing():
            return 0
        unsent = self._transport.get_write_buffer_size()
        with suppress(OSError, ValueError):  # Only Linux says what its own buffer holds.
            descriptor = self._transport.get_extra_info("socket").fileno()
            unsent += struct.unpack("i", fcntl.ioctl(descriptor, termios.TIOCOUTQ, b"\0" * 4))[0]
        return unsent

    # Closing.

    def close(self, code: CloseCode) -> None:
        if self._has_closed:
            return
        payload = code.to_bytes(2)
        if code is CloseCode.NORMAL and self._peer_close is not None:
            payload = self._peer_close
        self._write(_control_frame(CLOSE, payload))
        self._has_closed = True
        # Closing with unread input would reset the link, and the peer could lose the code.
        self.resume_reading()
        self._abort_unless_moving(None, CLOSE_EXTENSIONS)
        if self._discards_input:
            self._hang_up()

    def _hang_up(self) -> None:
        if self._transport.is_closing():
            return
        if self._peer_close is not None:
            self._transport.close()
        elif self._transport.can_write_eof():
            self._transport.write_eof()

    def _abort_unless_moving(self, before: int | None, extensions: int) -> None:
        if (now := self.progress()) == before or extensions < 0:
            self._transport.abort()
        else:
            loop = asyncio.get_running_loop()
            self._close_timer = loop.call_later(
                CLOSE_SECONDS, self._abort_unless_moving, now, extensions - 1
            )

    def eof_received(self) -> None:
        # The transport closes itself next, but would wait for ever to flush to a stalled peer.
        if not self._is_writable:
            self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._has_closed, self._parser = True, None
        if self._close_timer:
            self._close_timer.cancel()
        listener = self._listener
        del self._listener  # The two refer to each other, and need not wait for the collector.
        listener.on_lost()


def _close_code(payload: bytes) -> bytes:
    code = int.from_bytes(payload[:2])
    if payload and not any(code in allowed for allowed in _PEER_CLOSE_CODES):
        raise _Violation(CloseCode.PROTOCOL_ERROR)
    return payload[:2]
