"""`bridge admin`: looks at the fleet and its users through the stores, and drains an instance."""

import argparse

from bridge.cli import EXIT_USAGE, CommandError
from bridge.cli.shared.server_options import add_settings, one_line_errors, read_settings
from bridge.protocol.rules import is_uuid

LONGEST_TRACE = 3600

ACTIONS = {
    "instances": "list every live instance",
    "user": "show a user's endpoints, where they are connected, and their last closes",
    "trace": "follow a user's connects, closes and messages on all instances",
    "drain": "make an instance refuse new connections, and close its own slowly",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    parsers = {n: actions.add_parser(n, help=text, description=text) for n, text in ACTIONS.items()}
    parsers["user"].add_argument("user", metavar="ID", help="MonkeyCode's id of the user")
    parsers["trace"].add_argument("--user", metavar="ID", required=True, help="the user's id")
    parsers["trace"].add_argument(
        "--seconds", type=float, default=300, help="end after this long (default: 300)"
    )
    parsers["drain"].add_argument("instance", metavar="INSTANCE", help="a name, or its start")
    for action in parsers.values():
        action.add_argument("--json", action="store_true", help="print JSON, for scripts")
        add_settings(action)


def run(arguments: argparse.Namespace) -> int:
    if "user" in arguments:
        arguments.user = arguments.user.strip().lower()
        if not is_uuid(arguments.user):
            raise CommandError("a user's id is a UUID, as in MonkeyCode's users table", EXIT_USAGE)
    if "seconds" in arguments and not 0 < arguments.seconds <= LONGEST_TRACE:
        raise CommandError(f"--seconds must be above 0 and at most {LONGEST_TRACE}", EXIT_USAGE)

    import asyncio

    from bridge.cli.parts import admin_output
    from bridge.server.admin import Admin, CannotDo

    async def act(admin: Admin) -> None:
        with admin.connected():
            await getattr(admin_output, arguments.action)(admin, arguments)

    with one_line_errors():
        settings = read_settings(arguments)
        settings.require("redis_url", *(["database_url"] if arguments.action == "user" else []))
        try:
            asyncio.run(act(Admin(settings)))
        except CannotDo as refusal:
            raise CommandError(str(refusal)) from None
    return 0
