"""Error codes and close codes, and what each tells a client to do."""

from enum import IntEnum, StrEnum


class ErrorCode(StrEnum):
    INVALID_MESSAGE = "invalid_message"
    UNSUPPORTED_PROTOCOL = "unsupported_protocol"
    UNAUTHORIZED = "unauthorized"
    ENDPOINT_REVOKED = "endpoint_revoked"
    ENDPOINT_LIMIT_EXCEEDED = "endpoint_limit_exceeded"
    TARGET_UNAVAILABLE = "target_unavailable"
    TARGET_OFFLINE = "target_offline"
    TARGET_BUSY = "target_busy"
    STALE_ROUTE = "stale_route"
    RATE_LIMITED = "rate_limited"
    PAYLOAD_TOO_LARGE = "payload_too_large"
    SERVICE_UNAVAILABLE = "service_unavailable"


class CloseCode(IntEnum):
    NORMAL = 1000
    PROTOCOL_ERROR = 1002
    BINARY_FRAME = 1003
    INVALID_TEXT = 1007
    POLICY_VIOLATION = 1008
    TOO_LARGE = 1009
    INTERNAL_ERROR = 1011
    RESTARTING = 1012
    TRY_AGAIN_LATER = 1013
    REPLACED = 4001
    REVOKED = 4002
    SESSION_ENDED = 4003


# A client stops after these, until its user acts. It reconnects after any other code.
FINAL_CLOSE_CODES = frozenset(CloseCode) - {
    CloseCode.INTERNAL_ERROR,
    CloseCode.RESTARTING,
    CloseCode.TRY_AGAIN_LATER,
}
