"""One running instance: its two ports and its actors, from start to shutdown."""

import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

from bridge.actors.supervisor import Supervisor
from bridge.http.app import VERSION, create_app
from bridge.http.auth import AccessControl
from bridge.http.ops.app import create_ops_app
from bridge.http.transport.http_sockets import HttpSockets
from bridge.http.transport.listener import Listener
from bridge.http.transport.parser_pool import ParserPool
from bridge.logs import log
from bridge.server.gc_tuning import release_memory, reuse_large_buffers, shorten_pauses
from bridge.server.ports import bind, url_of
from bridge.server.process import connections_allowed, on_signal, raise_file_limit
from bridge.server.tls import ServedCertificate
from bridge.settings import BadSetting, Settings
from bridge.store import Stores


class Instance:
    """Checks what it can at once, so that a bad setting is not found after waiting for a store."""

    def __init__(self, settings: Settings) -> None:
        allowed = connections_allowed(raise_file_limit())
        if settings.max_connections > allowed:
            raise BadSetting("max_connections", f"exceeds the {allowed} that the file limit allows")
        self._settings = replace(settings, max_connections=settings.max_connections or allowed)
        self._tls = ServedCertificate(settings) if settings.tls_cert else None
        self._main = bind(settings, "host", settings.port)
        self._ops = bind(settings, "ops_host", settings.ops_port)
        self.url = url_of(self._main, "https" if self._tls else "http")
        self.ops_url = url_of(self._ops)

    @asynccontextmanager
    async def running(self, stores: Stores) -> AsyncIterator[None]:
        settings = self._settings
        supervisor = Supervisor(settings, stores)
        urls = [self.url, f"http://localhost:{self._main.getsockname()[1]}"]
        access = AccessControl(supervisor, [settings.public_url] if settings.public_url else urls)
        sockets = HttpSockets(supervisor.connections)
        shared = sockets, ParserPool(settings.instance_read_bytes), supervisor.valve
        main = Listener(create_app(supervisor, access), *shared, settings.allowed_origins)
        ops = Listener(create_ops_app(supervisor, self._tls), *shared)
        try:
            if self._tls:
                on_signal(signal.SIGHUP, self._tls.reload_requested.set)
                supervisor.supervise("tls_reload", self._tls.watch)
            await supervisor.subscription.was_ready.wait()
            for bound, name in (self._main, "port"), (self._ops, "ops_port"):
                try:
                    bound.listen(65_535)  # The system lowers it to what it allows.
                except OSError as error:
                    raise BadSetting(name, f"cannot be opened: {error.strerror}") from None
            supervisor.supervise("main_port", partial(main.serve, self._main, self._tls))
            supervisor.supervise("ops_port", partial(ops.serve, self._ops))
            shorten_pauses()
            reuse_large_buffers()
            supervisor.supervise("memory_release", partial(release_memory, sockets))
            on_signal(signal.SIGUSR1, supervisor.start_drain)
            log.info("bridge.started", url=self.url, ops_url=self.ops_url, version=VERSION)
            if not (self._tls or settings.trusted_proxies or settings.allow_insecure_loopback):
                advice = "set BRIDGE_TLS_CERT and BRIDGE_TLS_KEY, or BRIDGE_TRUSTED_PROXIES"
                log.warning("bridge.refuses_everyone", advice=advice)
            yield
        finally:
            log.info("bridge.stopping", connections=len(supervisor.connections))
            await supervisor.shut_down()
            self._main.close()
            self._ops.close()
            sockets.drop_beyond(0)
            access.summarise_failures()
