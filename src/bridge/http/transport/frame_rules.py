"""The rules of RFC 6455 that picows leaves to its caller, without I/O."""

import struct
from functools import lru_cache

from msgspec import Struct

from bridge.protocol.codes import CloseCode
from bridge.protocol.rules import MAX_FRAME_BYTES

CONTINUATION, TEXT, BINARY, CLOSE, PING, PONG = 0x0, 0x1, 0x2, 0x8, 0x9, 0xA
FINAL = 0x80

_PEER_CLOSE_CODES = (range(1000, 1004), range(1007, 1015), range(3000, 5000))


class Frame(Struct, gc=False):
    opcode: int
    is_final: int
    has_reserved_bits: int
    payload: bytes


class Fragments(Struct, gc=False):
    """A message whose last fragment has not come yet."""

    opcode: int
    data: bytearray


class Violation(Exception):
    def __init__(self, code: CloseCode) -> None:
        self.code = code


@lru_cache(maxsize=4096)
def text_header(size: int) -> bytes:
    if size < 126:
        return bytes((FINAL | TEXT, size))
    if size < 1 << 16:
        return struct.pack("!BBH", FINAL | TEXT, 126, size)
    return struct.pack("!BBQ", FINAL | TEXT, 127, size)


def control_frame(opcode: int, payload: bytes) -> bytes:
    return bytes((FINAL | opcode, len(payload))) + payload


def add_fragment(message: Fragments | None, frame: Frame) -> Fragments:
    if (frame.opcode == CONTINUATION) != (message is not None):
        raise Violation(CloseCode.PROTOCOL_ERROR)
    message = message or Fragments(frame.opcode, bytearray())
    if len(message.data) + len(frame.payload) > MAX_FRAME_BYTES:
        raise Violation(CloseCode.TOO_LARGE)
    message.data += frame.payload
    return message


def is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def checked_text(data: bytes) -> bytes:
    if not is_utf8(data):
        raise Violation(CloseCode.INVALID_TEXT)
    return data


def checked_close_code(payload: bytes) -> bytes:
    code = int.from_bytes(payload[:2])
    if payload and not any(code in allowed for allowed in _PEER_CLOSE_CODES):
        raise Violation(CloseCode.PROTOCOL_ERROR)
    return payload[:2]
