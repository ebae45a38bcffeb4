"""`bridge probe`: makes a round trip between two endpoints, and exits by the result."""

import argparse

from bridge.cli import CommandError
from bridge.cli.shared.client_options import add_json_flag, seconds

LONGEST_NAME = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=seconds,
        default=10.0,
        help="for the whole probe, connecting and closing included (default: 10)",
    )
    parser.add_argument(
        "--name",
        type=name,
        default="probe",
        help="each name has its own two endpoints; give one to each monitor (default: probe)",
    )
    add_json_flag(parser)


def name(text: str) -> str:
    text = text.strip().lower()
    if not (0 < len(text) <= LONGEST_NAME and text.isprintable()):
        raise argparse.ArgumentTypeError(f"must be 1 to {LONGEST_NAME} printable characters")
    return text


def run(arguments: argparse.Namespace) -> int:
    from bridge.cli.parts.round_trip import Probe
    from bridge.cli.shared.client_output import print_json
    from bridge.cli.shared.client_run import run_command

    probe = Probe(arguments.name, arguments.timeout)
    result = probe.result
    try:
        run_command(probe.run())
    except CommandError as error:
        if not arguments.json:
            raise
        result.exit_code, result.message = error.status, str(error)
    else:
        result.ok = True
        result.message = (
            f"connected in {result.connect_ms} ms, round trip in {result.round_trip_ms} ms"
        )
    if arguments.json:
        print_json(result)
    else:
        print(f"ok: {result.message}")
    return result.exit_code
