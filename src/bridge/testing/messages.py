"""Messages for calling a handler directly, with no bridge."""

from typing import Literal
from uuid import uuid4

from bridge.client import Message, NotDelivered
from bridge.client._internal.codec import encode_message
from bridge.client.messages import Sendable
from bridge.protocol.envelope import read_envelope
from bridge.protocol.rules import MAX_FRAME_BYTES, unix_ms


def make_message(
    payload: Sendable = None,
    *,
    method: str = "test",
    type: Literal["request", "event"] = "request",
    source: str | None = None,
) -> Message:
    """What a handler would get. Raises `ValueError` for a message that could not be sent."""
    fields = {"type": type, "method": method, "message_id": str(uuid4()), "target": str(uuid4())}
    try:
        envelope = read_envelope(encode_message(MAX_FRAME_BYTES, payload, **fields))
    except NotDelivered as refusal:
        raise ValueError(refusal.message) from None
    envelope.source, envelope.routed_at = source or str(uuid4()), unix_ms()
    return Message(envelope)
