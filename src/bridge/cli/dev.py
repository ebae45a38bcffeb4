"""`bridge dev`: runs a bridge on loopback, with SQLite and memory as its stores."""

import argparse
import os
import signal
from pathlib import Path

from bridge.cli.shared.server_options import (
    ALL_SETTINGS,
    add_settings,
    one_line_errors,
    read_settings,
)
from bridge.settings import PRODUCTION_ONLY


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data-dir",
        metavar="DIR",
        type=Path,
        help="where endpoints and the cookie are kept (default: your user data folder)",
    )
    parser.add_argument("--ops-port", metavar="N", help="the operations port (default: a free one)")
    add_settings(parser, set(ALL_SETTINGS) - PRODUCTION_ONLY)


def run(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Once the instance serves, it starts a drain.
    if not any(map(os.isatty, (0, 1, 2))):  # In a terminal, SIGHUP means that it was closed.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    import asyncio

    import platformdirs

    from bridge.cli.parts.echo import echoing
    from bridge.server.instance import Instance
    from bridge.server.process import run_until_signalled
    from bridge.store.local.stores import open_stores

    folder = arguments.data_dir or platformdirs.user_data_path("monkeycode-bridge") / "dev"
    folder = folder.expanduser()
    with one_line_errors(), open_stores(folder) as (stores, cookie):
        settings = read_settings(arguments, allow_insecure_loopback="on", ops_port="0")
        instance = Instance(settings)

        async def serve() -> None:
            async with instance.running(stores), echoing(instance.url, cookie, folder) as call:
                print(f"export BRIDGE_URL={instance.url}")
                print(f"export BRIDGE_COOKIE={cookie}\n{call}", flush=True)
                await asyncio.Event().wait()

        run_until_signalled(settings, serve)
    return 0
