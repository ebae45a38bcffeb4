"""One connection, from its hello to its close: what each frame from the bridge means."""

import asyncio
from typing import Protocol

import msgspec

from bridge.client.errors import Stopped, Unreachable
from bridge.client.link import Link
from bridge.client.reconnect import Ending, after_close
from bridge.protocol.codes import ErrorCode
from bridge.protocol.envelope import Envelope, read_envelope
from bridge.protocol.frames import ErrorFrame, Problem, Rejected, Snapshot, Welcome
from bridge.protocol.rules import PROTOCOL_VERSIONS, is_message_id, is_method, is_uuid

# Longer than the bridge gives itself to register an endpoint.
WELCOME_SECONDS = 15.0

_OPENING_BRACE = ord("{")
_decode_envelope = msgspec.json.Decoder(Envelope).decode
_decode_control = msgspec.json.Decoder(Welcome | Snapshot | ErrorFrame).decode


class Listener(Protocol):
    """Called in the order of the frames. No snapshot or envelope precedes `on_online`."""

    def on_online(self, link: Link, welcome: Welcome, snapshot: Snapshot) -> None: ...
    def on_snapshot(self, snapshot: Snapshot) -> None: ...
    def on_envelope(self, envelope: Envelope) -> None: ...
    def on_error(self, error: ErrorFrame) -> None: ...
    def on_unreadable(self, size: int) -> None: ...


class Session:
    def __init__(self, link: Link, machine_id: str, listener: Listener) -> None:
        self._link, self._machine_id, self._listener = link, machine_id, listener
        self._welcome: Welcome | None = None
        self._online: asyncio.Future[Welcome] = link.loop.create_future()
        self._last_words: Problem | None = None

    async def run(self, hello: bytes) -> Ending:
        link = self._link
        link.on_frame = self._read
        try:
            if link.is_writable:
                link.write(hello)
            either: list[asyncio.Future[int] | asyncio.Future[Welcome]] = [link.ended, self._online]
            await asyncio.wait(either, timeout=WELCOME_SECONDS, return_when="FIRST_COMPLETED")
            if self._online.done():
                beat = self._online.result().heartbeat
                await link.watch(beat.interval_ms / 1000, beat.timeout_ms / 1000)
        except Stopped as stopped:
            return stopped
        finally:
            link.on_frame = lambda _: None
        if not link.ended.done():
            link.transport.abort()
            return Unreachable("the bridge sent no welcome in time")
        return after_close(link.ended.result(), self._last_words)

    def _read(self, frame: bytes) -> None:
        self._last_words = None
        try:
            envelope = _decode_envelope(frame)
        except (ValueError, RecursionError):
            try:
                envelope = read_envelope(frame)  # Slower, but it takes lone surrogates.
            except Rejected:
                self._read_control(frame)
                return
        if self._online.done() and self._is_sound(envelope):
            self._listener.on_envelope(envelope)
        else:
            self._listener.on_unreadable(len(frame))

    def _is_sound(self, envelope: Envelope) -> object:
        is_response = envelope.type == "response"
        return (
            envelope.target == self._machine_id
            and is_message_id(envelope.message_id)
            # A response's source and `reply_to` have a request to match, which is stricter.
            and (
                is_response or (is_uuid(envelope.source or "") and is_method(envelope.method or ""))
            )
            and memoryview(envelope.payload)[0] == _OPENING_BRACE
        )

    def _read_control(self, frame: bytes) -> None:
        try:
            control = _decode_control(frame)
        except (ValueError, RecursionError):
            control = None
        match control:
            case ErrorFrame():
                self._last_words = None if control.reply_to else control.error
                self._listener.on_error(control)
            case Welcome() if self._welcome is None:
                self._welcome = control
                if control.protocol_version not in PROTOCOL_VERSIONS:
                    self._link.on_frame = lambda _: None
                    why = "the bridge chose a protocol version that this client did not offer"
                    self._online.set_exception(Stopped(ErrorCode.UNSUPPORTED_PROTOCOL, why))
            case Snapshot() if self._online.done():
                self._listener.on_snapshot(control)
            case Snapshot() if self._welcome:
                self._online.set_result(self._welcome)
                self._listener.on_online(self._link, self._welcome, control)
            case _:
                self._listener.on_unreadable(len(frame))
