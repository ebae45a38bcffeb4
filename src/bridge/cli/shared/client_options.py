"""Declares and checks the endpoint commands' arguments. `--help` loads this, so keep it quick."""

import argparse
import json
import os
import sys
from typing import NoReturn

from bridge.cli import EXIT_USAGE, CommandError
from bridge.protocol.rules import MAX_FRAME_BYTES, is_message_id, is_method

ENVIRONMENT = (
    "Reads BRIDGE_URL and BRIDGE_COOKIE, which `bridge dev` prints, or the cookie from "
    "BRIDGE_COOKIE_FILE; and BRIDGE_CA_FILE for a private CA."
)
TARGET = "a machine id, the start of one, or a display name"
LONGEST_TIMEOUT = 86_400


def add_json_flag(parser: argparse.ArgumentParser, default: object = False) -> None:
    parser.epilog = ENVIRONMENT
    parser.add_argument(
        "--json", action="store_true", default=default, help="print JSON, for scripts"
    )


def add_message(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help=TARGET)
    parser.add_argument("method", metavar="METHOD", type=str.strip, help="such as task.list")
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


def read_payload(arguments: argparse.Namespace) -> bytes:
    """Check the message's arguments before anything connects, and return the JSON as written."""
    if not is_method(arguments.method):
        _refuse("METHOD is a lower-case letter, then up to 127 of a-z, 0-9, '.', '_' and '-'")
    if arguments.message_id is not None and not is_message_id(arguments.message_id):
        _refuse("--message-id must be a hyphenated version 4 UUID")
    if arguments.payload == "-":
        data = sys.stdin.buffer.read(MAX_FRAME_BYTES + 1) if sys.stdin else b""
    else:
        data = os.fsencode(arguments.payload)
    if len(data) > MAX_FRAME_BYTES:
        _refuse(f"JSON exceeds the frame limit of {MAX_FRAME_BYTES} bytes")
    example = """such as '{"text": "hello"}'"""
    try:
        text = data.decode(json.detect_encoding(data)).strip()  # PowerShell writes UTF-16.
        value = json.loads(
            text, parse_int=str, parse_constant=lambda c: _refuse(f"JSON has no {c}")
        )
    except UnicodeDecodeError:
        _refuse("JSON must be UTF-8 text")
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        _refuse(f"JSON is not valid at {where}: {error.msg}; write an object {example}")
    except RecursionError:
        _refuse("JSON is nested too deeply; 500 levels always pass")
    if not isinstance(value, dict):
        _refuse(f"JSON must be an object, {example}")
    return text.encode()


def _refuse(why: str) -> NoReturn:
    raise CommandError(why, EXIT_USAGE) from None
