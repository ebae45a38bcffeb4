"""The `bridge` command.

Each command is a module with `add_arguments(parser)` and `run(arguments) -> int`. Only the chosen
one is imported, and it does its slow imports inside `run`, so that `--help` answers at once.
"""

import os
import sys
from importlib import import_module

from bridge import __version__
from bridge.cli.shared.parser import Parser
from bridge.installed import NEEDS_SERVER, has_server

COMMANDS = {
    "dev": "run a bridge on this machine, with nothing else installed",
    "serve": "run a production instance, on PostgreSQL and Redis",
    "migrate": "bring the database schema up to date",
    "check": "validate the settings and the stores, and say what to fix",
    "top": "show the deepest mailboxes of one or more instances",
    "admin": "look into a ticket: instances, a user, a live trace; or drain an instance",
    "endpoints": "list, show, rename, revoke and restore your endpoints",
    "call": "send a request to an endpoint and print its response",
    "send": "send an event to an endpoint",
    "listen": "print directory changes and incoming messages",
    "probe": "make a round trip between two endpoints, for a monitor",
}
_SERVER_COMMANDS = "dev", "serve", "migrate", "check", "top", "admin"

EXIT_FAILURE = 1
EXIT_USAGE = 2
EXIT_LOGIN = 3
EXIT_NO_TARGET = 4
EXIT_NOT_DELIVERED = 5
EXIT_OUTCOME_UNKNOWN = 6
EXIT_REMOTE_ERROR = 7
EXIT_UNREACHABLE = 8
EXIT_ENDPOINT_REFUSED = 9
EXIT_INTERRUPTED = 130
EXIT_CLOSED_PIPE = 141


class CommandError(Exception):
    """Ends a command with one line on standard error."""

    def __init__(self, message: str, status: int = EXIT_FAILURE) -> None:
        super().__init__(message)
        self.status = status


def main() -> int:
    parser = Parser(prog="bridge", description="The relay between one MonkeyCode user's endpoints.")
    parser.add_argument("--version", action="version", version=f"bridge {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if sys.argv[1:2] == [name]:
            if name in _SERVER_COMMANDS and not has_server():
                parser.exit(EXIT_FAILURE, f"bridge: `bridge {name}` {NEEDS_SERVER}\n")
            module = import_module(f"bridge.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    arguments = parser.parse()
    try:
        status = int(arguments.run(arguments))
        print(end="", flush=True)  # Flush here, where a closed pipe can still be caught.
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes once more as it exits.
        return EXIT_CLOSED_PIPE
    except CommandError as error:
        print(f"bridge: {error}", file=sys.stderr)
        return error.status
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
