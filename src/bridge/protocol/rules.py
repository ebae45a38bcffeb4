"""The protocol's fixed names and limits, and the forms of its identifiers."""

import re
import time

PROTOCOL_VERSIONS = (1,)
API_PATH = "/api/v1/endpoints"
CONNECT_PATH = f"{API_PATH}/connect"
SESSION_COOKIE = "monkeycode_ai_session"

MAX_FRAME_BYTES = 262_144
MAX_DEVICE_NAME = 255
MAX_PROFILE_TEXT = 128
MAX_ALIAS = 128
# This limit includes revoked endpoints, which are never deleted. One REST response lists them all.
MAX_STORED_ENDPOINTS = 1000
PLATFORMS = ("macos", "windows", "linux", "ios", "android")

# Each rate limit admits a burst of this many seconds' worth.
BURST_SECONDS = 2.0
# A connection is closed once it has been rate limited for ABUSE_SECONDS with no gap of
# CALM_SECONDS between two refusals.
CALM_SECONDS = 1.0
ABUSE_SECONDS = 5.0

_HEX = "[0-9a-fA-F]"
is_uuid = re.compile(rf"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}").fullmatch
is_method = re.compile(r"[a-z][a-z0-9._-]{0,127}").fullmatch

_HEX_AS_ZERO = bytes.maketrans(b"123456789abcdefABCDEF", b"0" * 21)
_unstorable = re.compile("[\0\ud800-\udfff]").search


def are_message_ids(texts: list[str]) -> bool:
    """Tell whether all are version 4 UUIDs. This is several times as fast as a regex each."""
    joined = ",".join([*texts, ""]).encode("ascii", "replace")
    return (
        joined.translate(_HEX_AS_ZERO) == b"00000000-0000-0000-0000-000000000000," * len(texts)
        and not joined[14::37].strip(b"4")
        and not joined[19::37].strip(b"89abAB")
    )


def is_message_id(text: str) -> bool:
    return are_message_ids([text])


def is_text(value: object, limit: int) -> bool:
    """Tell whether this is a string of at most `limit` characters that a database can hold."""
    return isinstance(value, str) and len(value) <= limit and not _unstorable(value)


def text_rule(limit: int) -> str:
    return f"must be a string of at most {limit} characters, without NUL or lone surrogates"


def unix_ms() -> int:
    return time.time_ns() // 1_000_000
