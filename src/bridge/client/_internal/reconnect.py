"""Whether to connect again, and when."""

import random
from dataclasses import dataclass
from typing import Any

import msgspec
from websockets.http11 import Response

from bridge.client.errors import Stopped, Unreachable
from bridge.protocol import problems
from bridge.protocol.codes import FINAL_CLOSE_CODES, CloseCode, ErrorCode
from bridge.protocol.frames import Problem
from bridge.protocol.rest import Body

Ending = Stopped | Unreachable

LONGEST_RETRY_AFTER = 300

_FINAL_REASONS: dict[int, tuple[str, str]] = {
    CloseCode.NORMAL: ("closed", "the bridge closed the connection"),
    CloseCode.REPLACED: ("replaced", "a newer connection has taken over this machine id"),
    CloseCode.REVOKED: (problems.REVOKED.code, problems.REVOKED.message),
    CloseCode.SESSION_ENDED: (problems.UNAUTHORIZED.code, problems.UNAUTHORIZED.message),
}


@dataclass(frozen=True)
class Backoff:
    """Seconds between attempts. They begin again at `first` after `reset_after` online."""

    first: float = 0.5
    longest: float = 30.0
    reset_after: float = 60.0

    def delay(self, failures: int) -> float:
        """Even at the longest they differ, so that a restart's clients never return in step."""
        least = min(self.first * 2 ** min(failures, 64), self.longest / 2)
        return random.uniform(least, 2 * least)


def after_close(code: int, last_words: Problem | None) -> Ending:
    if code not in FINAL_CLOSE_CODES:
        return Unreachable(f"the connection to the bridge ended with close code {code}")
    if last_words:
        return Stopped(last_words.code, last_words.message, code)
    fault = "protocol_violation", f"the bridge closed the connection with code {code}"
    return Stopped(*_FINAL_REASONS.get(code, fault), code)


def after_refusal(response: Response, has_been_online: bool) -> Ending:
    """For an upgrade that got this answer.

    Once the agent has been online its URL is known to be right, so an answer that is not the
    bridge's comes from something in between, such as an ingress that is reloading.
    """
    status = response.status_code
    if status == 401:
        return Stopped(ErrorCode.UNAUTHORIZED, "the cookie is not that of a valid login session")
    if status == 403 and (not has_been_online or _is_from_bridge(response)):
        return Stopped("forbidden", "the bridge forbids this connection; it may require TLS")
    if status not in (408, 429) and status < 500 and not has_been_online:
        return Stopped("not_a_bridge", f"BRIDGE_URL leads to no bridge: HTTP status {status}")
    retry_after = "".join(response.headers.get_all("Retry-After")[:1])
    wait = min(float(retry_after), LONGEST_RETRY_AFTER) if retry_after.isdecimal() else 0
    code = ErrorCode.RATE_LIMITED if status == 429 else ErrorCode.SERVICE_UNAVAILABLE
    return Unreachable(f"the connection was turned away with HTTP status {status}", code, wait)


def _is_from_bridge(response: Response) -> bool:
    try:
        return msgspec.json.decode(response.body, type=Body[Any]).code == response.status_code
    except (ValueError, RecursionError):
        return False
