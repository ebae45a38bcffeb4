"""One socket's HTTP: uvicorn's protocol, with limits on slow and oversized requests.

An upgrade request runs through the app like any other. The handler finds the `HttpConnection` in
its scope and answers through that, which takes the transport away from ASGI.
"""

import asyncio
import base64
import hashlib
import re
import socket
from collections.abc import Collection
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import unquote

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from bridge.actors.connection.valve import Valve
from bridge.http.cors import cors_headers
from bridge.http.transport.http_sockets import HttpSockets
from bridge.http.transport.parser_pool import ParserPool
from bridge.http.transport.tls_transport import TlsPort, TlsTransport
from bridge.http.transport.websocket import WebSocket
from bridge.protocol.frames import encode
from bridge.protocol.rest import Body
from bridge.settings import KIB

PART_BYTES = 32 * KIB  # The limit on a request's head, and also on its body.
PIPELINED_REQUESTS = 64

_ACCEPT_SALT = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
_SCHEME_AND_HOST = re.compile(rb"\A(?:http|ws)s?://[^/?]*/?", re.IGNORECASE)
_NO_PROTOCOL = asyncio.Protocol()
_SLICE_BYTES = 4 * KIB


class Port(NamedTuple):
    """What the connections of one listening port share."""

    config: uvicorn.Config
    state: ServerState
    sockets: HttpSockets
    parsers: ParserPool
    valve: Valve
    allowed_origins: Collection[str]


def _response(status: int, headers: dict[str, str], body: bytes = b"") -> bytes:
    lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", *map(": ".join, headers.items())]
    return "\r\n".join([*lines, "", ""]).encode("latin-1") + body


class HttpConnection(HttpToolsProtocol):
    """One socket, from its accept until it closes or becomes a WebSocket."""

    def __init__(self, port: Port, accepted: socket.socket, tls: TlsPort | None) -> None:
        super().__init__(port.config, port.state, {})
        self.access_log = False
        self._opening = self.loop.create_task(self._open(accepted, tls))
        self._port = port
        self._running: RequestResponseCycle | None = None
        self._part_bytes = 0
        self._is_in_request = self._is_in_body = self._is_upgrading = False
        self._is_finished = False  # It has been refused or upgraded, and takes no more requests.

    async def _open(self, accepted: socket.socket, tls: TlsPort | None) -> None:
        protocol = TlsTransport(tls, self) if tls else self
        try:
            await self.loop.connect_accepted_socket(lambda: protocol, accepted)
        except OSError:
            self._port.sockets.forget(self)

    def drop(self) -> None:
        self._opening.cancel()
        if self.transport:
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._port.sockets.forget(self)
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
        self._port.sockets.begin_request(self)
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
        cors = cors_headers(self.headers, self._port.allowed_origins).items()
        encoded = [(name.encode(), value.encode("latin-1")) for name, value in cors]
        self.cycle.default_headers = self.cycle.default_headers + encoded

    def on_message_complete(self) -> None:
        self._is_in_body, self._part_bytes = False, 0
        if not self.parser.should_upgrade():
            self._is_in_request = False
            super().on_message_complete()
            if not self._owes_response:
                self._port.sockets.end_request(self)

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
            self._port.sockets.end_request(self, has_another=self._owes_response)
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
            headers = (headers or {}) | cors_headers(self.headers or [], self._port.allowed_origins)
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
        self._port.sockets.forget(self)
        self._unset_keepalive_if_required()
        self.parser = None  # type: ignore[assignment]
        # The WebSocket has no `data_received`, so uvloop would keep ours, and this object with it.
        self.transport.set_protocol(_NO_PROTOCOL)
        return WebSocket(self.transport, self._port.parsers, self._port.valve)
