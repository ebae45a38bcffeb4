"""The control frames, which pass between an endpoint and the bridge itself."""

import msgspec
from msgspec import Struct

from bridge.protocol.codes import ErrorCode
from bridge.protocol.rules import MAX_ALIAS, MAX_DEVICE_NAME, MAX_FRAME_BYTES, MAX_PROFILE_TEXT

encode = msgspec.json.Encoder().encode


class Profile(Struct, frozen=True, gc=False):
    device_name: str
    platform: str
    os_version: str
    arch: str
    client_version: str


class Hello(Struct, frozen=True, tag="hello"):
    protocol_versions: list[int]
    machine_id: str
    profile: Profile


class Heartbeat(Struct, frozen=True):
    interval_ms: int
    timeout_ms: int


class Limits(Struct, frozen=True, omit_defaults=True):
    """Rates are per second."""

    max_frame_bytes: int
    max_endpoints: int
    endpoint_message_rate: float | None = None
    endpoint_byte_rate: float | None = None
    user_message_rate: float | None = None
    user_byte_rate: float | None = None
    burst_seconds: float | None = None
    queue_messages: int | None = None
    queue_bytes: int | None = None


class Welcome(Struct, frozen=True, tag="welcome"):
    protocol_version: int
    server_time: int
    heartbeat: Heartbeat
    limits: Limits


class EndpointView(Struct, frozen=True, gc=False):
    machine_id: str
    device_name: str
    platform: str
    os_version: str
    arch: str
    client_version: str
    alias: str | None
    display_name: str
    protocol_version: int
    online: bool
    last_seen_at: int | None


class Snapshot(Struct, frozen=True, tag="directory.snapshot"):
    endpoints: list[EndpointView]


class Problem(Struct, frozen=True, omit_defaults=True):
    code: str
    message: str
    retryable: bool
    retry_after_ms: int | None = None


class ErrorFrame(Struct, frozen=True, omit_defaults=True, tag="error"):
    error: Problem
    reply_to: str | None = None


class Rejected(Exception):
    """Input that the bridge refuses. The text names a field and a rule, never a value."""

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(message)
        self.problem = Problem(code, message, retryable=False)


def invalid(field: str, rule: str) -> Rejected:
    return Rejected(ErrorCode.INVALID_MESSAGE, f"{field} {rule}")


def _most_endpoints_in_a_snapshot() -> int:
    # No character takes more room in JSON than a control character, which takes six bytes.
    name, text, alias = ("\1" * size for size in (MAX_DEVICE_NAME, MAX_PROFILE_TEXT, MAX_ALIAS))
    widest = EndpointView("0" * 36, name, "windows", text, text, text, alias, name, 1, False, 2**53)
    return (MAX_FRAME_BYTES - len(encode(Snapshot([])))) // (len(encode(widest)) + 1)


MOST_ENDPOINTS = _most_endpoints_in_a_snapshot()
