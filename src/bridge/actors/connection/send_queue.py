"""What waits for a full socket. Snapshots and errors are written before agent messages.

Sources take turns, each in its own order, so a small message does not wait behind another's file.
"""

from collections import deque
from math import inf
from time import monotonic

from bridge.actors.connection.socket import Socket
from bridge.actors.messages import Parcel
from bridge.actors.runtime import Backlog
from bridge.settings import KIB, MIB, Settings

# Each write takes about this much of each kind, so that neither can starve the other.
_CONTROL_SHARE = 32 * KIB
WRITE_BYTES = 128 * KIB
_CONTROL_BYTES = 4 * MIB
# A peer counts as reading for this long after it was last seen to take some of its backlog.
_READING_SECONDS = 3.0
# The buffers of a stalled peer still take some data, so only progress beyond this counts.
_BUFFERED_BYTES = 448 * KIB
# A burst can fill a new queue before its peer has had time to show progress. So a queue younger
# than this may be presumed to be reading. Only one at a time is, since it may be stalled after all.
_NEW_SECONDS = 1.0


class QueueBudget:
    """The limits of one queue, and the bytes left for all of this instance's queues."""

    def __init__(self, settings: Settings) -> None:
        self.queue_messages = settings.queue_messages
        self.queue_bytes = settings.queue_bytes
        self.total = self.free = settings.instance_queue_bytes
        self.next_presumption_at = 0.0

    def room_while_not_reading(self) -> float:
        """It shrinks fast as the budget is used, so that stalled peers leave room for the rest."""
        return min(self.free, self.queue_bytes * (self.free / (0.75 * self.total)) ** 2)


class SendQueue:
    """A queue may hold no more than the instance has free, so the fullest are refused first."""

    __slots__ = (
        *("snapshot", "_budget", "_errors", "_error_bytes"),
        *("_parcels", "_messages", "_message_bytes", "_progress", "_reading_until"),
        "_created_at",
    )

    def __init__(self, budget: QueueBudget) -> None:
        self.snapshot: bytes | None = None  # Only the newest is worth sending.
        self._budget = budget
        # Each entry comes with the time when it was queued.
        self._errors: deque[tuple[bytes, float]] = deque()
        self._parcels: dict[str, deque[tuple[Parcel, float]]] = {}  # By source, in turn.
        self._error_bytes = self._messages = self._message_bytes = 0
        self._progress: int | None = None  # The peer is reading if it gets past this.
        self._created_at, self._reading_until = monotonic(), 0.0

    def __len__(self) -> int:
        return len(self._errors) + self._messages + (self.snapshot is not None)

    def add_messages(self, parcel: Parcel, socket: Socket) -> Parcel | None:
        """Queue agent messages up to the first that does not fit, and return the rest."""
        budget, rest, now = self._budget, None, monotonic()
        room = budget.room_while_not_reading()
        needs_room = self._message_bytes + parcel.size > room
        if room < budget.queue_bytes and self._is_reading(socket, now, needs_room):
            room = budget.free
        room = min(room, budget.queue_bytes)
        for count, frame in enumerate(parcel.frames):
            size = self._message_bytes + len(frame)
            is_full = self._messages >= budget.queue_messages or size > room
            if (is_full and self._messages) or size > budget.free:
                parcel, rest = parcel.split(count)
                break
            self._count_messages(1, len(frame))
        if parcel.frames:
            self._parcels.setdefault(parcel.source, deque()).append((parcel, now))
        return rest

    def _is_reading(self, socket: Socket, now: float, needs_room: bool) -> bool:
        progress, is_new = socket.progress(), now < self._created_at + _NEW_SECONDS
        if self._progress is None:
            self._progress = progress + _BUFFERED_BYTES
        elif progress > self._progress:
            self._progress, self._reading_until = progress, now + _READING_SECONDS
        elif needs_room and is_new and now >= self._budget.next_presumption_at:
            self._budget.next_presumption_at = now + _NEW_SECONDS
            self._reading_until = now + _READING_SECONDS
        return now < self._reading_until

    def add_errors(self, frames: list[bytes]) -> bool:
        """False if they pass the bound. No error may be dropped, so the socket must then close."""
        now, size = monotonic(), sum(map(len, frames))
        self._errors += ((frame, now) for frame in frames)
        self._error_bytes += size
        self._budget.free -= size
        return self._error_bytes <= max(_CONTROL_SHARE, min(_CONTROL_BYTES, self._budget.free))

    def take(self) -> tuple[list[bytes], list[Parcel]]:
        """The frames for one write, and the parcels that are among them."""
        frames = [self.snapshot] if self.snapshot else []
        self.snapshot = None
        frames += self.take_errors(_CONTROL_SHARE)
        parcels = self._take_parcels(WRITE_BYTES)
        return frames + [frame for parcel in parcels for frame in parcel.frames], parcels

    def take_errors(self, share: float = inf) -> list[bytes]:
        taken, size = [], 0
        while self._errors and size < share:
            taken.append(self._errors.popleft()[0])
            size += len(taken[-1])
        self._error_bytes -= size
        self._budget.free += size
        return taken

    def discard(self) -> list[Parcel]:
        """Empty the queue, and return the messages that were in it."""
        self.take_errors()
        return self._take_parcels(inf)

    def backlog(self) -> Backlog:
        times = [queue[0][1] for queue in self._parcels.values()]
        times += [self._errors[0][1]] if self._errors else []
        size = self._error_bytes + self._message_bytes + len(self.snapshot or b"")
        return Backlog(len(self), size, min(times, default=monotonic()))

    def _take_parcels(self, share: float) -> list[Parcel]:
        taken, before = [], self._message_bytes
        while self._parcels and before - self._message_bytes < share:
            queue = self._parcels.pop(source := next(iter(self._parcels)))
            taken.append(parcel := queue.popleft()[0])
            if queue:
                self._parcels[source] = queue
            self._count_messages(-len(parcel.frames), -parcel.size)
        return taken

    def _count_messages(self, count: int, size: int) -> None:
        self._messages += count
        self._message_bytes += size
        self._budget.free -= size
