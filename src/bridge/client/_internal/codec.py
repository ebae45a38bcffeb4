"""Encodes the frames that an agent sends and decodes those it gets, checking both."""

import json
from contextlib import suppress
from typing import Any
from uuid import UUID

import msgspec
from msgspec import Raw

from bridge.client.errors import Misconfigured, NotDelivered, RemoteError
from bridge.client.messages import Payload, Sendable
from bridge.protocol.codes import ErrorCode
from bridge.protocol.envelope import Envelope, read_envelope, stamp
from bridge.protocol.frames import ErrorFrame, Hello, Profile, Rejected, Snapshot, Welcome, invalid
from bridge.protocol.hello import read_hello
from bridge.protocol.rules import PROTOCOL_VERSIONS, is_message_id, is_method, is_uuid

ControlFrame = Welcome | Snapshot | ErrorFrame

# The protocol has no failure response. This library's convention is a payload with this one key.
FAILURE_KEY = "agent_error"
# Methods with this prefix carry streams, and never reach a handler.
STREAM_PREFIX = "agent.stream."
# These are as long as any `source` and `routed_at` that the bridge will add to a message.
_SOURCE, _ROUTED_AT = str(UUID(int=0)), 10**13 - 1

_encode = msgspec.json.Encoder(decimal_format="number").encode
_control_decoder: msgspec.json.Decoder[ControlFrame] = msgspec.json.Decoder(ControlFrame)


def encode_hello(machine_id: str, profile: Profile) -> bytes:
    """Raises `Misconfigured` for a hello that the bridge would refuse."""
    hello = Hello(list(PROTOCOL_VERSIONS), machine_id, profile)
    frame = json.dumps(msgspec.to_builtins(hello)).encode()
    try:
        read_hello(frame)
    except Rejected as rejected:
        raise Misconfigured(str(rejected)) from None
    return frame


def encode_message(limit: int, payload: Sendable, /, **fields: Any) -> bytes:
    """Encode an `Envelope`. Raises `NotDelivered` if the bridge's own check would refuse it."""
    try:
        frame = forwarded = _encode(Envelope(**fields, payload=write_payload(payload)))
        if len(frame) <= limit:
            [[forwarded]] = stamp([frame], _SOURCE, _ROUTED_AT).values()
        if len(forwarded) > limit:
            why = f"the message exceeds the frame limit of {limit} bytes"
            raise Rejected(ErrorCode.PAYLOAD_TOO_LARGE, why)
        # Bytes that continue after their JSON object could overwrite the envelope's fields.
        if isinstance(payload, bytes) and not forwarded.endswith(payload.strip(), 0, -1):
            raise invalid("payload", "must be one JSON object")
        return frame
    except UnicodeEncodeError:
        problem = invalid("method, target and message_id", "must be ASCII").problem
    except Rejected as rejected:
        problem = rejected.problem
    raise NotDelivered(problem, fields["message_id"])


def write_payload(payload: Sendable) -> Raw:
    """Raises `Rejected`."""
    try:
        if isinstance(payload, bytes):
            payload.decode()  # The bridge answers invalid UTF-8 with a final close code.
            return Raw(payload.strip())
        try:
            return Raw(b"{}" if payload is None else _encode(payload))
        except UnicodeEncodeError:  # A lone surrogate needs an escape, which only `json` writes.
            text = json.dumps(payload, separators=(",", ":"), default=msgspec.to_builtins)
            return Raw(text.encode())
    except Exception:  # Encoding can run the program's own code, such as a property.
        raise invalid("payload", "must be a JSON object") from None


def decode_frame(frame: bytes, machine_id: str) -> Envelope | ControlFrame | None:
    """Return None for a frame that is invalid, or is addressed to another endpoint."""
    with suppress(ValueError, RecursionError):
        return _control_decoder.decode(frame)
    try:
        message = read_envelope(frame)
    except Rejected:
        return None
    if message.target != machine_id or not is_message_id(message.message_id):
        return None
    # A response needs no check of its source here, since it must match a waiting request.
    has_source_and_method = is_uuid(message.source or "") and is_method(message.method or "")
    is_object = bytes(message.payload).startswith(b"{")
    return message if is_object and (message.type == "response" or has_source_and_method) else None


def failure_payload(code: str, message: str) -> Payload:
    return {FAILURE_KEY: {"code": code, "message": message}}


def raise_if_failure(payload: Payload) -> Payload:
    match payload.get(FAILURE_KEY):
        case {"code": str(code), "message": str(message)} if len(payload) == 1:
            raise RemoteError(code, message)
    return payload
