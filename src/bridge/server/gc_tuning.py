"""Settings for the garbage collector, and the return of freed memory.

Only what exists at start-up is frozen. Freezing later would shorten full collections, but it would
also leak every handshake that is under way, since those are reference cycles.
"""

import asyncio
import ctypes
import gc

from bridge.http.transport.http_sockets import HttpSockets

# Routing makes many short-lived objects, and collecting after Python's default of 700 is wasted.
YOUNG_OBJECTS = 5000
FEW_SOCKETS = 100

# glibc keeps freed pages, such as those of TLS buffers, until asked. Other C libraries do not.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _padding: 0)


def shorten_pauses() -> None:
    gc.collect()
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS, 1, 1)


async def release_memory(sockets: HttpSockets) -> None:
    """Give memory back to the system whenever most of the sockets have gone."""
    peak = 0
    while True:
        await asyncio.sleep(1)
        count = sockets.count_with_websockets()
        peak = max(peak, count)
        if count < (peak - FEW_SOCKETS) / 2:
            peak = count
            gc.collect()
            _malloc_trim(0)
