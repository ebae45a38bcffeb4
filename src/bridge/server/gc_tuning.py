"""Settings for the garbage collector, and the return of freed memory.

Only what exists at start-up is frozen. Freezing later would shorten full collections, but it would
also leak every handshake that is under way, since those are reference cycles.
"""

import asyncio
import ctypes
import gc
import itertools

from bridge.http.transport.http_sockets import HttpSockets
from bridge.settings import MIB

# Routing makes many short-lived objects, and collecting after Python's default of 700 is wasted.
YOUNG_OBJECTS = 5000
FEW_SOCKETS = 100
TRIM_SECONDS = 5

# These are glibc's. Other C libraries manage freed pages by themselves.
_libc = ctypes.CDLL(None)
_malloc_trim = getattr(_libc, "malloc_trim", lambda _padding: 0)
_mallopt = getattr(_libc, "mallopt", lambda _option, _value: 0)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def reuse_large_buffers() -> None:
    """By default glibc returns a large frame's pages at once, and the next frame faults them in."""
    _mallopt(_M_TRIM_THRESHOLD, 128 * MIB)
    _mallopt(_M_MMAP_THRESHOLD, 4 * MIB)


def shorten_pauses() -> None:
    gc.collect()
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS, 1, 1)


async def release_memory(sockets: HttpSockets) -> None:
    """Give free pages back to the system regularly, and collect when most sockets have gone."""
    peak = 0
    for second in itertools.count(1):
        await asyncio.sleep(1)
        count = sockets.count_with_websockets()
        peak = max(peak, count)
        if most_have_gone := count < (peak - FEW_SOCKETS) / 2:
            peak = count
            gc.collect()
        if most_have_gone or second % TRIM_SECONDS == 0:
            _malloc_trim(0)
