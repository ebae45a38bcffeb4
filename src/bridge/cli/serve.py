"""`bridge serve`: runs a production instance."""

import argparse
import signal

from bridge.cli.shared.server_options import add_settings, one_line_errors, read_settings

add_arguments = add_settings


def run(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Later, SIGHUP reloads the TLS certificate.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Once the instance serves, it starts a drain.
    with one_line_errors():
        settings = read_settings(arguments)
        settings.require_production()

        import asyncio

        from bridge.server.instance import Instance
        from bridge.server.process import run_until_signalled
        from bridge.store.production import open_stores

        instance = Instance(settings)

        async def serve() -> None:
            async with open_stores(settings) as stores, instance.running(stores):
                await asyncio.Event().wait()

        run_until_signalled(settings, serve)
    return 0
