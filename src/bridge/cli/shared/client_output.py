"""What the endpoint commands print. Text from other devices is always escaped."""

import asyncio
import json
import os
import re
import sys
import unicodedata
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing, suppress
from datetime import datetime

import msgspec

from bridge.client import EndpointView, printable
from bridge.protocol.rest import ManagedEndpoint

# In valid JSON these can only appear between values.
_LAYOUT = re.compile(r"[\t\r\n] *")
_NOT_PLAIN_ASCII = re.compile(r"[^ -~]+")


def one_line(raw: bytes) -> str:
    """Put JSON on one line, keeping its numbers, keys and escapes as they were written."""
    return printable(_LAYOUT.sub("", raw.decode(errors="replace")))


def indented(raw: bytes) -> str:
    with suppress(ValueError, RecursionError):  # msgspec cannot format a lone surrogate.
        return "\n".join(map(printable, msgspec.json.format(raw).decode().split("\n")))
    return one_line(raw)


def print_json(value: object) -> None:
    print(_ascii_line(msgspec.json.encode(value)), flush=True)


async def print_json_lines(values: AsyncGenerator[bytes, None]) -> None:
    """Write from a thread, so that a full pipe slows the stream but keeps the connection alive."""
    async with aclosing(values):
        async for raw in values:
            await asyncio.to_thread(_write_line, _ascii_line(raw))


def _write_line(line: str) -> None:
    # With `sys.stdout`, a blocked thread would still hold its lock while Python exits.
    data = f"{line}\n".encode()
    while data and sys.stdout:
        data = data[os.write(sys.stdout.fileno(), data) :]


def _ascii_line(raw: bytes) -> str:
    """One line of ASCII reads as the same JSON in every locale."""
    return _NOT_PLAIN_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], one_line(raw))


def _width(text: str) -> int:
    """Its width in a terminal. rich has this too, but would double the size of a client install."""
    spacing = (each for each in text if unicodedata.category(each) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(each) in "WF" else 1 for each in spacing)


def print_table(rows: Iterable[Sequence[str]]) -> None:
    """Cells are never cut or wrapped, so that an id can be copied and a row can be searched for."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (c + " " * (width - _width(c)) for c, width in zip(row, widths, strict=True))
        print("  ".join(padded).rstrip())


def presence(view: EndpointView) -> str:
    if isinstance(view, ManagedEndpoint) and view.status == "revoked":
        return "revoked"
    return "online" if view.online else "offline"


def details(endpoint: ManagedEndpoint) -> dict[str, str]:
    return {
        "Name": endpoint.display_name,
        "Machine id": endpoint.machine_id,
        "Status": presence(endpoint),
        "Alias": endpoint.alias or "-",
        "Device name": endpoint.device_name,
        "Platform": endpoint.platform,
        "System": f"{endpoint.os_version} {endpoint.arch}",
        "Client": f"{endpoint.client_version}, protocol {endpoint.protocol_version}",
        "Last seen": "now" if endpoint.online else _local_time(endpoint.last_seen_at),
        "Created": _local_time(endpoint.created_at),
        "Updated": _local_time(endpoint.updated_at),
    }


def _local_time(unix_ms: int | None) -> str:
    return "never" if unix_ms is None else f"{datetime.fromtimestamp(unix_ms / 1000):%F %T}"
