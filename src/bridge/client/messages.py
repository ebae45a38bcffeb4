"""Incoming messages as Python values. Every JSON object that the bridge passes can be read."""

import json
import math
from decimal import Decimal
from functools import cached_property
from typing import Any

import msgspec

from bridge.client.errors import RemoteError
from bridge.protocol.envelope import Envelope

Payload = dict[str, Any]
# A program can send a dict, a `msgspec.Struct`, a dataclass, JSON as bytes, or None for `{}`.
Sendable = Any


class Message:
    """An event or a request, as its handler gets it. Only the bridge can set `source`."""

    def __init__(self, envelope: Envelope) -> None:
        self.type: str = envelope.type
        self.message_id = envelope.message_id
        self.source = envelope.source or ""
        self.method = envelope.method or ""
        self.routed_at = envelope.routed_at or 0
        self.raw = bytes(envelope.payload)

    @cached_property
    def payload(self) -> Payload:
        """It is decoded on first use, so a waiting message takes no more memory than its frame."""
        return read_payload(self.raw)

    def __repr__(self) -> str:
        return f"<{self.type} {self.method} {self.message_id} from {self.source}>"


def read_payload(raw: bytes) -> Payload:
    try:
        try:
            return msgspec.json.decode(raw, type=Payload)
        except msgspec.DecodeError:  # msgspec refuses lone surrogates and very large numbers.
            payload: Payload = json.loads(raw, parse_int=_integer, parse_float=_fraction)
            return payload
    except (ValueError, ArithmeticError, RecursionError):
        raise RemoteError("unreadable_payload", "the payload is beyond Python's limits") from None


def _integer(text: str) -> int | Decimal:
    try:
        return int(text)
    except ValueError:  # `int` refuses thousands of digits, since parsing them is very slow.
        return Decimal(text)


def _fraction(text: str) -> float | Decimal:
    return number if math.isfinite(number := float(text)) else Decimal(text)
