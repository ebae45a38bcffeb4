"""The arguments that the endpoint commands share. `--help` loads this, so it stays light."""

import argparse

ENVIRONMENT = (
    "Reads BRIDGE_URL and BRIDGE_COOKIE, which `bridge dev` prints, "
    "and BRIDGE_CA_FILE for a private CA."
)
TARGET = "a machine id, the start of one, or a display name"
LONGEST_TIMEOUT = 86_400


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.epilog = ENVIRONMENT
    parser.add_argument(
        "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON, for scripts"
    )


def wants_json(arguments: argparse.Namespace) -> bool:
    return "json" in arguments


def add_message(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help=TARGET)
    parser.add_argument("method", metavar="METHOD", help="such as task.list")
    parser.add_argument(
        "payload",
        metavar="JSON",
        nargs="?",
        default="{}",
        help="an object, or - to read one from standard input (default: {})",
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=seconds,
        default=30.0,
        help="for the whole command, connecting included (default: 30)",
    )
    parser.add_argument(
        "--message-id", metavar="UUID", type=str.strip, help="reuse the id of an earlier attempt"
    )
    add_json_flag(parser)


def seconds(text: str) -> float:
    if not 0 < float(text) <= LONGEST_TIMEOUT:
        raise argparse.ArgumentTypeError(f"must be above 0 and at most {LONGEST_TIMEOUT}")
    return float(text)
