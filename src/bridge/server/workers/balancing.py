"""Which worker accepts a new connection.

All workers accept from one listening socket. Left alone, whichever wakes first would take most
connections, so each posts its load in shared memory and lets those with less go first. SO_REUSEPORT
would not do: it sends connections to a frozen or full worker too, and does not spread on macOS.
"""

import math
import mmap
import os
import struct
import tempfile
from time import monotonic

UNAVAILABLE = math.inf  # The load of a worker that would refuse an upgrade.
POST_SECONDS = 0.1
# A worker that has not posted for this long is frozen, so nobody waits for it.
FRESH_SECONDS = 1.0

_ENTRY = struct.Struct("dd")  # A load, and when it was posted.


class LoadTable:
    """One entry for each worker, in a file that all of them map."""

    def __init__(self, file: int) -> None:
        self.file = file
        self._memory = mmap.mmap(file, 0)

    @classmethod
    def create(cls, workers: int) -> "LoadTable":
        if hasattr(os, "memfd_create"):  # It needs no writable folder, which a container may lack.
            file = os.memfd_create("bridge-loads")
        else:
            with tempfile.TemporaryFile() as temporary:
                file = os.dup(temporary.fileno())
        os.write(file, _ENTRY.pack(UNAVAILABLE, 0) * workers)
        return cls(file)

    def post(self, number: int, load: float) -> None:
        # `pack_into` zeroes its target first, which another worker could see.
        start = (number - 1) * _ENTRY.size
        self._memory[start : start + _ENTRY.size] = _ENTRY.pack(load, monotonic())

    def least(self) -> float:
        since = monotonic() - FRESH_SECONDS
        loads = (load for load, posted_at in _ENTRY.iter_unpack(self._memory) if posted_at > since)
        return min(loads, default=UNAVAILABLE)


def may_accept(load: float, least: float, has_waited: bool) -> bool:
    if load == UNAVAILABLE:
        return least == UNAVAILABLE  # Then somebody must answer, if only with 503.
    # The margin lets workers accept side by side in a storm, instead of taking turns.
    return has_waited or load <= least + 1 + least / 32
