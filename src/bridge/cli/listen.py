"""`bridge listen`: an endpoint that prints what it sees, until it is interrupted."""

import argparse

from bridge.cli.shared.client_options import add_json_flag

add_arguments = add_json_flag


def run(arguments: argparse.Namespace) -> int:
    from bridge.cli.parts.listen_report import listen
    from bridge.cli.shared.client_run import run_command

    return run_command(listen(arguments.json))
