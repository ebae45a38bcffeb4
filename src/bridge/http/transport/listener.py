"""A listening port: accepts sockets, a few in each turn of the event loop."""

import asyncio
import socket
from collections.abc import Callable, Collection
from email.utils import formatdate
from typing import Any

import uvicorn
from uvicorn.server import ServerState

from bridge.actors.connection.valve import Valve
from bridge.http.transport.http_connection import HttpConnection, Port
from bridge.http.transport.http_sockets import IDLE_SECONDS, HttpSockets
from bridge.http.transport.parser_pool import ParserPool
from bridge.http.transport.tls_transport import Certificate, TlsPort

# Sockets that are accepted together share their store calls. Any others wait in the kernel for
# the next turn of the event loop, so that a reconnect storm does not hold up open connections.
ACCEPTS_PER_TURN = 32
TLS_ACCEPTS_PER_TURN = 4  # A TLS handshake takes about ten times as long as the rest.
TLS_SILENCE_SECONDS = 3  # A socket that stays silent is accepted after this long.
YIELD_SECONDS = 0.005  # How long a worker leaves a new socket to the workers that have fewer.

# Whether this process should take the next socket, given whether it has just left it to others.
MayAccept = Callable[[bool], bool]


class _Config(uvicorn.Config):
    def configure_logging(self) -> None:
        """uvicorn would change its loggers, which in a test belong to the program under test."""


class Listener:
    def __init__(
        self,
        app: Any,
        sockets: HttpSockets,
        parsers: ParserPool,
        valve: Valve,
        origins: Collection[str] = (),
        may_accept: MayAccept | None = None,
    ) -> None:
        config = _Config(
            app,
            ws="none",
            interface="asgi3",
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_SECONDS,
        )
        self.state, self.sockets, self.parsers = ServerState(), sockets, parsers
        self._port = Port(config, self.state, sockets, parsers, valve, origins)
        self._may_accept = may_accept
        self._yielding: asyncio.TimerHandle | None = None

    async def serve(self, bound: socket.socket, certificate: Certificate | None = None) -> None:
        """Serve until cancelled."""
        tls = TlsPort(certificate) if certificate else None
        if tls and hasattr(socket, "TCP_DEFER_ACCEPT"):
            # Accept a socket only once its handshake has begun. Otherwise a storm's sockets are
            # all accepted while still silent, and their handshakes then come in a single turn.
            bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, TLS_SILENCE_SECONDS)
        loop = asyncio.get_running_loop()
        bound.setblocking(False)
        try:
            while True:
                loop.add_reader(bound, self._accept, bound, tls)
                date = formatdate(usegmt=True).encode()
                self.state.default_headers = [(b"date", date), (b"cache-control", b"no-store")]
                self.sockets.drop_overdue()
                await asyncio.sleep(1)
        finally:
            loop.remove_reader(bound)
            if self._yielding:
                self._yielding.cancel()

    def _accept(self, bound: socket.socket, tls: TlsPort | None) -> None:
        for _ in range(TLS_ACCEPTS_PER_TURN if tls else ACCEPTS_PER_TURN):
            if self._may_accept and not self._may_accept(False):
                self._yield_to_others(bound, tls, self._may_accept)
                return
            if not self._accept_one(bound, tls):
                return

    def _accept_one(self, bound: socket.socket, tls: TlsPort | None) -> bool:
        try:
            accepted, _ = bound.accept()
        except (BlockingIOError, ConnectionError):
            return False
        except OSError:  # We are out of files. `serve` listens again within a second.
            asyncio.get_running_loop().remove_reader(bound)
            return False
        self.sockets.add(HttpConnection(self._port, accepted, tls))
        return True

    def _yield_to_others(
        self, bound: socket.socket, tls: TlsPort | None, may_accept: MayAccept
    ) -> None:
        loop = asyncio.get_running_loop()

        def resume() -> None:
            self._yielding = None
            loop.add_reader(bound, self._accept, bound, tls)
            if may_accept(True):
                self._accept_one(bound, tls)

        loop.remove_reader(bound)
        self._yielding = self._yielding or loop.call_later(YIELD_SECONDS, resume)
