"""Shares credit among the streams that an agent reads, so that they never queue up on its link.

The budget is what arrived in the last second. It doubles with each round trip while the link keeps
up, and settles where the link is a second behind. Only items that a producer says it has ready draw
on the budget, so a silent stream, or one that the program is not reading, holds none of it.
"""

from collections import Counter, deque
from collections.abc import Iterator, Sequence

from bridge.client._internal.streams.reader import FIRST_CREDIT, Reader

MEASURED_SECONDS = 1.0
SMALLEST_BUDGET = 64 * 1024
LARGEST_BUDGET = 1024 * 1024
# The most that one stream may have waiting for the program.
WINDOW = 1024 * 1024


class Budget:
    def __init__(self) -> None:
        self._largest = LARGEST_BUDGET
        self._arrivals: deque[tuple[float, int]] = deque()
        self._arrived = 0

    def reset(self, queue_bytes: int | None) -> None:
        """A new connection may be on a slower link."""
        self._largest = min(LARGEST_BUDGET, queue_bytes // 4) if queue_bytes else LARGEST_BUDGET
        self._arrivals.clear()
        self._arrived = 0

    def record(self, cost: int, now: float) -> None:
        self._arrivals.append((now, cost))
        self._arrived += cost

    def grant(self, readers: Sequence[Reader], now: float) -> Iterator[Reader]:
        """Grant credit to the readers in this order, and yield each that got some."""
        while self._arrivals and self._arrivals[0][0] < now - MEASURED_SECONDS:
            self._arrived -= self._arrivals.popleft()[1]
        by_peer: Counter[str] = Counter()
        for reader in readers:
            by_peer[reader.peer] += reader.in_flight
        room = min(max(self._arrived, SMALLEST_BUDGET), self._largest) - by_peer.total()
        for reader in readers:
            # A frozen producer keeps what it was granted, and must not stop the other peers.
            if (room > 0 or not by_peer[reader.peer]) and (credit := _next_credit(reader, room)):
                before = reader.in_flight
                reader.grant(credit)
                room -= reader.in_flight - before
                by_peer[reader.peer] += reader.in_flight - before
                yield reader


def _next_credit(reader: Reader, room: int) -> int | None:
    most = reader.taken + WINDOW
    if reader.need > most:
        return None
    share = reader.spent + reader.in_flight + max(room, FIRST_CREDIT)
    credit = max(reader.need, min(reader.want + FIRST_CREDIT, share, most))
    return credit if reader.is_blocked or credit - reader.credit >= FIRST_CREDIT // 2 else None
