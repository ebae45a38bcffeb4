"""One connection, from its hello to its close: what each frame from the bridge means."""

import asyncio
from contextlib import suppress
from typing import Protocol

import msgspec

from bridge.client._internal.outbox import Outbox
from bridge.client._internal.pacing import Pacer
from bridge.client._internal.reconnect import Ending, after_close
from bridge.client._internal.wake import WakeWatch
from bridge.client._internal.websocket import Link
from bridge.client.errors import Stopped, Unreachable
from bridge.protocol.codes import CloseCode, ErrorCode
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

    def on_online(self, outbox: Outbox, welcome: Welcome, snapshot: Snapshot) -> None: ...
    def on_snapshot(self, snapshot: Snapshot) -> None: ...
    def on_envelope(self, envelope: Envelope) -> None: ...
    def on_error(self, error: ErrorFrame) -> None: ...
    def on_unreadable(self, size: int) -> None: ...


class Session:
    def __init__(self, link: Link, pacer: Pacer, machine_id: str, listener: Listener) -> None:
        self._link, self._machine_id, self._listener = link, machine_id, listener
        self._outbox = Outbox(link, pacer)
        self._welcome: Welcome | None = None
        self._online = asyncio.Event()
        self._ending: Ending | None = None  # Set when it is we who give the connection up.
        self._last_words: Problem | None = None

    async def run(self, hello: bytes, wake: WakeWatch) -> Ending:
        async with asyncio.TaskGroup() as tasks:
            writer = tasks.create_task(self._outbox.run())
            watcher = tasks.create_task(self._watch(wake))
            await self._link.write(hello)
            async for frame in self._link.frames():
                if self._ending is None:
                    self._read(frame)
            writer.cancel()
            watcher.cancel()
        return self._ending or after_close(self._link.close_code, self._last_words)

    async def close(self, timeout: float) -> bool:
        """True if the bridge confirms that it has settled every message, refusals included."""
        link = self._link
        try:
            if not (self._online.is_set() and link.is_open):
                return False
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout), asyncio.TaskGroup() as tasks:
                    tasks.create_task(link.close())
                    async for frame in link.frames():
                        if isinstance(error := _control(frame), ErrorFrame):
                            self._listener.on_error(error)
            return link.close_code == CloseCode.NORMAL
        finally:
            link.abort()

    async def _watch(self, wake: WakeWatch) -> None:
        with suppress(TimeoutError):
            async with wake.timeout(WELCOME_SECONDS):
                await self._online.wait()
        if self._welcome and self._online.is_set():
            beat = self._welcome.heartbeat
            await self._link.watch(beat.interval_ms / 1000, beat.timeout_ms / 1000, wake)
        else:
            self._give_up(Unreachable("the bridge sent no welcome in time"))

    def _give_up(self, ending: Ending) -> None:
        self._ending = ending
        self._link.abort()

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
        if self._online.is_set() and self._is_sound(envelope):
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
        match control := _control(frame):
            case ErrorFrame():
                self._last_words = None if control.reply_to else control.error
                self._listener.on_error(control)
            case Welcome() if self._welcome is None:
                self._welcome = control
                if control.protocol_version not in PROTOCOL_VERSIONS:
                    why = "the bridge chose a protocol version that this client did not offer"
                    self._give_up(Stopped(ErrorCode.UNSUPPORTED_PROTOCOL, why))
            case Snapshot() if self._online.is_set():
                self._listener.on_snapshot(control)
            case Snapshot() if self._welcome:
                self._online.set()
                self._listener.on_online(self._outbox, self._welcome, control)
            case _:
                self._listener.on_unreadable(len(frame))


def _control(frame: bytes) -> Welcome | Snapshot | ErrorFrame | None:
    try:
        control: Welcome | Snapshot | ErrorFrame = _decode_control(frame)
    except (ValueError, RecursionError):
        return None
    return control
