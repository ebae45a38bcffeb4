"""What can go wrong. The library puts neither a payload nor a cookie into any of these."""

import os
import ssl
from collections.abc import Sequence
from typing import Self

from bridge.protocol.frames import EndpointView, Problem


class BridgeError(Exception):
    """`code` is for programs and `message` for people."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code, self.message = str(code), message

    def __str__(self) -> str:
        return f"{self.message} ({self.code})"


class Misconfigured(BridgeError):
    """The URL, the cookie, the CA or the stored machine id cannot be used."""

    def __init__(self, message: str) -> None:
        super().__init__("misconfigured", message)


class NotDelivered(BridgeError):
    """This message certainly did not reach its target, so sending it again repeats nothing."""

    def __init__(self, problem: Problem, message_id: str) -> None:
        super().__init__(problem.code, problem.message)
        self.message_id = message_id
        self.retryable = problem.retryable
        self.retry_after = None if problem.retry_after_ms is None else problem.retry_after_ms / 1000


class OutcomeUnknown(BridgeError):
    """The request went out and no response came. The target may or may not have acted on it."""

    def __init__(self, why: str, message_id: str) -> None:
        super().__init__("outcome_unknown", f"{why}; the target may have acted on the message")
        self.message_id = message_id


class RemoteError(BridgeError):
    """The target answered with a failure. Raised in a request handler, it becomes that answer."""


class Stopped(BridgeError):
    """The agent will not connect again."""

    def __init__(self, code: str, message: str, close_code: int | None = None) -> None:
        super().__init__(code, message)
        self.close_code = close_code


class Unreachable(BridgeError):
    """The bridge cannot be used just now. `retry_after` is how long it asked us to stay away."""

    def __init__(self, message: str, code: str = "unreachable", retry_after: float = 0) -> None:
        super().__init__(code, message)
        self.retry_after = retry_after

    @classmethod
    def because_of(cls, error: BaseException) -> Self:
        """Quotes only the system and TLS: a library's own text may quote a header."""
        reason = f"the connection failed ({type(error).__name__}); check BRIDGE_URL and its scheme"
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, ssl.SSLCertVerificationError):
                reason = f"its certificate is not trusted: {cause.verify_message}"
                reason += "; name a private CA in BRIDGE_CA_FILE"
                break
            if isinstance(cause, ssl.SSLError) and cause.errno == ssl.SSL_ERROR_SSL:
                reason = f"TLS failed: {cause.reason}"
                break
            if isinstance(cause, TimeoutError):
                reason = "no answer in time"
                break
            if isinstance(cause, OSError) and cause.errno and not isinstance(cause, ssl.SSLError):
                reason = os.strerror(cause.errno) if cause.errno > 0 else str(cause.strerror)
            cause = cause.__cause__ or cause.__context__
        return cls(f"cannot reach the bridge: {reason}")


class ApiError(BridgeError):
    """The management API refused a call."""

    def __init__(self, code: str, message: str, status: int) -> None:
        super().__init__(code, message)
        self.status = status


class UnknownTarget(BridgeError):
    """A name fits no endpoint, or fits all of `candidates`."""

    def __init__(self, name: str, candidates: Sequence[EndpointView]) -> None:
        if candidates:
            super().__init__("ambiguous_target", f"{name!r} fits {len(candidates)} endpoints")
        else:
            super().__init__("unknown_target", f"no endpoint has the name or machine id {name!r}")
        self.candidates = candidates
