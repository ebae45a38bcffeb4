"""Opens a WebSocket to the bridge, and detects when it has stopped working."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator
from contextlib import suppress
from time import monotonic
from typing import Any, cast

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.protocol import State

from bridge.client._internal.access import Access, system_trust
from bridge.client._internal.reconnect import after_refusal
from bridge.client._internal.wake import CHECK_SECONDS, WakeWatch
from bridge.client.errors import Misconfigured, Unreachable
from bridge.protocol.rules import MAX_FRAME_BYTES

OPEN_SECONDS = 10.0
# After waking, the bridge has this long to answer a ping.
WAKE_PONG_SECONDS = 2.0
# A ping is queued behind earlier frames, so it gets extra time for them at SLOWEST_UPLOAD bytes a
# second. To know how many are still in transit, a ping is sent after each UNCONFIRMED_BYTES.
SLOWEST_UPLOAD = 25_000
UNCONFIRMED_BYTES = 32 * 1024

# At DEBUG, websockets logs the cookie and every frame. No logging configuration affects this one.
_SILENT = logging.Logger(__name__, logging.CRITICAL + 1)


class WebSocket(ClientConnection):
    """A websockets connection that also follows asyncio's `Protocol` callbacks.

    websockets answers the bridge's pings without reporting them. During a slow upload they are the
    only proof that the connection works, so the arrival of any bytes is recorded.
    """

    _tcp: asyncio.Transport | None = None
    _received_at = -math.inf
    _bytes_written = _bytes_confirmed = 0  # A pong confirms all that was written before its ping.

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

    async def write(self, frame: bytes) -> None:
        """Write at once if the connection is open, and then wait until there is room for more."""
        self._bytes_written += len(frame)
        with suppress(ConnectionClosed):
            await self.send(frame, text=True)

    def abort(self) -> None:
        assert self._tcp
        self._tcp.abort()

    async def watch(self, interval: float, timeout: float, wake: WakeWatch) -> None:
        """Ping after a missed heartbeat or after sleep, and abort if nothing arrives in time."""
        ping_wanted, pinged_at, deadline = asyncio.Event(), monotonic(), math.inf
        async with asyncio.TaskGroup() as tasks:
            pinger = tasks.create_task(self._send_pings(ping_wanted))
            while self.is_open:
                now, unconfirmed = monotonic(), self._bytes_written - self._bytes_confirmed
                if self._received_at >= pinged_at:
                    deadline = math.inf
                if wake.woke_at > pinged_at:
                    seconds = WAKE_PONG_SECONDS + unconfirmed / SLOWEST_UPLOAD
                    pinged_at, deadline = now, now + min(seconds, interval + timeout)
                    ping_wanted.set()
                elif now >= deadline:
                    break
                elif deadline == math.inf and now - self._received_at >= interval + timeout / 2:
                    pinged_at, deadline = now, now + timeout / 2
                    ping_wanted.set()
                elif unconfirmed > UNCONFIRMED_BYTES:
                    ping_wanted.set()
                await asyncio.sleep(CHECK_SECONDS)
            pinger.cancel()
        self.abort()

    async def _send_pings(self, wanted: asyncio.Event) -> None:
        """This needs its own task, because `ping` blocks while the socket's buffer is full."""
        with suppress(ConnectionClosed):
            while await wanted.wait():
                written = self._bytes_written
                pong = await self.ping()
                await pong
                self._bytes_confirmed = written
                wanted.clear()
                await asyncio.sleep(CHECK_SECONDS)  # Pings count toward the bridge's rate limit.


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
