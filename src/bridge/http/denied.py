"""Refusing an HTTP request or an upgrade."""

from http import HTTPStatus

from litestar.exceptions import HTTPException, InternalServerException

from bridge.actors.runtime import NoAnswer
from bridge.logs import log_crash
from bridge.protocol.rest import CODE_ENDPOINT_LIMIT, CODE_NOT_FOUND
from bridge.store.errors import StoreUnavailable

# The `code` in a response's body is the HTTP status, except for these.
BODY_CODES = {404: CODE_NOT_FOUND, 409: CODE_ENDPOINT_LIMIT}


class Denied(Exception):
    """An HTTP refusal. Its text never quotes the request."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers or {}


def unavailable(why: str = "the service is unavailable") -> Denied:
    return Denied(503, why, {"Retry-After": "1"})


def as_denied(error: Exception, crash_event: str) -> Denied:
    """The answer to a handler's exception. Our own faults get 503, so that the client retries."""
    if isinstance(error, Denied):
        return error
    if isinstance(error, HTTPException) and (status := error.status_code) < 500:
        return Denied(status, HTTPStatus(status).phrase.lower(), error.headers)
    # Litestar raises `InternalServerException` when a client leaves in the middle of its body.
    if not isinstance(error, StoreUnavailable | NoAnswer | InternalServerException):
        log_crash(crash_event, error)
    return unavailable()
