"""`bridge migrate`: applies the database migrations, as `bridge serve` does when it starts."""

import argparse

from bridge.cli import EXIT_INTERRUPTED
from bridge.cli.shared.server_options import add_settings, one_line_errors, read_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, ["database_url", "log_level"])


def run(arguments: argparse.Namespace) -> int:
    from bridge.server.process import run_until_signalled
    from bridge.store.production import migrate

    status = EXIT_INTERRUPTED

    async def apply() -> None:
        nonlocal status
        applied = ", ".join(map(str, await migrate(settings)))
        print(f"Applied migration {applied}." if applied else "The schema is up to date.")
        status = 0

    with one_line_errors():
        settings = read_settings(arguments)
        settings.require("database_url")
        run_until_signalled(settings, apply)
    return status
