"""One connection to the bridge, from its hello to its close."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from bridge.client._internal.codec import decode_frame
from bridge.client._internal.exchange import Exchange
from bridge.client._internal.reconnect import after_close
from bridge.client._internal.wake import WakeWatch
from bridge.client._internal.websocket import WebSocket
from bridge.client.errors import Stopped, Unreachable
from bridge.protocol.codes import CloseCode, ErrorCode
from bridge.protocol.envelope import Envelope
from bridge.protocol.frames import ErrorFrame, Limits, Problem, Snapshot, Welcome
from bridge.protocol.rules import PROTOCOL_VERSIONS

# This is longer than the bridge may take to register an endpoint.
WELCOME_SECONDS = 15.0

OnSnapshot = Callable[[Snapshot, Limits], None]


class Connection:
    def __init__(
        self, socket: WebSocket, machine_id: str, exchange: Exchange, on_snapshot: OnSnapshot
    ) -> None:
        self._socket, self._machine_id = socket, machine_id
        self._exchange, self._on_snapshot = exchange, on_snapshot
        self._welcome: Welcome | None = None
        self._online = asyncio.Event()  # It is set by the first snapshot after the welcome.
        self._abort_reason: Stopped | Unreachable | None = None
        self._last_error: Problem | None = None  # It explains a close that follows directly.

    async def run(self, hello: bytes, wake: WakeWatch) -> Stopped | Unreachable:
        """Send and receive until the connection ends, and return why it ended."""
        async with asyncio.TaskGroup() as tasks:
            writer = tasks.create_task(self._exchange.outbox.write_to(self._socket))
            watcher = tasks.create_task(self._watch(wake))
            await self._socket.write(hello)
            async for frame in self._socket.frames():
                if self._abort_reason is None:
                    self._receive(frame)
            writer.cancel()
            watcher.cancel()
        close_code = int(self._socket.close_code or 1006)  # 1006 means that no close frame came.
        return self._abort_reason or after_close(close_code, self._last_error)

    async def close(self, timeout: float) -> bool:
        """Return True if the bridge confirms that it has routed or refused every message."""
        try:
            if not (self._online.is_set() and self._socket.is_open):
                return False
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout), asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._socket.close())
                    async for frame in self._socket.frames():
                        if isinstance(error := decode_frame(frame, self._machine_id), ErrorFrame):
                            self._exchange.on_error(error)
            return self._socket.close_code == CloseCode.NORMAL
        finally:
            self._socket.abort()

    async def _watch(self, wake: WakeWatch) -> None:
        with suppress(TimeoutError):
            async with wake.timeout(WELCOME_SECONDS):
                await self._online.wait()
        if self._welcome and self._online.is_set():
            beat = self._welcome.heartbeat
            await self._socket.watch(beat.interval_ms / 1000, beat.timeout_ms / 1000, wake)
        else:
            self._abort(Unreachable("the bridge sent no welcome in time"))

    def _abort(self, reason: Stopped | Unreachable) -> None:
        self._abort_reason = reason
        self._socket.abort()

    def _receive(self, data: bytes) -> None:
        self._last_error = None
        match frame := decode_frame(data, self._machine_id):
            case Envelope() if self._online.is_set():
                self._exchange.on_message(frame)
            case ErrorFrame():
                self._last_error = None if frame.reply_to else frame.error
                self._exchange.on_error(frame)
            case Welcome() if self._welcome is None:
                self._welcome = frame
                if frame.protocol_version not in PROTOCOL_VERSIONS:
                    why = "the bridge chose a protocol version that this client did not offer"
                    self._abort(Stopped(ErrorCode.UNSUPPORTED_PROTOCOL, why))
            case Snapshot() if self._welcome:
                self._online.set()
                self._on_snapshot(frame, self._welcome.limits)
            case _:
                self._exchange.discard("unreadable_frame", f"{len(data)} bytes")
