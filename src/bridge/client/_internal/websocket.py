"""One WebSocket: opening it, writing to it, and finding out that it is dead."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator
from contextlib import suppress
from time import monotonic
from typing import Any, cast

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.frames import CloseCode
from websockets.protocol import State

from bridge.client._internal.access import Access, system_trust
from bridge.client._internal.reconnect import after_refusal
from bridge.client._internal.wake import CHECK_SECONDS, WakeWatch
from bridge.client.errors import Misconfigured, Unreachable
from bridge.protocol.rules import MAX_FRAME_BYTES

OPEN_SECONDS = 10.0
# After waking, the bridge has this long to answer a ping.
WAKE_PONG_SECONDS = 2.0
# A ping waits behind what was written before it, so that wait is added, at this many bytes a
# second. A ping after every so many bytes finds out how much of them is still on its way.
SLOWEST_UPLOAD = 25_000
UNCONFIRMED_BYTES = 32 * 1024

# At DEBUG, websockets logs the cookie and every frame. No configuration reaches this logger.
_SILENT = logging.Logger("bridge.client._internal.websocket", logging.CRITICAL + 1)


class _Socket(ClientConnection):
    """Notes when bytes arrive, since websockets answers the bridge's pings without showing them.

    During a slow upload those pings are the only sign of life.
    """

    heard_at = -math.inf

    def data_received(self, data: bytes) -> None:
        self.heard_at = monotonic()
        super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        # websockets 17 would crash here when TLS through a proxy fails before it has a transport.
        if hasattr(self, "transport"):
            super().connection_lost(exc)


class Link:
    def __init__(self, socket: _Socket) -> None:
        self._socket = socket
        self._written = self._confirmed = 0  # Bytes. A pong confirms all before its ping.
        self._ping_wanted = asyncio.Event()

    @property
    def is_open(self) -> bool:
        return self._socket.state is State.OPEN

    @property
    def close_code(self) -> int:
        """The one that the bridge sent, or 1006."""
        return int(self._socket.close_code or CloseCode.ABNORMAL_CLOSURE)

    async def frames(self) -> AsyncIterator[bytes]:
        """Until the connection has ended."""
        with suppress(ConnectionClosed):
            while True:
                yield await self._socket.recv(decode=False)

    async def write(self, frame: bytes) -> None:
        """Writes at once if the link is open, and then waits until there is room for more."""
        self._written += len(frame)
        with suppress(ConnectionClosed):
            await self._socket.send(frame, text=True)

    async def close(self) -> None:
        await self._socket.close()

    def abort(self) -> None:
        self._socket.transport.abort()

    async def watch(self, interval: float, timeout: float, wake: WakeWatch) -> None:
        """Abort the link once it is silent for a heartbeat and its timeout, or after waking."""
        async with asyncio.TaskGroup() as tasks:
            pinger = tasks.create_task(self._send_pings())
            await self._wait_until_dead(interval, timeout, wake)
            pinger.cancel()
        self.abort()

    async def _wait_until_dead(self, interval: float, timeout: float, wake: WakeWatch) -> None:
        asked_at, deadline = monotonic(), math.inf
        while self.is_open:
            now, heard_at = monotonic(), self._socket.heard_at
            unconfirmed = self._written - self._confirmed
            if heard_at >= asked_at:
                deadline = math.inf
            if wake.woke_at > asked_at:
                patience = WAKE_PONG_SECONDS + unconfirmed / SLOWEST_UPLOAD
                asked_at, deadline = now, now + min(patience, interval + timeout)
                self._ping_wanted.set()
            elif now >= deadline:
                return
            elif deadline == math.inf and now - heard_at >= interval + timeout / 2:
                asked_at, deadline = now, now + timeout / 2
                self._ping_wanted.set()
            elif unconfirmed > UNCONFIRMED_BYTES:
                self._ping_wanted.set()
            await asyncio.sleep(CHECK_SECONDS)

    async def _send_pings(self) -> None:
        """One at a time, in a task of its own, because a ping waits for room in the socket."""
        with suppress(ConnectionClosed):
            while await self._ping_wanted.wait():
                written = self._written
                pong = await self._socket.ping()
                await pong
                self._confirmed = written
                self._ping_wanted.clear()
                await asyncio.sleep(CHECK_SECONDS)  # Pings count toward the bridge's rate limit.


class _connect_without_redirects(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        return exc


async def open_link(access: Access, wake: WakeWatch, has_been_online: bool) -> Link:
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
                create_connection=_Socket,
                **options,
            )
    except InvalidStatus as refusal:
        raise after_refusal(refusal.response, has_been_online) from None
    except (OSError, WebSocketException) as error:
        raise Unreachable.because_of(error, proxy.address if proxy else None) from None
    return Link(cast(_Socket, socket))
