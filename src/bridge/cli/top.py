"""`bridge top`: shows the deepest mailboxes of one or more instances, live in a terminal."""

import argparse
import os

from bridge.cli import EXIT_FAILURE, EXIT_USAGE, CommandError
from bridge.settings import SECONDS, Settings, variable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "urls",
        metavar="URL",
        nargs="*",
        help="an operations port: a URL, host:port, host or port "
        f"(default: BRIDGE_OPS_PORT or {Settings.ops_port}, on this machine)",
    )
    parser.add_argument("--once", action="store_true", help="print the table once and exit")
    parser.add_argument(
        "--sort",
        metavar="COLUMN",
        help="depth (default), bytes, oldest_age, high_water, processed or refused",
    )
    parser.add_argument("--kind", help="only connection, directory, router or pubsub actors")
    parser.add_argument("--user", metavar="ID", help="only this user; the start of an id will do")
    parser.add_argument("--limit", metavar="N", help="most rows (default: 50)")
    parser.add_argument(
        "--interval", metavar="SECONDS", type=float, default=1, help="between updates (default: 1)"
    )


def run(arguments: argparse.Namespace) -> int:
    from bridge.cli.parts.top_screen import OpsPort, watch
    from bridge.http.ops.actor_report import BadQuery, Query

    if not SECONDS.holds(arguments.interval):
        raise CommandError(f"--interval {SECONDS.rule}", EXIT_USAGE)
    try:
        query = Query.from_text({n: getattr(arguments, n) or "" for n in Query.__struct_fields__})
    except BadQuery as error:
        raise CommandError(f"--{error}", EXIT_USAGE) from None
    texts = arguments.urls or [os.environ.get(variable("ops_port")) or str(Settings.ops_port)]
    try:
        ports = list(dict.fromkeys(map(OpsPort.from_text, texts)))
    except ValueError:
        rule = "name an operations port like http://10.0.0.5:9464, 10.0.0.5 or 9464"
        raise CommandError(rule, EXIT_USAGE) from None
    is_complete = watch(ports, query, None if arguments.once else arguments.interval)
    return 0 if is_complete else EXIT_FAILURE
