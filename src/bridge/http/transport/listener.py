"""A listening port: uvicorn's HTTP protocol, with limits on slow and oversized requests.

An upgrade request runs through the app like any other. The handler finds the `HttpConnection` in
its scope and answers through that, which takes the transport away from ASGI.
"""

import asyncio
import base64
import hashlib
import re
import socket
from collections.abc import Callable, Collection
from email.utils import formatdate
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from bridge.actors.connection.valve import Valve
from bridge.http.cors import cors_headers
from bridge.http.transport.http_sockets import IDLE_SECONDS, HttpSockets
from bridge.http.transport.parser_pool import ParserPool
from bridge.http.transport.tls_transport import Certificate, TlsPort, TlsTransport
from bridge.http.transport.websocket import WebSocket
from bridge.protocol.frames import encode
from bridge.protocol.rest import Body
from bridge.settings import KIB

PART_BYTES = 32 * KIB  # The limit on a request's head, and also on its body.
PIPELINED_REQUESTS = 64
# Sockets that are accepted together share their store calls. Any others wait in the kernel for
# the next turn of the event loop, so that a reconnect storm does not hold up open connections.
ACCEPTS_PER_TURN = 32
TLS_ACCEPTS_PER_TURN = 4  # A TLS handshake takes about ten times as long as the rest.
TLS_SILENCE_SECONDS = 3  # A socket that stays silent is accepted after this long.
YIELD_SECONDS = 0.005  # How long a worker leaves a new socket to the workers that have fewer.

_ACCEPT_SALT = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
_SCHEME_AND_HOST = re.compile(rb"\A(?:http|ws)s?://[^/?]*/?", re.IGNORECASE)
_NO_PROTOCOL = asyncio.Protocol()
_SLICE_BYTES = 4 * KIB

# Whether this process should take the next socket, given whether it has just left it to others.
MayAccept = Callable[[bool], bool]


def _response(status: int, headers: dict[str, str], body: bytes = b"") -> bytes:
    lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", *map(": ".join, headers.items())]
    return "\r\n".join([*lines, "", ""]).encode("latin-1") + body


class _Config(uvicorn.Config):
    def configure_logging(self) -> None:
        """uvicorn would change its loggers, which in a test belong to the program under test."""


class HttpConnection(HttpToolsProtocol):
    """One socket, from its accept until it closes or becomes a WebSocket."""

    def __init__(self, listener: "Listener", accepted: socket.socket, tls: TlsPort | None) -> None:
        super().__init__(listener.config, listener.state, {})
        self.access_log = False
        self._opening = self.loop.create_task(self._open(accepted, tls))
        self._listener = listener
        self._running: RequestResponseCycle | None = None
        self._part_bytes = 0
        self._is_in_request = self._is_in_body = self._is_upgrading = False
        self._is_finished = False  # It has been refused or upgraded, and takes no more requests.

    async def _open(self, accepted: socket.socket, tls: TlsPort | None) -> None:
        protocol = TlsTransport(tls, self) if tls else self
        try:
            await self.loop.connect_accepted_socket(lambda: protocol, accepted)
        except OSError:
            self._listener.sockets.forget(self)

    def drop(self) -> None:
        self._opening.cancel()
        if self.transport:
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._listener.sockets.forget(self)
        self._abandon_requests()
        super().connection_lost(exc)

    def eof_received(self) -> bool:  # type: ignore[override]
        """Stay open to answer a client that closed its half after the request, as `nc` does."""
        if self.scheme == "https" or self._is_in_request or self._is_upgrading or self._is_finished:
            return False
        if self._owes_response:
            self.cycle.keep_alive = False
        return self._owes_response

    @property
    def _owes_response(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def data_received(self, data: bytes) -> None:
        # uvicorn limits no header, body or pipeline, so we check the limits after each slice.
        for start in range(0, len(data), _SLICE_BYTES):
            if self._is_finished:
                break
            if self._is_upgrading:
                self.refuse(400, "frames must wait for the upgrade's answer")
                break
            piece = data[start : start + _SLICE_BYTES]
            self._part_bytes += len(piece)
            self._parse(piece)
            if self._part_bytes > PART_BYTES:
                status, part = (413, "body") if self._is_in_body else (431, "head")
                self.refuse(status, f"the request's {part} is too large")
            elif len(self.pipeline) > PIPELINED_REQUESTS:
                self.refuse(429, "too many requests are waiting on this connection")

    def _parse(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserError:
                self.refuse(400, "the request is not valid HTTP")
                return
            except httptools.HttpParserUpgrade as upgrade:
                if self._should_upgrade():
                    self.handle_websocket_upgrade()
                    return
                if self.scope["method"] == "CONNECT":
                    self.refuse(400, "this server is not a proxy")
                    return
                # An offer of another protocol, such as Java's `h2c`, is declined by ignoring it.
                # The parser would skip that request's body, so it reads the request again.
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn.

    def _head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)
        fields = (b"%b: %b" % field for field in self.headers if field[0] != b"upgrade")
        return b"\r\n".join([start, *fields, b"", b""])

    def on_message_begin(self) -> None:
        self._is_in_request = True
        self._listener.sockets.begin_request(self)
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        # uvicorn would add a chunked body's trailers to the headers, which a proxy has checked.
        if not self._is_in_body:
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._is_in_body, self._part_bytes = True, 0
        self.url = _SCHEME_AND_HOST.sub(b"/", self.url)
        if self.parser.should_upgrade():
            self.scope["method"] = self.parser.get_method().decode()
            return
        if self.parser.get_http_version() == "1.0":
            self.expect_100_continue = False  # That version has no interim responses.
        super().on_headers_complete()
        cors = cors_headers(self.headers, self._listener.allowed_origins).items()
        encoded = [(name.encode(), value.encode("latin-1")) for name, value in cors]
        self.cycle.default_headers = self.cycle.default_headers + encoded

    def on_message_complete(self) -> None:
        self._is_in_body, self._part_bytes = False, 0
        if not self.parser.should_upgrade():
            self._is_in_request = False
            super().on_message_complete()
            if not self._owes_response:
                self._listener.sockets.end_request(self)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        super()._start_asgi_task(cycle, app)

    def _abandon_requests(self) -> None:
        """uvicorn tells only the last request of a pipeline that its client has gone."""
        self.pipeline.clear()
        if self._running:
            self._running.disconnected = True
            self._running.message_event.set()

    def on_response_complete(self) -> None:
        if self._owes_response or not self._is_in_request:
            self._listener.sockets.end_request(self, has_another=self._owes_response)
        super().on_response_complete()

    @property
    def can_answer(self) -> bool:
        return not self._is_finished and not self.transport.is_closing()

    def refuse(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        if not self.can_answer:
            return
        self._is_finished = True
        if not (self._is_in_body and self.cycle and self.cycle.response_started):
            body = encode(Body(code=status, message=message, data=None))
            headers = (headers or {}) | cors_headers(
                self.headers or [], self._listener.allowed_origins
            )
            headers |= {"Content-Type": "application/json", "Content-Length": str(len(body))}
            headers["Connection"] = "close"
            is_head = self._is_in_request and self.parser.get_method() == b"HEAD"
            self.transport.write(_response(status, headers, b"" if is_head else body))
        # Closing at once with unread input would reset the socket, and could destroy the answer.
        self.loop.call_later(1, self.transport.abort)
        self._abandon_requests()
        if self.transport.can_write_eof():
            self.transport.write_eof()

    def _should_upgrade(self) -> bool:
        offers = b",".join(value for name, value in self.headers if name == b"upgrade")
        return b"websocket" in map(bytes.strip, offers.lower().split(b","))

    def handle_websocket_upgrade(self) -> None:
        self._is_upgrading = True
        if self._owes_response:
            self.refuse(400, "an upgrade must wait for earlier responses")
        else:
            task = self.loop.create_task(self._run_upgrade())
            self.tasks.add(task)
            task.add_done_callback(self.tasks.discard)

    async def _run_upgrade(self) -> None:
        path, _, query = self.url.partition(b"?")
        scope: Any = self.scope | {
            "type": "websocket",
            "scheme": "wss" if self.scheme == "https" else "ws",
            "path": unquote(path.decode("latin-1")),
            "raw_path": path,
            "query_string": query,
            "extensions": {"bridge.connection": self},
        }
        del scope["method"]

        async def receive() -> Any:
            return {"type": "websocket.connect"}

        async def send(_event: Any) -> None:
            """Litestar sends only the close for an unknown path, which gets 404 below."""

        try:
            await self.app(scope, receive, send)
        finally:
            self.refuse(404, "no WebSocket is served here")  # Unless the handler has answered.

    def _websocket_key(self) -> bytes:
        return dict(self.headers).get(b"sec-websocket-key", b"")

    def is_valid_upgrade(self) -> bool:
        try:
            key = base64.b64decode(self._websocket_key(), validate=True)
        except ValueError:
            return False
        version = dict(self.headers).get(b"sec-websocket-version")
        return len(key) == 16 and version == b"13" and self.scope["method"] == "GET"

    def accept_upgrade(self) -> WebSocket:
        """Answer 101. The socket's `start` must follow before control returns to the loop."""
        self._is_finished = True
        digest = hashlib.sha1(self._websocket_key() + _ACCEPT_SALT, usedforsecurity=False).digest()
        headers = {"Upgrade": "websocket", "Connection": "Upgrade"}
        headers["Sec-WebSocket-Accept"] = base64.b64encode(digest).decode()
        self.transport.write(_response(101, headers))
        self.connections.discard(self)
        self._listener.sockets.forget(self)
        self._unset_keepalive_if_required()
        self.parser = None  # type: ignore[assignment]
        # The WebSocket has no `data_received`, so uvloop would keep ours, and this object with it.
        self.transport.set_protocol(_NO_PROTOCOL)
        return WebSocket(self.transport, self._listener.parsers, self._listener.valve)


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
        self.config = _Config(
            app,
            ws="none",
            interface="asgi3",
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_SECONDS,
        )
        self.state = ServerState()
        self.parsers, self.valve = parsers, valve
        self.sockets, self.allowed_origins = sockets, origins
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
        self.sockets.add(HttpConnection(self, accepted, tls))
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
