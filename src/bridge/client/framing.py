"""The one WebSocket frame that is common enough to handle here: a whole text message.

`websockets` spends as long on it as all the rest of the client does. Everything else is left to it.
"""

import os
import struct
from collections.abc import Iterator

from websockets.frames import apply_mask  # type: ignore[attr-defined]

WHOLE_TEXT = 0x81

_SHORT, _MEDIUM, _LONG = (struct.Struct(form).pack for form in ("!BB4s", "!BBH4s", "!BBQ4s"))


def masks() -> Iterator[bytes]:
    """Random masking keys, many to a system call."""
    while True:
        yield from struct.unpack("4s" * 256, os.urandom(1024))


def text_frame(text: bytes, mask: bytes) -> bytes:
    size = len(text)
    if size < 126:
        header = _SHORT(WHOLE_TEXT, 0x80 | size, mask)
    elif size < 1 << 16:
        header = _MEDIUM(WHOLE_TEXT, 0x80 | 126, size, mask)
    else:
        header = _LONG(WHOLE_TEXT, 0x80 | 127, size, mask)
    return header + apply_mask(text, mask)


def payload_span(data: bytes, at: int) -> tuple[int, int]:
    """Where the payload of the frame at `at` starts and ends. Both may lie beyond the data."""
    size = data[at + 1] & 0x7F
    if size < 126:
        return at + 2, at + 2 + size
    start = at + (4 if size == 126 else 10)
    return start, start + int.from_bytes(data[at + 2 : start])
