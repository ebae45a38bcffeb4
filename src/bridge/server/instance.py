"""One running instance: its process, its two ports and its node, from start to shutdown."""

import asyncio
import resource
import signal
import socket
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import replace
from typing import Any

import uvloop

from bridge import logs
from bridge.actors.supervisor import Node
from bridge.http.app import VERSION, create_app
from bridge.http.auth import Gate
from bridge.http.cors import Cors
from bridge.http.ops.app import create_ops_app
from bridge.http.transport.http_sockets import HttpSockets
from bridge.http.transport.listener import Listener, file_limit
from bridge.logs import log
from bridge.server.gc_tuning import release_memory, shorten_pauses
from bridge.server.tls import ServedCertificate
from bridge.settings import BadSetting, Settings
from bridge.store import Stores


def run_until_signalled(settings: Settings, main: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Run `main` on uvloop. The first SIGTERM or SIGINT cancels it, as does a SIGHUP that
    would otherwise kill the process.
    """
    stop_signals = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        stop_signals.append(signal.SIGHUP)

    async def supervise() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.create_task(main())
        loop.set_exception_handler(logs.log_loop_error)
        for number in stop_signals:
            loop.add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        with suppress(asyncio.CancelledError):
            await task

    with closing(logs.configure(settings.log_level)):
        uvloop.run(supervise())


def raise_file_limit() -> int:
    """Take what the hard limit allows. macOS calls it unlimited and refuses anything that high."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in hard, 1 << 20, 10_240:
        with suppress(ValueError, OSError):
            if soft < wanted < resource.RLIM_INFINITY % (1 << 64):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                break
    return file_limit()


def connections_allowed(files: int) -> int:
    """Some files stay free for the stores, REST, and sockets that have not upgraded yet."""
    return files - min(1024, files // 2)


def _bind(settings: Settings, host_setting: str, port_setting: str) -> socket.socket:
    host, port = getattr(settings, host_setting).strip("[]"), getattr(settings, port_setting)
    try:
        # IPv4 first: most clients mean that by `localhost`.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError):
        raise BadSetting(host_setting, "is not an address or a known name") from None
    bound = socket.socket(family)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except OSError as error:
        bound.close()
        raise BadSetting(
            port_setting, f"cannot be opened at {host}:{port}: {error.strerror}"
        ) from None
    return bound


def _url(bound: socket.socket, scheme: str = "http") -> str:
    host, port, *_ = bound.getsockname()
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _on_hangup(callback: Callable[[], None]) -> None:
    """Not the loop's own handler: closing the loop would make SIGHUP fatal again."""
    loop = asyncio.get_running_loop()
    signal.signal(signal.SIGHUP, lambda *_: loop.is_closed() or loop.call_soon_threadsafe(callback))


class Instance:
    """Checks what it can at once, so that a bad setting is not found after waiting for a store."""

    def __init__(self, settings: Settings) -> None:
        allowed = connections_allowed(raise_file_limit())
        if settings.max_connections > allowed:
            raise BadSetting("max_connections", f"exceeds the {allowed} that the file limit allows")
        self._settings = replace(settings, max_connections=settings.max_connections or allowed)
        self._tls = ServedCertificate(settings) if settings.tls_cert else None
        self._main = _bind(settings, "host", "port")
        self._ops = _bind(settings, "ops_host", "ops_port")
        self.url = _url(self._main, "https" if self._tls else "http")
        self.ops_url = _url(self._ops)

    @asynccontextmanager
    async def running(self, stores: Stores) -> AsyncIterator[None]:
        settings = self._settings
        node = Node(settings, stores)
        port = self._main.getsockname()[1]
        own_urls = [self.url, f"http://localhost:{port}"]
        gate = Gate(node, [settings.public_url] if settings.public_url else own_urls)
        sockets, cors = HttpSockets(), Cors(settings.allowed_origins)
        main = Listener(create_app(node, gate), node.connections, sockets, cors)
        ops = Listener(create_ops_app(node, self._tls), node.connections, sockets)
        try:
            if self._tls:
                _on_hangup(self._tls.request_reload)
                node.spawn(self._tls.watch())
            await node.first_subscribed.wait()
            for bound, name in (self._main, "port"), (self._ops, "ops_port"):
                try:
                    bound.listen(65_535)  # The system lowers it to what it allows.
                except OSError as error:
                    raise BadSetting(name, f"cannot be opened: {error.strerror}") from None
            node.spawn(main.serve(self._main, self._tls))
            node.spawn(ops.serve(self._ops))
            shorten_pauses()
            node.spawn(release_memory(lambda: len(node.connections) + len(main.state.connections)))
            log.info("bridge.started", url=self.url, ops_url=self.ops_url, version=VERSION)
            if not (self._tls or settings.trusted_proxies or settings.allow_insecure_loopback):
                advice = "set BRIDGE_TLS_CERT and BRIDGE_TLS_KEY, or BRIDGE_TRUSTED_PROXIES"
                log.warning("bridge.refuses_everyone", advice=advice)
            yield
        finally:
            log.info("bridge.stopping", connections=len(node.connections))
            await node.shut_down()
            gate.summarise_failures()
