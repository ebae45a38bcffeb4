"""Finds an endpoint by name, and makes text from other devices safe to print."""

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
    """Replace control characters with JSON escapes, so that the text cannot control a terminal."""
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def find_endpoint(endpoints: Iterable[View], name: str) -> View:
    """Return the one endpoint with this machine id, or else this display name or id prefix.

    Raises `UnknownTarget`. A name that is also a prefix of another endpoint's id is ambiguous.
    """
    endpoints, wanted = list(endpoints), _fold(name)
    found = [each for each in endpoints if each.machine_id == wanted] or [
        each
        for each in endpoints
        if wanted and (_fold(each.display_name) == wanted or each.machine_id.startswith(wanted))
    ]
    if len(found) != 1:
        raise UnknownTarget(name, found)
    return found[0]


def _fold(name: str) -> str:
    """Remove differences of case, Unicode form and spacing, and escape the name as tables do."""
    return " ".join(unicodedata.normalize("NFKC", printable(name.strip())).casefold().split())
