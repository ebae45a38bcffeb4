"""Every error whose wording does not depend on the input."""

from bridge.protocol.codes import ErrorCode
from bridge.protocol.frames import Problem
from bridge.protocol.rules import MAX_STORED_ENDPOINTS

UNAUTHORIZED = Problem(ErrorCode.UNAUTHORIZED, "the login session has ended", False)
REVOKED = Problem(ErrorCode.ENDPOINT_REVOKED, "this endpoint is revoked", False)
ENDPOINT_LIMIT = Problem(
    ErrorCode.ENDPOINT_LIMIT_EXCEEDED, "the endpoint limit is reached; revoke one first", False
)
REGISTRY_FULL = Problem(
    ErrorCode.ENDPOINT_LIMIT_EXCEEDED,
    f"this user has registered {MAX_STORED_ENDPOINTS} machine ids; restore a revoked one",
    False,
)
LATE_HELLO = Problem(ErrorCode.INVALID_MESSAGE, "hello did not arrive in time", False)
# Unknown, revoked and other users' targets get the same answer, so that ids cannot be probed.
NO_SUCH_TARGET = Problem(ErrorCode.TARGET_UNAVAILABLE, "the target is unavailable", False)
TARGET_UNREACHABLE = Problem(
    ErrorCode.TARGET_UNAVAILABLE, "the target's instance is not listening", True
)
TARGET_OFFLINE = Problem(ErrorCode.TARGET_OFFLINE, "the target is offline", True)
TARGET_BUSY = Problem(ErrorCode.TARGET_BUSY, "the target's queue is full", True)
STALE_ROUTE = Problem(ErrorCode.STALE_ROUTE, "the target's connection changed on the way", True)
SERVICE_UNAVAILABLE = Problem(ErrorCode.SERVICE_UNAVAILABLE, "the service is unavailable", True)


def rate_limited(retry_after_ms: int) -> Problem:
    return Problem(ErrorCode.RATE_LIMITED, "over the message or byte rate", True, retry_after_ms)
