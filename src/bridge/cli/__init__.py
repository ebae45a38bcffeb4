"""The `bridge` command.

Each command is a module with `add_arguments(parser)` and `run(arguments) -> int`. Only the chosen
one is imported, and it imports what is slow inside `run`, so that `--help` answers at once.
"""

import argparse
import sys
from importlib import import_module

COMMANDS = {
    "dev": "run a bridge on this machine, with nothing else installed",
    "serve": "run a production instance, on PostgreSQL and Redis",
    "migrate": "bring the database schema up to date",
}

EXIT_FAILURE = 1
EXIT_USAGE = 2
EXIT_INTERRUPTED = 130


class CommandError(Exception):
    """Ends a command with one line on standard error."""

    def __init__(self, message: str, status: int = EXIT_FAILURE) -> None:
        super().__init__(message)
        self.status = status


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="bridge", description="The relay between one MonkeyCode user's endpoints."
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if sys.argv[1:2] == [name]:
            module = import_module(f"bridge.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    arguments = parser.parse_args()
    try:
        return int(arguments.run(arguments))
    except CommandError as error:
        print(f"bridge: {error}", file=sys.stderr)
        return error.status
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
