"""Agent messages as Python values, and back. Every JSON object that the bridge passes fits."""

import json
import math
import os
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Raw

from bridge.client.errors import RemoteError
from bridge.protocol.envelope import Envelope
from bridge.protocol.frames import invalid

Payload = dict[str, Any]
# What can be sent: a dict, a `msgspec.Struct`, a dataclass, JSON as bytes, or None for `{}`.
Sendable = Any

# The protocol leaves failures to agents. This library's are a response with this one key.
FAILURE_KEY = "agent_error"

_VARIANTS = dict(zip("0123456789abcdef", "89ab" * 4, strict=True))
_encode = msgspec.json.Encoder(decimal_format="number").encode
_decode = msgspec.json.Decoder(Payload).decode


class Message:
    """An event or a request, as its handler gets it. The bridge vouches for `source`."""

    __slots__ = ("type", "message_id", "source", "method", "routed_at", "raw", "_payload")

    def __init__(self, envelope: Envelope) -> None:
        self.type: str = envelope.type
        self.message_id = envelope.message_id
        self.source = envelope.source or ""
        self.method = envelope.method or ""
        self.routed_at = envelope.routed_at or 0
        self.raw = bytes(envelope.payload)
        self._payload: Payload | None = None

    @property
    def payload(self) -> Payload:
        """Decoded on first use, so a waiting message takes no more memory than its frame."""
        if self._payload is None:
            self._payload = read_payload(self.raw)
        return self._payload

    def __repr__(self) -> str:
        return f"<{self.type} {self.method} {self.message_id} from {self.source}>"


def read_payload(raw: bytes) -> Payload:
    try:
        try:
            return _decode(raw)
        except msgspec.DecodeError:  # A lone surrogate, or a number out of range.
            payload: Payload = json.loads(raw, parse_int=_integer, parse_float=_fraction)
            return payload
    except (ValueError, ArithmeticError, RecursionError):
        raise RemoteError("unreadable_payload", "the payload is beyond Python's limits") from None


def _integer(text: str) -> int | Decimal:
    try:
        return int(text)
    except ValueError:  # Python refuses thousands of digits, which take it quadratic time.
        return Decimal(text)


def _fraction(text: str) -> float | Decimal:
    return number if math.isfinite(number := float(text)) else Decimal(text)


def write_payload(payload: Sendable) -> Raw:
    """Raises `Rejected`."""
    try:
        if isinstance(payload, bytes):
            payload.decode()  # The bridge would close us for good over bad UTF-8.
            return Raw(payload.strip())
        try:
            return Raw(b"{}" if payload is None else _encode(payload))
        except UnicodeEncodeError:  # A lone surrogate, which only an escape can carry.
            text = json.dumps(payload, separators=(",", ":"), default=msgspec.to_builtins)
            return Raw(text.encode())
    except Exception:  # Encoding runs the program's own code too, such as a property.
        raise invalid("payload", "must be a JSON object") from None


def write_failure(error: RemoteError) -> Payload:
    return {FAILURE_KEY: {"code": error.code, "message": error.message}}


def raise_any_failure(payload: Payload) -> Payload:
    if len(payload) == 1:
        match payload.get(FAILURE_KEY):
            case {"code": str(code), "message": str(message)}:
                raise RemoteError(code, message)
    return payload


def message_ids() -> Iterator[str]:
    """Random version 4 UUIDs, many to a system call."""
    while True:
        digits = os.urandom(16 * 256).hex()
        for at in range(0, len(digits), 32):
            d = digits[at : at + 32]
            yield f"{d[:8]}-{d[8:12]}-4{d[13:16]}-{_VARIANTS[d[16]]}{d[17:20]}-{d[20:]}"
