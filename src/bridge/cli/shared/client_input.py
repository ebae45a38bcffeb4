"""The message that `call` and `send` are given, checked before anything connects."""

import argparse
import json
import os
import sys
from typing import NoReturn

from bridge.cli import EXIT_USAGE, CommandError
from bridge.protocol.rules import MAX_FRAME_BYTES, is_message_id, is_method


def read_message(arguments: argparse.Namespace) -> tuple[str, bytes]:
    """The method, and the payload as it was written."""
    method = arguments.method.strip()
    if not is_method(method):
        _refuse("METHOD is a lower-case letter, then up to 127 of a-z, 0-9, '.', '_' and '-'")
    if arguments.message_id is not None and not is_message_id(arguments.message_id):
        _refuse("--message-id must be a hyphenated version 4 UUID")
    if arguments.payload == "-":
        data = sys.stdin.buffer.read(MAX_FRAME_BYTES + 1) if sys.stdin else b""
    else:
        data = os.fsencode(arguments.payload)
    if len(data) > MAX_FRAME_BYTES:
        _refuse(f"JSON exceeds the frame limit of {MAX_FRAME_BYTES} bytes")
    return method, _checked(data)


def _checked(data: bytes) -> bytes:
    example = """such as '{"text": "hello"}'"""
    try:
        text = data.decode(json.detect_encoding(data)).strip()  # PowerShell writes UTF-16.
        value = json.loads(text, parse_int=str, parse_constant=_refuse_constant)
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


def _refuse_constant(name: str) -> NoReturn:
    _refuse(f"JSON has no {name}")


def _refuse(why: str) -> NoReturn:
    raise CommandError(why, EXIT_USAGE) from None
