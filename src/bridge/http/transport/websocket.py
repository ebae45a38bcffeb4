"""A WebSocket on an upgraded transport. It implements the actors' `Socket`.

Frames go straight between here and a connection's actor, since ASGI would hide pongs,
back-pressure and abort. `buffer_updated` and `send` run for every message, so they make few calls.
"""

import asyncio
from typing import Any

from bridge.actors.connection.socket import SocketListener
from bridge.actors.connection.valve import READ_BYTES, Valve
from bridge.http.transport import frame_rules as rules
from bridge.http.transport.flow_control import FLOOD_FRAMES, LARGE_READ, FlowControl
from bridge.http.transport.frame_parser import FrameParser
from bridge.http.transport.frame_rules import Frame, Violation, control_frame, text_header
from bridge.http.transport.parser_pool import ParserPool
from bridge.protocol.codes import CloseCode
from bridge.settings import KIB

# A ping is sent after every so many bytes. Its pong shows how far the peer has read, which tells a
# slow reader from a dead one through any number of buffers and proxies.
BYTES_PER_PING = 256 * KIB
# The peer has this long to answer our close. The time starts again while it is still reading.
CLOSE_SECONDS = 3.0
CLOSE_EXTENSIONS = 10
# A peer that sends this many bytes a second may have its pong queued behind its own messages.
UPLOAD_RATE = 8 * KIB

_BACKLOG_WORTH_WAITING_FOR = 16 * KIB
_discarded = memoryview(bytearray(LARGE_READ))


class WebSocket(FlowControl):
    __slots__ = (
        *("_listener", "_received", "_parsers", "_valve"),
        *("_parser", "_fragments", "_discards_input"),
        *("_is_writable", "_written", "_last_ping_at", "_confirmed", "_awaited_ping_at"),
        *("awaits_pong", "_owed_pong", "_has_closed", "_peer_close", "_close_timer"),
    )
    _listener: SocketListener

    def __init__(self, transport: asyncio.Transport, parsers: ParserPool, valve: Valve) -> None:
        super().__init__(transport)
        self._received = 0  # Bytes since the awaited ping, or since the last `is_uploading`.
        self._parsers, self._valve = parsers, valve
        self._parser: FrameParser | None = None  # Only in the middle of a message.
        self._fragments: rules.Fragments | None = None
        self._discards_input = False  # After a violation or the peer's close.

        self._is_writable = True
        # Offsets in the outgoing stream. A pong has shown that the peer read up to `_confirmed`.
        self._written = self._last_ping_at = self._confirmed = self._awaited_ping_at = 0
        self._owed_pong: bytes | None = None
        self.awaits_pong = False

        self._has_closed = False
        self._peer_close: bytes | None = None
        self._close_timer: asyncio.TimerHandle | None = None

    def start(self, listener: SocketListener) -> None:
        self._listener = listener
        self._transport.set_protocol(self)

    # Reading.

    def get_buffer(self, sizehint: int) -> Any:
        if self._discards_input:
            return _discarded
        parser = self._parser or self._parsers.free
        if self._sends_large_frames and parser.is_large and not self._parsers.waiting:
            return parser.buffer(-1)[:LARGE_READ]
        return parser.buffer(-1)[: self._valve.read_bytes]

    def buffer_updated(self, nbytes: int) -> None:
        if self._discards_input:
            return
        self._received += nbytes
        parser = self._parser or self._parsers.free
        # If others wait for a large parser, this one may have to hand on what follows its message.
        data = bytes(parser.buffer(-1)[:nbytes]) if self._parsers.waiting else b""
        frames = parser.parse(nbytes)
        sink = parser.sink
        if self._parser is None and (parser.unfinished or not sink.has_only_texts):
            self._parsers.replace_free()
            self._parser = parser

        if not sink.has_only_texts or self._fragments is not None or self._has_closed:
            self._read_slow_path(frames, sink.violation)
        elif frames:
            self._listener.on_frames(frames)

        if self._parser is not None:
            self._keep_or_return(parser, data if frames else b"")
        if nbytes > FLOOD_FRAMES:  # Fewer bytes than this can be neither a flood nor a large read.
            self._adapt_to_read(nbytes, len(frames))

    def _keep_or_return(self, parser: FrameParser, contended_read: bytes) -> None:
        """Settle which parser this socket holds after a read.

        `contended_read` is that read's data, if it ended a message while others wait for a large
        parser. What follows the message then moves to a small parser, so that they get a turn.
        """
        held = parser.unfinished + (len(self._fragments.data) if self._fragments else 0)
        if not held and self._fragments is None:
            self._parser = None
            self._parsers.give_back(parser)
        elif parser.is_large:
            if contended_read and self._fragments is None:
                self._parser = FrameParser()
                self._parser.preload(contended_read[-held:])
                self._parsers.discard(parser)
        elif held >= READ_BYTES and parser not in self._parsers.waiting:
            if self._has_closed:
                self._discard_input()
                self._hang_up()
            elif not self._parsers.let_grow(parser, self):
                self._listener.on_read_memory(True)

    def on_room(self) -> None:
        self._listener.on_read_memory(False)

    def _discard_input(self) -> None:
        """A parser that has seen a close, broken input or half a frame cannot be used again."""
        parser, self._parser, self._fragments, self._discards_input = self._parser, None, None, True
        if parser:
            self._parsers.discard(parser)

    def _read_slow_path(self, frames: list[bytes | Frame], violation: CloseCode | None) -> None:
        texts: list[bytes] = []
        pongs: list[bytes] = []
        empty = 0
        try:
            for frame in frames:
                if isinstance(frame, bytes):
                    if self._fragments is not None:
                        raise Violation(CloseCode.PROTOCOL_ERROR)
                    texts.append(frame)
                elif frame.has_reserved_bits:
                    raise Violation(CloseCode.PROTOCOL_ERROR)
                elif frame.opcode == rules.PONG:
                    empty += not self._note_pong(frame.payload)
                elif frame.opcode == rules.PING:
                    pongs.append(control_frame(rules.PONG, frame.payload))
                elif frame.opcode == rules.CLOSE:
                    self._peer_close, violation = rules.checked_close_code(frame.payload), None
                    break
                elif not frame.is_final:
                    self._fragments = rules.add_fragment(self._fragments, frame)
                    empty += not frame.payload
                else:
                    message, self._fragments = rules.add_fragment(self._fragments, frame), None
                    if message.opcode == rules.TEXT:
                        texts.append(rules.checked_text(bytes(message.data)))
                    elif not self._has_closed:
                        self._pass_on(texts)
                        self._listener.on_binary(bytes(message.data))
                        texts = []
        except Violation as broken:
            violation = broken.code

        self._answer_pings(pongs)
        self._pass_on(texts)
        if (empty or pongs) and not self._has_closed:
            self._listener.on_empty_frames(empty + len(pongs))
        if violation or self._peer_close is not None:
            self._discard_input()
            if self._has_closed:
                self._hang_up()
            else:
                self._listener.on_end(violation)

    def _pass_on(self, texts: list[bytes]) -> None:
        if texts and not self._has_closed:
            self._listener.on_frames(texts)

    def pause_reading(self) -> None:
        self._set_reading(not self._has_closed, self._is_flooding)

    def resume_reading(self) -> None:
        self._set_reading(False, self._is_flooding)

    # Writing.

    @property
    def is_open(self) -> bool:
        return not self._has_closed and not self._transport.is_closing()

    @property
    def peer_close_code(self) -> int:
        return int.from_bytes(self._peer_close or b"") or 1005

    def send(self, frames: list[bytes]) -> bool:
        parts: list[bytes] = []
        if self._written - self._last_ping_at >= BYTES_PER_PING:
            parts.append(self._next_ping())
        for frame in frames:
            parts.append(text_header(len(frame)))
            parts.append(frame)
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
        self._write(self._next_ping())
        if not self.awaits_pong:
            self.awaits_pong, self._awaited_ping_at, self._received = True, self._last_ping_at, 0

    def is_uploading(self, seconds: float) -> bool:
        received, self._received = self._received, 0
        return received >= (1 if self._parser else UPLOAD_RATE * seconds)

    def _next_ping(self) -> bytes:
        self._last_ping_at = self._written
        return control_frame(rules.PING, self._ping_payload(self._last_ping_at))

    def _ping_payload(self, offset: int) -> bytes:
        """Signed with the process's hash key, so that a peer cannot answer an unread ping."""
        return b"%d.%x" % (offset, hash(b"%d %d" % (id(self), offset)) & 0xFFFFFFFF)

    def _note_pong(self, payload: bytes) -> bool:
        digits = payload.partition(b".")[0]
        offset = int(digits) if digits.isdigit() else -1
        if offset <= self._confirmed or payload != self._ping_payload(offset):
            return False
        self._confirmed = offset
        if self.awaits_pong and offset >= self._awaited_ping_at:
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
        sent = self._written
        if self.awaits_pong and self._is_writable and not self._has_closed:
            # The kernel of a hung peer goes on taking data, so only what is before the ping counts.
            sent = self._awaited_ping_at - _BACKLOG_WORTH_WAITING_FOR
        if sent > self._confirmed:
            sent = min(sent, self._written - self._unsent_bytes())
        return self._confirmed + sent

    # Closing.

    def abort(self) -> None:
        """End the TCP connection at once, with no close frame."""
        self._transport.abort()

    def close(self, code: CloseCode) -> None:
        if self._has_closed:
            return
        payload = code.to_bytes(2)
        if code is CloseCode.NORMAL and self._peer_close is not None:
            payload = self._peer_close
        self._write(control_frame(rules.CLOSE, payload))
        self._has_closed = True
        if self._parser in self._parsers.waiting:
            self._discard_input()
        # Closing with unread input would reset the socket, and the peer could lose the code.
        self.resume_reading()
        self._abort_if_stalled(None, CLOSE_EXTENSIONS)
        if self._discards_input:
            self._hang_up()

    def _hang_up(self) -> None:
        if self._transport.is_closing():
            return
        if self._peer_close is not None:
            self._transport.close()
        elif self._transport.can_write_eof():
            self._transport.write_eof()

    def _abort_if_stalled(self, before: int | None, extensions: int) -> None:
        if (now := self.progress()) == before or extensions < 0:
            self._transport.abort()
        else:
            loop = asyncio.get_running_loop()
            self._close_timer = loop.call_later(
                CLOSE_SECONDS, self._abort_if_stalled, now, extensions - 1
            )

    def eof_received(self) -> None:
        # The transport closes itself next, but would wait for ever to flush to a stalled peer.
        if not self._is_writable:
            self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._has_closed = True
        self._discard_input()
        if self._close_timer:
            self._close_timer.cancel()
        listener = self._listener
        del self._listener  # This breaks a reference cycle, so that both are freed at once.
        listener.on_lost()
