"""A listening port: uvicorn's HTTP protocol, with limits on slow and oversized requests.

An upgrade request runs through the app like any other. The handler finds an `Upgrade` in its
scope, and that takes the transport away from ASGI.
"""

import asyncio
import base64
import hashlib
import re
import resource
import socket
import ssl
from datetime import datetime
from email.utils import formatdate
from http import HTTPStatus
from typing import Any, Protocol
from urllib.parse import unquote

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from bridge.http.cors import Cors
from bridge.http.transport.frame_parser import ParserPool
from bridge.http.transport.http_sockets import IDLE_SECONDS, HttpSockets
from bridge.http.transport.websocket import WebSocket
from bridge.protocol.frames import encode
from bridge.protocol.rest import Body
from bridge.settings import KIB

PART_BYTES = 32 * KIB  # For a request's head, and again for its body.
PIPELINED_REQUESTS = 64
# Sockets that are accepted together go through each step together, and share their store calls.
# The rest of a storm waits in the kernel, so that those who are connected still get their turn.
ACCEPTS_PER_TURN = 32

_ACCEPT_SALT = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
_SCHEME_AND_HOST = re.compile(rb"\A(?:http|ws)s?://[^/?]*/?", re.IGNORECASE)
_NOBODY = asyncio.Protocol()
_RESERVED_FILES = 64
_SLICE_BYTES = 4 * KIB


class Certificate(Protocol):
    """The certificate to serve. Both fields change when it is renewed."""

    context: ssl.SSLContext | None
    expires_at: datetime


def file_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _response(status: int, headers: dict[str, str], body: bytes = b"") -> bytes:
    lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", *map(": ".join, headers.items())]
    return "\r\n".join([*lines, "", ""]).encode("latin-1") + body


class Upgrade:
    """A WebSocket request that waits for its answer."""

    def __init__(self, http: "_Http") -> None:
        self._http = http
        headers = dict(http.headers)
        self._key = headers.get(b"sec-websocket-key", b"")
        try:
            has_key = len(base64.b64decode(self._key, validate=True)) == 16
        except ValueError:
            has_key = False
        is_current = headers.get(b"sec-websocket-version") == b"13"
        self.is_well_formed = has_key and is_current and http.scope["method"] == "GET"
        self.is_answered = False

    @property
    def is_abandoned(self) -> bool:
        return self._http.transport.is_closing()

    def accept(self) -> WebSocket:
        """Answer 101. The socket's `start` must follow before control returns to the loop."""
        self.is_answered = True
        digest = hashlib.sha1(self._key + _ACCEPT_SALT, usedforsecurity=False).digest()
        headers = {"Upgrade": "websocket", "Connection": "Upgrade"}
        headers["Sec-WebSocket-Accept"] = base64.b64encode(digest).decode()
        self._http.transport.write(_response(101, headers))
        return self._http.hand_over()

    def refuse(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        self.is_answered = True
        self._http.refuse(status, message, headers or {})


class _Http(HttpToolsProtocol):
    def __init__(
        self, listener: "Listener", accepted: socket.socket, tls: ssl.SSLContext | None
    ) -> None:
        super().__init__(listener.config, listener.state, {})
        self._opening = self.loop.create_task(self._open(accepted, tls))
        self._listener = listener
        self._running: RequestResponseCycle | None = None
        self._part_bytes = 0
        self._is_in_request = self._is_in_body = self._is_upgrading = self._is_refused = False

    async def _open(self, accepted: socket.socket, tls: ssl.SSLContext | None) -> None:
        try:
            await self.loop.connect_accepted_socket(lambda: self, accepted, ssl=tls)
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
        if self.scheme == "https" or self._is_in_request or self._is_upgrading or self._is_refused:
            return False
        if self._owes_response:
            self.cycle.keep_alive = False
        return self._owes_response

    @property
    def _owes_response(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def data_received(self, data: bytes) -> None:
        # In slices, since uvicorn would take in a header, a body or a pipeline of any length.
        for start in range(0, len(data), _SLICE_BYTES):
            if self._is_refused:
                break
            if self._is_upgrading:
                self.refuse(400, "frames must wait for the upgrade's answer", {})
                break
            piece = data[start : start + _SLICE_BYTES]
            self._part_bytes += len(piece)
            self._parse(piece)
            if self._part_bytes > PART_BYTES:
                status, part = (413, "body") if self._is_in_body else (431, "head")
                self.refuse(status, f"the request's {part} is too large", {})
            elif len(self.pipeline) > PIPELINED_REQUESTS:
                self.refuse(429, "too many requests are waiting on this connection", {})

    def _parse(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserError:
                self.refuse(400, "the request is not valid HTTP", {})
                return
            except httptools.HttpParserUpgrade as upgrade:
                if self._should_upgrade():
                    self.handle_websocket_upgrade()
                    return
                if self.scope["method"] == "CONNECT":
                    self.refuse(400, "this server is not a proxy", {})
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
        cors = self._listener.cors.headers(self.headers).items()
        encoded = [(name.encode(), value.encode("latin-1")) for name, value in cors]
        self.cycle.default_headers = self.cycle.default_headers + encoded

    def on_message_complete(self) -> None:
        self._is_in_body, self._part_bytes = False, 0
        if not self.parser.should_upgrade():
            self._is_in_request = False
            super().on_message_complete()
            if not self._owes_response:
                self._listener.sockets.set_idle(self)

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
        if self._owes_response:
            self._listener.sockets.restart_request(self)  # The next one of a pipeline.
        elif not self._is_in_request:
            self._listener.sockets.set_idle(self)
        super().on_response_complete()

    def refuse(self, status: int, message: str, headers: dict[str, str]) -> None:
        if self._is_refused or self.transport.is_closing():
            return
        self._is_refused = True
        if not (self._is_in_body and self.cycle and self.cycle.response_started):
            body = encode(Body(code=status, message=message, data=None))
            headers = headers | self._listener.cors.headers(self.headers or [])
            headers |= {"Content-Type": "application/json", "Content-Length": str(len(body))}
            headers["Connection"] = "close"
            is_head = self._is_in_request and self.parser.get_method() == b"HEAD"
            self.transport.write(_response(status, headers, b"" if is_head else body))
        # Not closed at once: with unread input that is a reset, which can destroy the answer.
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
            self.refuse(400, "an upgrade must wait for earlier responses", {})
        else:
            task = self.loop.create_task(self._run_upgrade())
            self.tasks.add(task)
            task.add_done_callback(self.tasks.discard)

    async def _run_upgrade(self) -> None:
        upgrade = Upgrade(self)
        path, _, query = self.url.partition(b"?")
        scope: Any = self.scope | {
            "type": "websocket",
            "scheme": "wss" if self.scheme == "https" else "ws",
            "path": unquote(path.decode("latin-1")),
            "raw_path": path,
            "query_string": query,
            "extensions": {"bridge.upgrade": upgrade},
        }
        del scope["method"]

        async def receive() -> Any:
            return {"type": "websocket.connect"}

        async def send(_event: Any) -> None:
            """Only a route that does not exist sends anything."""

        try:
            await self.app(scope, receive, send)
        finally:
            if not upgrade.is_answered:
                upgrade.refuse(404, "no WebSocket is served here")

    def hand_over(self) -> WebSocket:
        self.connections.discard(self)
        self._listener.sockets.forget(self)
        self._unset_keepalive_if_required()
        self.parser = None  # type: ignore[assignment]
        # uvloop would keep our `data_received`, and so all of us, for a protocol that has none.
        self.transport.set_protocol(_NOBODY)
        return WebSocket(self.transport, self._listener.parsers)


class Listener:
    def __init__(
        self,
        app: Any,
        upgraded: set[Any],
        sockets: HttpSockets | None = None,
        cors: Cors | None = None,
    ) -> None:
        """`upgraded` is whatever holds one file for each socket that has left HTTP.

        The ports of one process share `sockets`, because they share its limit on open files.
        """
        self.config = uvicorn.Config(
            app,
            ws="none",
            interface="asgi3",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_SECONDS,
        )
        self.state = ServerState()
        self.parsers = ParserPool()
        self.sockets = sockets or HttpSockets()
        self.cors = cors or Cors(())
        self._upgraded = upgraded
        self._spare_files = file_limit() - _RESERVED_FILES

    async def serve(self, bound: socket.socket, tls: Certificate | None = None) -> None:
        """Serve until cancelled."""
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

    def count_sockets(self) -> int:
        return len(self._upgraded) + len(self.state.connections)

    def _accept(self, bound: socket.socket, tls: Certificate | None) -> None:
        for _ in range(ACCEPTS_PER_TURN):
            try:
                accepted, _ = bound.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # Out of files. `serve` listens again within a second.
                asyncio.get_running_loop().remove_reader(bound)
                return
            self.sockets.add(_Http(self, accepted, tls.context if tls else None))
            self.sockets.drop_beyond(max(1, self._spare_files - len(self._upgraded)))
