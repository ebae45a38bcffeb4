"""Opens a WebSocket to the bridge, and detects when it has stopped working."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from time import monotonic
from typing import Any, cast

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.protocol import State

from bridge.client._internal.access import Access, system_trust
from bridge.client._internal.pacing import BYTES_PER_PING
from bridge.client._internal.reconnect import after_refusal
from bridge.client._internal.wake import CHECK_SECONDS, WakeWatch
from bridge.client.errors import Misconfigured, Unreachable
from bridge.protocol.rules import MAX_FRAME_BYTES

OPEN_SECONDS = 10.0
# After waking, the bridge may be silent for this long until it has answered a ping. That ping may
# be queued behind an upload, but then the pongs to the upload's own pings keep arriving.
WAKE_PONG_SECONDS = 2.0

# At DEBUG, websockets logs the cookie and every frame. No logging configuration affects this one.
_SILENT = logging.Logger(__name__, logging.CRITICAL + 1)


class WebSocket(ClientConnection):
    """A websockets connection that also follows asyncio's `Protocol` callbacks.

    websockets handles pings and pongs without reporting them. During a slow upload they are the
    only proof that the connection works, so the arrival of any bytes is recorded.
    """

    _tcp: asyncio.Transport | None = None
    _received_at = -math.inf
    _bytes_since_ping = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._tcp = cast(asyncio.Transport, transport)
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self._received_at = monotonic()
        super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._tcp:  # websockets 17 crashes here if TLS through a proxy fails before connecting.
            super().connection_lost(exc)

    @property
    def is_open(self) -> bool:
        return self.state is State.OPEN

    async def frames(self) -> AsyncIterator[bytes]:
        with suppress(ConnectionClosed):
            while True:
                yield await self.recv(decode=False)

    async def write(self, frame: bytes, bytes_per_ping: int = BYTES_PER_PING) -> None:
        """Write at once if the connection is open, and then wait until there is room for more.

        The frame is cut into fragments wherever a ping is due. `send` would wait between them, and
        a close at that moment would lose a message that already counts as written.
        """
        assert self._tcp
        with suppress(ConnectionClosed):
            async with self.send_context():
                send: Callable[[bytes, bool], None] = self.protocol.send_text
                while frame:
                    room = bytes_per_ping - self._bytes_since_ping
                    piece, frame = frame[:room], frame[room:]
                    send(piece, not frame)
                    send = self.protocol.send_continuation
                    self._bytes_since_ping += len(piece)
                    if self._bytes_since_ping == bytes_per_ping:
                        self._bytes_since_ping = 0
                        self.protocol.send_ping(b"")
                self._tcp.write(b"".join(self.protocol.data_to_send()))  # It is one system call.

    def abort(self) -> None:
        assert self._tcp
        self._tcp.abort()

    async def watch(self, interval: float, timeout: float, wake: WakeWatch) -> None:
        """Ping after a missed heartbeat or after sleep, and abort if nothing arrives in time."""
        pinged_at, patience = self._received_at, math.inf
        wake_ping: asyncio.Task[None] | None = None
        async with asyncio.TaskGroup() as tasks:
            while self.is_open:
                now = monotonic()
                silence = now - max(self._received_at, pinged_at)
                if wake.woke_at > pinged_at:
                    pinged_at, patience = now, WAKE_PONG_SECONDS
                    wake_ping = tasks.create_task(self._ping_and_wait())
                # After waking only the pong settles it, since other data may date from before.
                elif self._received_at < pinged_at or (wake_ping and not wake_ping.done()):
                    if silence >= patience:
                        break
                elif silence >= interval + timeout / 2:
                    pinged_at, patience = now, timeout / 2
                    tasks.create_task(self._ping_and_wait())
                await asyncio.sleep(CHECK_SECONDS)
            self.abort()  # This also ends the tasks that wait for a pong.

    async def _ping_and_wait(self) -> None:
        """This needs its own task, because `ping` blocks while the socket's buffer is full."""
        with suppress(ConnectionClosed):
            await (await self.ping())


class _connect_without_redirects(connect):
    """websockets has no option for this, so the undocumented method is overridden."""

    def process_redirect(self, exc: Exception) -> Exception:
        return exc


async def open_websocket(access: Access, wake: WakeWatch, has_been_online: bool) -> WebSocket:
    """Raises `Stopped` or `Unreachable`."""
    try:
        proxy = access.proxy()
    except Misconfigured as error:  # The system's settings have changed since the start.
        raise Unreachable(error.message) from None
    options: dict[str, Any] = {"proxy_ssl": system_trust()} if proxy and proxy.has_tls else {}
    try:
        async with wake.timeout(OPEN_SECONDS):
            socket = await _connect_without_redirects(
                access.socket_url,
                additional_headers=access.headers,
                ssl=access.tls,
                proxy=proxy.url if proxy else None,
                compression=None,
                ping_interval=None,
                open_timeout=None,
                close_timeout=None,
                max_size=MAX_FRAME_BYTES,
                max_queue=None,  # The reader never waits, so the queue holds one read at most.
                logger=_SILENT,
                create_connection=WebSocket,
                **options,
            )
    except InvalidStatus as refusal:
        raise after_refusal(refusal.response, has_been_online) from None
    except (OSError, WebSocketException) as error:
        raise Unreachable.because_of(error, proxy.address if proxy else None) from None
    return cast(WebSocket, socket)
