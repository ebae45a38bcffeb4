"""What a close code or a refused upgrade means: `Stopped` is final, `Unreachable` is retried."""

from typing import Any

import msgspec
from websockets.http11 import Response

from bridge.client.errors import Stopped, Unreachable
from bridge.protocol import problems
from bridge.protocol.codes import FINAL_CLOSE_CODES, CloseCode, ErrorCode
from bridge.protocol.frames import Problem
from bridge.protocol.rest import Body

LONGEST_RETRY_AFTER = 300

_FINAL_REASONS: dict[int, tuple[str, str]] = {
    CloseCode.NORMAL: ("closed", "the bridge closed the connection"),
    CloseCode.REPLACED: ("replaced", "a newer connection has taken over this machine id"),
    CloseCode.REVOKED: (problems.REVOKED.code, problems.REVOKED.message),
    CloseCode.SESSION_ENDED: (problems.UNAUTHORIZED.code, problems.UNAUTHORIZED.message),
}


def after_close(code: int, error: Problem | None) -> Stopped | Unreachable:
    """`error` is the error frame that came directly before the close, if there was one."""
    if code not in FINAL_CLOSE_CODES:
        return Unreachable(f"the connection to the bridge ended with close code {code}")
    if error:
        return Stopped(error.code, error.message, code)
    fault = "protocol_violation", f"the bridge closed the connection with code {code}"
    return Stopped(*_FINAL_REASONS.get(code, fault), code)


def after_refusal(response: Response, has_been_online: bool) -> Stopped | Unreachable:
    """Interpret the HTTP response that refused an upgrade.

    Once the agent has been online its URL is known to be right, so an answer that is not the
    bridge's comes from something in between, such as a reverse proxy that is reloading.
    """
    status = response.status_code
    if status == 401:
        return Stopped(ErrorCode.UNAUTHORIZED, "the cookie is not that of a valid login session")
    if status == 403 and (not has_been_online or _is_from_bridge(response)):
        return Stopped("forbidden", "the bridge forbids this connection; it may require TLS")
    if status not in (408, 429) and status < 500 and not has_been_online:
        return Stopped("not_a_bridge", f"BRIDGE_URL leads to no bridge: HTTP status {status}")
    retry_after = "".join(response.headers.get_all("Retry-After")[:1])
    why = f"the connection was turned away with HTTP status {status}"
    return try_later(why, status, retry_after)


def try_later(why: str, status: int, retry_after: str) -> Unreachable:
    """The error for an HTTP status that may pass. `retry_after` is that header's value."""
    wait = min(float(retry_after), LONGEST_RETRY_AFTER) if retry_after.isdecimal() else 0
    code = ErrorCode.RATE_LIMITED if status == 429 else ErrorCode.SERVICE_UNAVAILABLE
    return Unreachable(why, code, wait)


def _is_from_bridge(response: Response) -> bool:
    try:
        return msgspec.json.decode(response.body, type=Body[Any]).code == response.status_code
    except (ValueError, RecursionError):
        return False
