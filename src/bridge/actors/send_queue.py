"""What waits for a socket that cannot take more: the bridge's own frames first, then agents'."""

from collections import deque
from time import monotonic

from bridge.actors.runtime import Backlog
from bridge.settings import KIB, MIB, Settings

# Each write takes at most this much of each kind, so that neither can starve the other.
_CONTROL_SHARE = 32 * KIB
WRITE_BYTES = 128 * KIB
_CONTROL_BYTES = 4 * MIB


class QueueBudget:
    """The limits of one queue, and the bytes left for all of this instance's queues."""

    def __init__(self, settings: Settings) -> None:
        self.queue_messages = settings.queue_messages
        self.queue_bytes = settings.queue_bytes
        self.free = settings.instance_queue_bytes


class _Lane:
    __slots__ = ("frames", "size", "_budget")

    def __init__(self, budget: QueueBudget) -> None:
        self.frames: deque[tuple[bytes, float]] = deque()
        self.size = 0
        self._budget = budget

    def add(self, frame: bytes, now: float) -> None:
        self.frames.append((frame, now))
        self.size += len(frame)
        self._budget.free -= len(frame)

    def take(self, share: int) -> list[bytes]:
        taken, size = [], 0
        while self.frames and size < share:
            taken.append(self.frames.popleft()[0])
            size += len(taken[-1])
        self.size -= size
        self._budget.free += size
        return taken


class SendQueue:
    """A queue may hold no more than the instance has free, so the fullest are refused first."""

    __slots__ = ("snapshot", "_budget", "_control", "_agent")

    def __init__(self, budget: QueueBudget) -> None:
        self.snapshot: bytes | None = None  # Only the newest is worth sending.
        self._budget = budget
        self._control = _Lane(budget)
        self._agent = _Lane(budget)

    def __len__(self) -> int:
        return len(self._control.frames) + len(self._agent.frames) + (self.snapshot is not None)

    def add_messages(self, frames: list[bytes]) -> int:
        """Queue agent messages up to the first that does not fit, and return how many."""
        lane, budget, now = self._agent, self._budget, monotonic()
        for count, frame in enumerate(frames):
            size = lane.size + len(frame)
            is_full = len(lane.frames) >= budget.queue_messages or size > budget.queue_bytes
            if (is_full and lane.frames) or size > budget.free:
                return count
            lane.add(frame, now)
        return len(frames)

    def add_errors(self, frames: list[bytes]) -> bool:
        """False if they pass the bound. An error may not be dropped, so the socket must go."""
        now = monotonic()
        for frame in frames:
            self._control.add(frame, now)
        return self._control.size <= max(_CONTROL_SHARE, min(_CONTROL_BYTES, self._budget.free))

    def take(self) -> list[bytes]:
        """The frames for one write."""
        frames = [self.snapshot] if self.snapshot else []
        self.snapshot = None
        return frames + self._control.take(_CONTROL_SHARE) + self._agent.take(WRITE_BYTES)

    def discard(self) -> None:
        for lane in self._control, self._agent:
            lane.take(lane.size)

    def backlog(self) -> Backlog:
        lanes = self._control, self._agent
        since = min((lane.frames[0][1] for lane in lanes if lane.frames), default=monotonic())
        return Backlog(
            len(self), sum(lane.size for lane in lanes) + len(self.snapshot or b""), since
        )
