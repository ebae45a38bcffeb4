"""The library's exceptions. It never puts a payload or a cookie into one."""

from collections.abc import Sequence
from typing import Self

from bridge.network_errors import describe_network_error, untrusted_certificate
from bridge.protocol.frames import EndpointView, Problem


class BridgeError(Exception):
    """`code` is for programs and `message` for people."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code, self.message = str(code), message

    def __str__(self) -> str:
        return f"{self.message} ({self.code})"


class Misconfigured(BridgeError):
    """The URL, the cookie, the CA, the profile or the stored machine id cannot be used."""

    def __init__(self, message: str) -> None:
        super().__init__("misconfigured", message)


class NotDelivered(BridgeError):
    """This message certainly did not reach its target, so it is safe to send again."""

    def __init__(self, problem: Problem, message_id: str) -> None:
        super().__init__(problem.code, problem.message)
        self.message_id = message_id
        self.retryable = problem.retryable
        self.retry_after = None if problem.retry_after_ms is None else problem.retry_after_ms / 1000


class OutcomeUnknown(BridgeError):
    """The request was sent and no response came. The target may or may not have acted on it."""

    def __init__(self, why: str, message_id: str) -> None:
        super().__init__("outcome_unknown", f"{why}; the target may have acted on the message")
        self.message_id = message_id


class RemoteError(BridgeError):
    """The target answered with a failure. Raise this in a handler to answer with one."""


class StreamBroken(BridgeError):
    """A stream was cut short. Its first `received` items arrived, and have been handed over."""

    def __init__(self, code: str, message: str, received: int) -> None:
        items = "1 item" if received == 1 else f"{received} items"
        super().__init__(code, f"the stream broke after {items}: {message}")
        self.received = received


class Stopped(BridgeError):
    """The agent will not connect again by itself."""

    def __init__(self, code: str, message: str, close_code: int | None = None) -> None:
        super().__init__(code, message)
        self.close_code = close_code


class Unreachable(BridgeError):
    """The bridge cannot be used just now. `retry_after` is how long it asked us to wait."""

    def __init__(self, message: str, code: str = "unreachable", retry_after: float = 0) -> None:
        super().__init__(code, message)
        self.retry_after = retry_after

    @classmethod
    def because_of(cls, error: BaseException, proxy_address: str | None = None) -> Self:
        route = f" through the proxy {proxy_address}" if proxy_address else ""
        suspect = "the proxy's settings and BRIDGE_URL" if route else "BRIDGE_URL and its scheme"
        if why := untrusted_certificate(error):
            reason = f"its certificate is not trusted: {why}; name a private CA in BRIDGE_CA_FILE"
        else:
            unknown = f"the connection failed ({type(error).__name__}); check {suspect}"
            reason = describe_network_error(error) or unknown
        return cls(f"cannot reach the bridge{route}: {reason}")


class ApiError(BridgeError):
    """The management API refused a call."""

    def __init__(self, code: str, message: str, status: int) -> None:
        super().__init__(code, message)
        self.status = status


class UnknownTarget(BridgeError):
    """A name matches no endpoint, or matches several, which are the `candidates`."""

    def __init__(self, name: str, candidates: Sequence[EndpointView]) -> None:
        if candidates:
            super().__init__("ambiguous_target", f"{name!r} fits {len(candidates)} endpoints")
        else:
            super().__init__("unknown_target", f"no endpoint has the name or machine id {name!r}")
        self.candidates = candidates
