"""Checks the messages that endpoints send to each other. The payload stays as bytes.

To stamp a message is to add the two fields that only the bridge may set: `source` and `routed_at`.
"""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Literal

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from bridge.protocol.codes import ErrorCode
from bridge.protocol.frames import Rejected, encode, invalid
from bridge.protocol.rules import (
    MAX_FRAME_BYTES,
    are_message_ids,
    is_message_id,
    is_method,
    is_uuid,
)


class Envelope(Struct, kw_only=True, omit_defaults=True, gc=False):
    """An event, request or response. `stamp` and `stamped_id` rely on the order of the fields."""

    type: Literal["event", "request", "response"]
    message_id: str
    source: str | UnsetType = UNSET
    target: str
    routed_at: int | UnsetType = UNSET
    method: str | None = None
    reply_to: str | None = None
    payload: Raw


class _IdOnly(Struct):
    message_id: str


_RULES = {
    "type": "must be event, request or response",
    "message_id": "must be a hyphenated version 4 UUID",
    "source": "is set by the bridge and must be absent",
    "target": "must be a hyphenated UUID",
    "routed_at": "is set by the bridge and must be absent",
    "method": "must match [a-z][a-z0-9._-]{0,127}, and be absent from a response",
    "reply_to": "must be a hyphenated version 4 UUID in a response, and absent elsewhere",
    "payload": "must be a JSON object",
}
_CLOSING_BRACE = ord("}")

_decode = msgspec.json.Decoder(Envelope).decode
_decode_id = msgspec.json.Decoder(_IdOnly).decode
_field_in_error = re.compile(r"(?:at `\$\.|missing required field `)(\w+)`\Z").search


def stamp(frames: list[bytes], source: str, routed_at: int) -> dict[str, list[bytes]]:
    """Turn UTF-8 frames from `source` into the frames to forward, by target and in order.

    Raises `Rejected` if any of them is invalid.
    """
    by_target: dict[str, list[bytes]] = {}
    ids = []
    # Consecutive frames usually have the same method and target, which are then checked only once.
    method: object = UNSET
    target = None
    for frame in frames:
        try:
            envelope = _decode(frame)
        except (ValueError, RecursionError):
            envelope = read_envelope(frame)

        ids.append(envelope.message_id)
        if envelope.source is not UNSET:
            raise _invalid_field("source")
        if envelope.routed_at is not UNSET:
            raise _invalid_field("routed_at")
        if envelope.type == "response":
            if envelope.method is not None:
                raise _invalid_field("method")
            ids.append(envelope.reply_to or "")
        elif envelope.reply_to is not None:
            raise _invalid_field("reply_to")
        elif envelope.method != method:
            method = _method(envelope.method)
        if envelope.target != target:
            envelope.target = target = _machine_id(envelope.target)
            target_frames = by_target.setdefault(target, [])

        envelope.source = source
        envelope.routed_at = routed_at
        stamped = encode(envelope)
        # The payload comes last, and of all JSON values only an object ends with a brace.
        if stamped[-2] != _CLOSING_BRACE:
            raise _invalid_field("payload")
        if len(stamped) > MAX_FRAME_BYTES:
            why = f"the frame exceeds {MAX_FRAME_BYTES} bytes once source and routed_at are added"
            raise Rejected(ErrorCode.PAYLOAD_TOO_LARGE, why)
        target_frames.append(stamped)

    if not are_message_ids(ids):
        raise _invalid_field("reply_to" if is_message_id(envelope.message_id) else "message_id")
    return by_target


def read_envelope(frame: bytes) -> Envelope:
    """Decode a UTF-8 frame, lone surrogate escapes included. Raises `Rejected`."""
    try:
        envelope = _decode(hide_surrogates(frame))
    except msgspec.ValidationError as error:
        found = _field_in_error(str(error))
        if found:
            raise _invalid_field(found[1]) from None
        raise invalid("frame", "must be one JSON object") from None
    except ValueError:
        raise _explain_undecodable(frame) from None
    except RecursionError:
        raise invalid("payload", "is nested too deeply; 500 levels always pass") from None
    envelope.payload = Raw(restore_surrogates(bytes(envelope.payload)))
    return envelope


def readable_id(frame: bytes) -> str | None:
    """Return the `message_id` of a frame that may be invalid in any other way."""
    try:
        try:
            decoded = _decode_id(hide_surrogates(frame))
        except RecursionError:
            decoded = _decode_id(_without_nested_values(frame))
    except (ValueError, RecursionError):
        return None
    return decoded.message_id if is_message_id(decoded.message_id) else None


def stamped_id(stamped: bytes) -> str:
    """Return the `message_id` of a frame that `stamp` made."""
    start = stamped.index(b'"message_id":"') + 14
    return stamped[start : start + 36].decode()


def _invalid_field(field: str) -> Rejected:
    return invalid(field, _RULES[field])


# Targets and methods repeat, and a cache hit is much cheaper than a regex. Failures are not cached.
@lru_cache(maxsize=32_768)
def _machine_id(target: str) -> str:
    if not is_uuid(target):
        raise _invalid_field("target")
    return target.lower()


@lru_cache(maxsize=4096)
def _method(method: str | None) -> str:
    if method is None or not is_method(method):
        raise _invalid_field("method")
    return method


# msgspec refuses lone surrogate escapes, but it does not check the UTF-8 of a `Raw` value. So the
# start of each such escape is swapped for a placeholder while decoding. The placeholders contain a
# byte that is never valid in UTF-8, so swapping them back cannot change anything else.
_PLACEHOLDERS = ((rb"\ud", b"\\/\xff"), (rb"\uD", b"\\/\xfe"))
_malformed_escape = re.compile(rb"\\u[dD](?![0-9a-fA-F]{3})").search


def hide_surrogates(frame: bytes) -> bytes:
    # Once escaped backslashes are replaced, every remaining backslash begins an escape.
    if not _malformed_escape(frame.replace(b"\\\\", b"..")):
        for escape, placeholder in _PLACEHOLDERS:
            frame = frame.replace(escape, placeholder)
    return frame


def restore_surrogates(text: bytes) -> bytes:
    for escape, placeholder in _PLACEHOLDERS:
        text = text.replace(placeholder, escape)
    return text


_Texts = msgspec.defstruct("_Texts", [(name, Raw, Raw()) for name in _RULES if name != "payload"])


def _explain_undecodable(frame: bytes) -> Rejected:
    """Tell broken JSON from a surrogate escape in one of the envelope's own strings."""
    with suppress(ValueError, RecursionError):
        texts = msgspec.json.decode(hide_surrogates(frame), type=_Texts)
        for name, text in msgspec.structs.asdict(texts).items():
            if not bytes(text).isascii():
                return _invalid_field(name)
    return invalid("frame", "must be valid JSON")


def _without_nested_values(frame: bytes) -> bytes:
    """Replace everything from the first nested bracket to the last with a zero."""
    inner = frame.strip()[1:-1]
    start = min((at for at in (inner.find(b"{"), inner.find(b"[")) if at >= 0), default=0)
    end = max(inner.rfind(b"}"), inner.rfind(b"]"))
    return b"{%b0%b}" % (inner[:start], inner[end + 1 :])
