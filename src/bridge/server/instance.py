"""One running instance: its two ports and its actors, from start to shutdown."""

import os
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from functools import partial

from bridge import __version__
from bridge.actors.supervisor import Supervisor
from bridge.http.ops.app import create_ops_app
from bridge.http.ops.source import OwnProcess
from bridge.http.transport.http_sockets import HttpSockets
from bridge.http.transport.listener import Listener, MayAccept
from bridge.http.transport.parser_pool import ParserPool
from bridge.logs import log
from bridge.server.fleet import Identity, keep_reporting
from bridge.server.gc_tuning import release_memory, reuse_large_buffers, shorten_pauses
from bridge.server.main_port import serving
from bridge.server.ports import bind, listen, url_of
from bridge.server.process import connections_allowed, on_signal, raise_file_limit
from bridge.server.tls import ServedCertificate
from bridge.settings import BadSetting, Settings
from bridge.store import Stores


class Server:
    """The main port and the actors of one process, which is a whole instance or one worker.

    It checks what it can at once, so that a bad setting is not found after waiting for a store.
    """

    # These exist once it runs.
    supervisor: Supervisor
    sockets: HttpSockets
    parsers: ParserPool

    def __init__(self, settings: Settings, main: socket.socket) -> None:
        allowed = connections_allowed(raise_file_limit())
        if settings.max_connections > allowed:
            rule = f"exceeds the {allowed} that the file limit allows in each process"
            raise BadSetting("max_connections", rule)
        self._settings = replace(settings, max_connections=settings.max_connections or allowed)
        self._tls = ServedCertificate(settings) if settings.tls_cert else None
        self._main = main
        self.url = url_of(main, "https" if self._tls else "http")

    @asynccontextmanager
    async def running(
        self, stores: Stores, identity: Identity, may_accept: MayAccept | None = None
    ) -> AsyncIterator[OwnProcess]:
        self.supervisor = supervisor = Supervisor(self._settings, stores)
        supervisor.journal.place = {"instance": identity.instance, "worker": identity.worker}
        if self._tls:
            on_signal(signal.SIGHUP, self._tls.reload_requested.set)
            supervisor.supervise("tls_reload", self._tls.watch)
        async with serving(supervisor, self._main, self._tls, may_accept) as listener:
            self.sockets, self.parsers = listener.sockets, listener.parsers
            shorten_pauses()
            reuse_large_buffers()
            supervisor.supervise("memory_release", partial(release_memory, self.sockets))
            on_signal(signal.SIGUSR1, supervisor.start_drain)
            if stores.admin:
                # A worker asks its parent, which also drains the workers that it starts later.
                drain = supervisor.start_drain if identity.worker is None else _drain_parent
                report = partial(keep_reporting, stores.admin, identity, supervisor, drain)
                supervisor.supervise("fleet_reports", report)
            yield OwnProcess(supervisor, self._tls)


def _drain_parent() -> None:
    os.kill(os.getppid(), signal.SIGUSR1)


class Instance:
    """An instance in one process, which serves the operations port as well."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._server = Server(settings, bind(settings, "host", settings.port))
        self._ops = bind(settings, "ops_host", settings.ops_port)
        self.url = self._server.url

    @asynccontextmanager
    async def running(self, stores: Stores) -> AsyncIterator[None]:
        server, identity = self._server, Identity.new(self._ops)
        with closing(self._ops):
            async with server.running(stores, identity) as figures:
                app = create_ops_app(figures, self._settings.ops_host)
                ops = Listener(app, server.sockets, server.parsers, server.supervisor.valve)
                listen(self._ops, "ops_port")
                server.supervisor.supervise("ops_port", partial(ops.serve, self._ops))
                announce(self._settings, identity, self.url, url_of(self._ops))
                yield


def announce(
    settings: Settings, identity: Identity, url: str, ops_url: str, workers: int = 1
) -> None:
    facts = {"instance": identity.instance, "version": __version__, "workers": workers}
    log.info("bridge.started", url=url, ops_url=ops_url, **facts)
    if not (settings.tls_cert or settings.trusted_proxies or settings.allow_insecure_loopback):
        advice = "set BRIDGE_TLS_CERT and BRIDGE_TLS_KEY, or BRIDGE_TRUSTED_PROXIES"
        log.warning("bridge.refuses_everyone", advice=advice)
