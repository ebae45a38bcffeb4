"""The parent of the workers. It holds the ports and serves the operations port, but no endpoint."""

import asyncio
import signal
from functools import partial

from bridge import logs
from bridge.actors.connection.valve import Valve
from bridge.actors.restarts import CrashHistory, keep_running
from bridge.http.ops.app import create_ops_app
from bridge.http.transport.http_sockets import HttpSockets
from bridge.http.transport.listener import Listener
from bridge.http.transport.parser_pool import ParserPool
from bridge.server.fleet import Identity
from bridge.server.gc_tuning import shorten_pauses
from bridge.server.instance import Server, announce
from bridge.server.ports import bind, listen, url_of
from bridge.server.process import on_signal, run_until_signalled
from bridge.server.workers.pool import Pool
from bridge.server.workers.sizing import share_of
from bridge.settings import Settings
from bridge.store.production import open_stores


def run_workers(settings: Settings) -> None:
    """Raises `BadSetting`, `StoreUnavailable` or `WorkerFailed` if the instance cannot start."""
    # The parent tries all that a worker does to start, so that a mistake is reported only once.
    main = bind(settings, "host", settings.port)
    url = Server(share_of(settings, 1), main).url
    ops = bind(settings, "ops_host", settings.ops_port)
    identity = Identity.new(ops)
    pool = Pool(settings, identity, main)
    logs.share_output(pool.loads.file)

    async def serve_ops() -> None:
        await pool.any_started.wait()
        on_signal(signal.SIGUSR1, pool.drain)
        app = create_ops_app(pool, settings.ops_host)
        listener = Listener(app, HttpSockets(()), ParserPool(0), Valve())
        await keep_running("ops_port", partial(listener.serve, ops), CrashHistory())

    async def serve() -> None:
        on_signal(signal.SIGHUP, partial(pool.send_signal, signal.SIGHUP))
        async with open_stores(settings):
            pass
        shorten_pauses()
        listen(ops, "ops_port")
        helpers = [asyncio.create_task(each()) for each in (serve_ops, announce_start)]
        try:
            await pool.run()
        finally:
            for task in helpers:
                task.cancel()

    async def announce_start() -> None:
        await pool.all_started.wait()
        announce(settings, identity, url, url_of(ops), workers=pool.size)

    run_until_signalled(settings, serve)
