"""What the endpoint commands print. No text from another device can steer the terminal."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime

import msgspec

from bridge.client import EndpointView, printable
from bridge.protocol.rest import ManagedEndpoint

# In valid JSON these can only stand between values.
_LAYOUT = re.compile(r"[\t\r\n] *")
_NOT_PLAIN_ASCII = re.compile(r"[^ -~]+")


def one_line(raw: bytes) -> str:
    """JSON with its numbers, keys and escapes as they were written."""
    return printable(_LAYOUT.sub("", raw.decode(errors="replace")))


def indented(raw: bytes) -> str:
    with suppress(ValueError, RecursionError):  # msgspec cannot lay out a lone surrogate.
        return "\n".join(map(printable, msgspec.json.format(raw).decode().split("\n")))
    return one_line(raw)


def print_json(value: object) -> None:
    """One line of ASCII, which is the same JSON in every locale."""
    line = one_line(msgspec.json.encode(value))
    print(_NOT_PLAIN_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], line), flush=True)


def print_table(rows: Iterable[Sequence[str]]) -> None:
    """Never cut or wrapped, so that an id can be copied and a row can be searched for."""
    from rich.cells import cell_len

    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (c + " " * (width - cell_len(c)) for c, width in zip(row, widths, strict=True))
        print("  ".join(padded).rstrip())


def presence(view: EndpointView) -> str:
    if isinstance(view, ManagedEndpoint) and view.status == "revoked":
        return "revoked"
    return "online" if view.online else "offline"


def local_time(unix_ms: int | None) -> str:
    return "never" if unix_ms is None else f"{datetime.fromtimestamp(unix_ms / 1000):%F %T}"
