"""Endpoints as people name them, and other people's text as a terminal may show it."""

import re
import unicodedata
from collections.abc import Iterable
from typing import TypeVar

from bridge.client.errors import UnknownTarget
from bridge.protocol.frames import EndpointView

View = TypeVar("View", bound=EndpointView)

# C0 and C1 controls, bidi controls, line separators and lone surrogates.
_UNSAFE = re.compile(r"[\0-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line that cannot steer a terminal: control characters become JSON escapes."""
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def find_endpoint(endpoints: Iterable[View], name: str) -> View:
    """The one endpoint with this machine id, or else this display name or start of an id.

    Raises `UnknownTarget`. It never guesses: a name that also begins another's id is ambiguous.
    """
    endpoints, wanted = list(endpoints), _folded(name)
    found = [each for each in endpoints if each.machine_id == wanted] or [
        each
        for each in endpoints
        if wanted and (_folded(each.display_name) == wanted or each.machine_id.startswith(wanted))
    ]
    if len(found) != 1:
        raise UnknownTarget(name, found)
    return found[0]


def _folded(name: str) -> str:
    """Without the differences of case, width, composition and spacing, and as a table shows it."""
    return " ".join(unicodedata.normalize("NFKC", printable(name.strip())).casefold().split())
