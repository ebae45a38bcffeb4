"""Agent messages: checking an envelope and stamping it, with the payload left as bytes."""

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


class _Named(Struct):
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
_decode_named = msgspec.json.Decoder(_Named).decode
_blamed_field = re.compile(r"(?:at `\$\.|missing required field `)(\w+)`\Z").search


def stamp(frames: list[bytes], source: str, routed_at: int) -> dict[str, list[bytes]]:
    """Turn UTF-8 frames from `source` into the frames to forward, by target and in order.

    Raises `Rejected` if any of them is invalid.
    """
    by_target: dict[str, list[bytes]] = {}
    ids = []
    # Neighbours mostly share their method and target, which then need no second look.
    method: object = UNSET
    target = None
    for frame in frames:
        try:
            envelope = _decode(frame)
        except (ValueError, RecursionError):
            envelope = read_envelope(frame)

        ids.append(envelope.message_id)
        if envelope.source is not UNSET:
            raise _broken("source")
        if envelope.routed_at is not UNSET:
            raise _broken("routed_at")
        if envelope.type == "response":
            if envelope.method is not None:
                raise _broken("method")
            ids.append(envelope.reply_to or "")
        elif envelope.reply_to is not None:
            raise _broken("reply_to")
        elif envelope.method != method:
            method = _method(envelope.method)
        if envelope.target != target:
            envelope.target = target = _machine_id(envelope.target)
            bound_for_target = by_target.setdefault(target, [])

        envelope.source = source
        envelope.routed_at = routed_at
        stamped = encode(envelope)
        # The payload comes last, and of all JSON values only an object ends with a brace.
        if stamped[-2] != _CLOSING_BRACE:
            raise _broken("payload")
        if len(stamped) > MAX_FRAME_BYTES:
            why = f"the frame exceeds {MAX_FRAME_BYTES} bytes once source and routed_at are added"
            raise Rejected(ErrorCode.PAYLOAD_TOO_LARGE, why)
        bound_for_target.append(stamped)

    if not are_message_ids(ids):
        raise _broken("reply_to" if is_message_id(envelope.message_id) else "message_id")
    return by_target


def read_envelope(frame: bytes) -> Envelope:
    """Decode a UTF-8 frame, lone surrogate escapes included. Raises `Rejected`."""
    try:
        envelope = _decode(_hide_surrogates(frame))
    except msgspec.ValidationError as error:
        blamed = _blamed_field(str(error))
        if blamed:
            raise _broken(blamed[1]) from None
        raise invalid("frame", "must be one JSON object") from None
    except ValueError:
        raise _explain_undecodable(frame) from None
    except RecursionError:
        raise invalid("payload", "is nested too deeply; 500 levels always pass") from None
    envelope.payload = Raw(_show_surrogates(bytes(envelope.payload)))
    return envelope


def readable_id(frame: bytes) -> str | None:
    """The `message_id` of a frame that may be invalid in any other way."""
    try:
        try:
            named = _decode_named(_hide_surrogates(frame))
        except RecursionError:
            named = _decode_named(_without_nested_values(frame))
    except (ValueError, RecursionError):
        return None
    return named.message_id if is_message_id(named.message_id) else None


def stamped_id(stamped: bytes) -> str:
    """The `message_id` of a frame that `stamp` made."""
    start = stamped.index(b'"message_id":"') + 14
    return stamped[start : start + 36].decode()


def _broken(field: str) -> Rejected:
    return invalid(field, _RULES[field])


# Targets and methods repeat, and a cache hit costs a fraction of a match. Failures are not kept.
@lru_cache(maxsize=32_768)
def _machine_id(target: str) -> str:
    if not is_uuid(target):
        raise _broken("target")
    return target.lower()


@lru_cache(maxsize=4096)
def _method(method: str | None) -> str:
    if method is None or not is_method(method):
        raise _broken("method")
    return method


# msgspec refuses lone surrogate escapes but does not check the UTF-8 of what it skips. So the
# escapes pass disguised by two bytes that UTF-8 never holds, which makes the disguise reversible.
_DISGUISES = ((rb"\ud", b"\\/\xff"), (rb"\uD", b"\\/\xfe"))
_malformed_escape = re.compile(rb"\\u[dD](?![0-9a-fA-F]{3})").search


def _hide_surrogates(frame: bytes) -> bytes:
    # With escaped backslashes out of the way, each one that is left begins an escape.
    if not _malformed_escape(frame.replace(b"\\\\", b"..")):
        for escape, disguise in _DISGUISES:
            frame = frame.replace(escape, disguise)
    return frame


def _show_surrogates(text: bytes) -> bytes:
    for escape, disguise in _DISGUISES:
        text = text.replace(disguise, escape)
    return text


_Texts = msgspec.defstruct("_Texts", [(name, Raw, Raw()) for name in _RULES if name != "payload"])


def _explain_undecodable(frame: bytes) -> Rejected:
    """Tell broken JSON from a disguised surrogate in one of the envelope's own strings."""
    with suppress(ValueError, RecursionError):
        texts = msgspec.json.decode(_hide_surrogates(frame), type=_Texts)
        for name, text in msgspec.structs.asdict(texts).items():
            if not bytes(text).isascii():
                return _broken(name)
    return invalid("frame", "must be valid JSON")


def _without_nested_values(frame: bytes) -> bytes:
    """Put a zero for all from the first nested bracket to the last."""
    inner = frame.strip()[1:-1]
    start = min((at for at in (inner.find(b"{"), inner.find(b"[")) if at >= 0), default=0)
    end = max(inner.rfind(b"}"), inner.rfind(b"]"))
    return b"{%b0%b}" % (inner[:start], inner[end + 1 :])
