"""`bridge top`: shows the deepest mailboxes of one or more instances, live in a terminal."""

import argparse
from itertools import starmap

from bridge.cli import EXIT_FAILURE, EXIT_USAGE, CommandError
from bridge.cli.shared.server_options import add_settings, one_line_errors, read_settings
from bridge.settings import SECONDS, Settings, variable
from bridge.variables import read_variable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "urls",
        metavar="URL",
        nargs="*",
        help="an operations port: a URL, host:port, host or port "
        f"(default: BRIDGE_OPS_PORT or {Settings.ops_port}, on this machine)",
    )
    parser.add_argument("--all", action="store_true", help="every instance that Redis lists")
    parser.add_argument("--once", action="store_true", help="print the table once and exit")
    parser.add_argument(
        "--sort",
        metavar="COLUMN",
        help="depth (default), bytes, oldest_age, high_water, processed or refused",
    )
    parser.add_argument("--kind", help="only connection, directory, router or pubsub actors")
    parser.add_argument("--user", metavar="ID", help="only this user; the start of an id will do")
    parser.add_argument("--id", help="only this user or machine; the start of an id will do")
    parser.add_argument("--limit", metavar="N", help="most rows (default: 50)")
    parser.add_argument(
        "--interval", metavar="SECONDS", type=float, default=1, help="between updates (default: 1)"
    )
    add_settings(parser, ["redis_url", "redis_prefix"])


def run(arguments: argparse.Namespace) -> int:
    from bridge.cli.parts.top_screen import OpsPort, watch
    from bridge.http.ops.actor_report import BadQuery, Query

    if not SECONDS.holds(arguments.interval):
        raise CommandError(f"--interval {SECONDS.rule}", EXIT_USAGE)
    try:
        query = Query.from_text({n: getattr(arguments, n) or "" for n in Query.__struct_fields__})
    except BadQuery as error:
        raise CommandError(f"--{error}", EXIT_USAGE) from None
    texts, listed = arguments.urls, _ops_urls(arguments) if arguments.all else {}
    if not (texts or listed):
        with one_line_errors():
            texts = [read_variable(variable("ops_port")) or str(Settings.ops_port)]
    try:
        ports = [*map(OpsPort.from_text, texts), *starmap(OpsPort.of_instance, listed.items())]
    except ValueError:
        rule = "name an operations port like http://10.0.0.5:9464, 10.0.0.5 or 9464"
        raise CommandError(rule, EXIT_USAGE) from None
    interval = None if arguments.once else arguments.interval
    is_complete = watch(list(dict.fromkeys(ports)), query, interval)
    return 0 if is_complete else EXIT_FAILURE


def _ops_urls(arguments: argparse.Namespace) -> dict[str, str]:
    """Return the URL of each live instance's operations port, by the instance's name."""
    import asyncio

    from bridge.server.admin import Admin

    async def list_urls(settings: Settings) -> dict[str, str]:
        with Admin(settings).connected() as admin:
            return {view.instance: view.ops_url for view in await admin.instances()}

    with one_line_errors():
        settings = read_settings(arguments)
        settings.require("redis_url", why="is required for --all")
        if urls := asyncio.run(list_urls(settings)):
            return urls
    raise CommandError("no instance is running on this Redis with this prefix")
