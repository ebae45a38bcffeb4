"""`bridge serve`: runs a production instance."""

import argparse
import signal
from contextlib import closing
from dataclasses import replace

from bridge.cli import CommandError
from bridge.cli.shared.server_options import (
    add_settings,
    one_line_errors,
    read_settings,
    unknown_variables,
)
from bridge.settings import Settings

add_arguments = add_settings


def run(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Later, SIGHUP reloads the TLS certificate.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Once the instance serves, it starts a drain.
    with one_line_errors():
        settings = read_settings(arguments)
        _warn_of_unknown_variables(settings)  # One may be why a required setting is missing.
        settings.require_production()

        from bridge.server.workers.sizing import worker_count

        settings = replace(settings, workers=worker_count(settings))
        if settings.workers == 1:
            _run_one_process(settings)
        else:
            _run_workers(settings)
    return 0


def _warn_of_unknown_variables(settings: Settings) -> None:
    if unknown := list(unknown_variables()):
        import structlog

        from bridge import logs

        with closing(logs.configure(settings.log_level)):
            log = structlog.get_logger()  # `logs.log` would stay bound to this short-lived writer.
            for name, advice in unknown:
                log.warning("settings.unknown_variable", variable=name, advice=advice)


def _run_one_process(settings: Settings) -> None:
    import asyncio

    from bridge.server.instance import Instance
    from bridge.server.process import run_until_signalled
    from bridge.store.production import open_stores

    instance = Instance(settings)

    async def serve() -> None:
        async with open_stores(settings) as stores, instance.running(stores):
            await asyncio.Event().wait()

    run_until_signalled(settings, serve)


def _run_workers(settings: Settings) -> None:
    from bridge.server.workers.parent import run_workers
    from bridge.server.workers.pool import WorkerFailed

    try:
        run_workers(settings)
    except WorkerFailed as error:
        raise CommandError(str(error)) from None
