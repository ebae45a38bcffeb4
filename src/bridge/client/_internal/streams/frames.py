"""The payloads of a stream's messages, and the figures that both sides must agree on."""

from contextlib import suppress
from typing import Annotated, ClassVar, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from bridge.client._internal.codec import STREAM_PREFIX, write_payload
from bridge.client.errors import RemoteError
from bridge.client.messages import read_payload
from bridge.protocol.envelope import hide_surrogates, restore_surrogates

OPENED_KEY = "stream_opened"
FLUSH_METHOD = STREAM_PREFIX + "flush"
# A frame with items costs this much besides them, so credit limits messages as well as bytes.
FRAME_COST = 1024
STREAMS_PER_READER = 64

Number = Annotated[int, Meta(ge=0, le=2**53 - 1)]
_NULL = Raw(b"null")


class Frame(Struct, omit_defaults=True):
    METHOD: ClassVar[str]
    stream: Annotated[str, Meta(min_length=1, max_length=64)]


class Open(Frame):
    METHOD = STREAM_PREFIX + "open"
    method: str
    credit: Number
    payload: Raw


class Data(Frame):
    METHOD = STREAM_PREFIX + "data"
    index: Number
    items: list[Raw]
    spent: Number
    need: Number
    want: Number


class Credit(Frame):
    METHOD = STREAM_PREFIX + "credit"
    credit: Number


class End(Frame):
    METHOD = STREAM_PREFIX + "end"
    count: Number
    error: Raw = _NULL


class Cancel(Frame):
    METHOD = STREAM_PREFIX + "cancel"


class Abort(Frame):
    METHOD = STREAM_PREFIX + "abort"
    error: Raw


F = TypeVar("F", bound=Frame)


def read_frame(raw: bytes, shape: type[F]) -> F | None:
    """Return None if it is malformed. Pass each `Raw` in the result through `read_raw`."""
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(raw, type=shape)
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(hide_surrogates(raw), type=shape)
    return None


def read_raw(value: Raw) -> bytes:
    return restore_surrogates(bytes(value))


def is_object(value: Raw) -> bool:
    return len(value) > 0 and memoryview(value)[0] == ord("{")


def write_error(code: str, message: str) -> Raw:
    return write_payload({"code": code, "message": message[:4096]})


def read_error(error: Raw) -> RemoteError | None:
    if error == _NULL:
        return None
    with suppress(RemoteError):
        match read_payload(read_raw(error)):
            case {"code": str(code), "message": str(message)}:
                return RemoteError(code, message)
    return RemoteError("protocol_violation", "the producer failed, and its error is malformed")
