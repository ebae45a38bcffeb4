"""Serving the main port. Nothing here changes the process, so a test can run it too."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from bridge.actors.supervisor import Supervisor
from bridge.http.app import create_app
from bridge.http.auth import AccessControl
from bridge.http.transport.http_sockets import HttpSockets
from bridge.http.transport.listener import Listener, MayAccept
from bridge.http.transport.parser_pool import ParserPool
from bridge.http.transport.tls_transport import Certificate
from bridge.logs import log
from bridge.server.ports import listen, url_of


@asynccontextmanager
async def serving(
    supervisor: Supervisor,
    bound: socket.socket,
    tls: Certificate | None = None,
    may_accept: MayAccept | None = None,
) -> AsyncIterator[Listener]:
    """Listen once the actors are ready. Leaving shuts them down and closes the port."""
    settings = supervisor.settings
    urls = [url_of(bound, "https" if tls else "http"), f"http://localhost:{bound.getsockname()[1]}"]
    access = AccessControl(supervisor, [settings.public_url] if settings.public_url else urls)
    sockets = HttpSockets(supervisor.connections)
    shared = sockets, ParserPool(settings.instance_read_bytes), supervisor.valve
    app = create_app(supervisor, access)
    listener = Listener(app, *shared, settings.allowed_origins, may_accept)
    try:
        await supervisor.wait_until_subscribed()
        listen(bound, "port")
        supervisor.supervise("main_port", partial(listener.serve, bound, tls))
        yield listener
    finally:
        log.info("bridge.stopping", connections=len(supervisor.connections))
        await supervisor.shut_down()
        bound.close()
        sockets.drop_beyond(0)
        access.failures.end_window()
