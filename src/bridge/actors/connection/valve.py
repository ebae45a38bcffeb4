"""Deciding which sockets to read when there is more input than the actors can handle.

What has been read must be routed, so overload is handled by reading less. The rest stays in the
kernel, where TCP slows its sender. This is fair queuing: each socket's `usage` counts what it
has sent, and sockets that are ahead of a shared clock wait, the least ahead first.
"""

import heapq
import itertools
from random import random

from bridge.actors.messages import Connection, ResumeReading
from bridge.settings import KIB

# Work is estimated in microseconds.
READ_COST, FRAME_COST, BYTES_PER_COST = 15, 2, 1024
# The instance is overloaded when it has read this much without the actors catching up.
MOST_LOAD = 10_000
# Each time that they catch up, sockets are resumed for about this much.
RESUMED_LOAD = 4_000
# A socket that has been quiet may send about two small messages without waiting.
QUIET_ALLOWANCE = 2 * FRAME_COST + 1
# Small messages are read in pieces of this size, so that each read is little work.
READ_BYTES = 16 * KIB
# A socket cannot be stopped before its first read. So when thousands become busy at once, and the
# load passes this, the rest of that poll reads only a little from each.
SURGE_LOAD, SURGE_READ_BYTES = 2 * MOST_LOAD, 1 * KIB


class Valve:
    def __init__(self) -> None:
        self.read_bytes = READ_BYTES
        self.load = 0  # Connections add each read's cost, and call `charge` only when needed.
        self.senders: set[int] = set()  # For the coalescer: the `id` of each recent sender.
        self.waiting: list[tuple[float, int, int, Connection]] = []  # A heap, by usage.
        self._clock = self._most_usage = float(QUIET_ALLOWANCE)
        self._order = itertools.count()

    def charge(self, usage: float, cost: int) -> float:
        """A socket's usage after a read that came while the instance was overloaded."""
        if self.load > SURGE_LOAD:
            self.read_bytes = SURGE_READ_BYTES
        # The read itself is not counted, or a quiet socket would cost as much as a waiting one.
        # Without the jitter, equal senders would form one block that a quiet socket waits behind.
        usage = max(usage, self._clock - QUIET_ALLOWANCE) + (cost - READ_COST) * (0.5 + random())
        self._most_usage = max(self._most_usage, usage)
        return usage

    def must_wait(self, connection: Connection, usage: float, cost: int) -> bool:
        """If so, the connection must stop reading until it gets `ResumeReading`."""
        if usage <= self._clock:
            return False
        heapq.heappush(self.waiting, (usage, next(self._order), cost, connection))
        return True

    def on_idle(self) -> None:
        """The actors have handled all that was read."""
        if self.waiting:
            resumed = 0
            while self.waiting and resumed < RESUMED_LOAD:
                usage, _, cost, connection = heapq.heappop(self.waiting)
                self._clock = max(self._clock, usage)
                connection.tell(ResumeReading())
                resumed += cost
        elif self.load <= MOST_LOAD:
            self._clock = self._most_usage + QUIET_ALLOWANCE
        self.load, self.read_bytes = 0, READ_BYTES
