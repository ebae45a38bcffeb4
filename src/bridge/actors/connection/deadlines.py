"""Timing a connection's current deadline. The deadlines themselves are listed in `states.py`."""

import asyncio
from time import monotonic

from bridge.actors.connection.socket import Socket
from bridge.actors.connection.states import Deadline
from bridge.actors.messages import CheckDeadline, Connection
from bridge.settings import Settings

# A check that is this late means a busy event loop, which may not have read the awaited frame yet.
_LATE_SECONDS = 0.1


class DeadlineTimer:
    __slots__ = (
        *("_owner", "_socket", "_settings", "_handle"),
        *("_deadline", "_due", "_progress", "_checks", "_extensions"),
    )

    def __init__(self, owner: Connection, socket: Socket, settings: Settings) -> None:
        self._owner, self._socket, self._settings = owner, socket, settings
        self._handle: asyncio.TimerHandle | None = None
        self._deadline: Deadline | None = None
        self._due = 0.0
        self._progress = self._checks = self._extensions = 0

    def start(self, deadline: Deadline | None, *, sets_timer: bool = True) -> None:
        """Replace the deadline. Without `sets_timer`, someone else must send `CheckDeadline`."""
        self._deadline, self._checks = deadline, 0
        self._cancel_timer()
        if deadline:
            self._progress = self._socket.progress() if deadline.progress_checks else 0
            self._due = monotonic() + self._period(deadline)
            if sets_timer:
                self._check_in(self._period(deadline))

    def note_pong(self) -> None:
        self._extensions = 0

    def check(self) -> Deadline | None:
        """The deadline, if it has passed and nothing extends it."""
        if (deadline := self._deadline) is None:
            return None
        left, period = self._due - monotonic(), self._period(deadline)
        if not -_LATE_SECONDS < left <= 0:
            self._check_in(left if left > 0 else _LATE_SECONDS)
        elif deadline.progress_checks and self._socket.progress() != self._progress:
            self.start(deadline)
        elif deadline.upload_extensions and self._socket.is_paused:
            self.start(deadline)  # The pong may be among what we have chosen not to read.
        elif self._extensions < deadline.upload_extensions and self._socket.is_uploading(period):
            self._extensions += 1
            self.start(deadline)
        elif self._checks + 1 < deadline.progress_checks:
            self._checks += 1
            self._check_in(period)
        else:
            return deadline
        return None

    def close(self) -> None:
        self.start(None)
        del self._owner  # The two refer to each other, and need not wait for the collector.

    def _period(self, deadline: Deadline) -> float:
        return deadline.seconds(self._settings) / max(1, deadline.progress_checks)

    def _check_in(self, seconds: float) -> None:
        self._cancel_timer()
        self._due = monotonic() + seconds
        self._handle = self._owner.tell_later(seconds, CheckDeadline())

    def _cancel_timer(self) -> None:
        if self._handle:
            self._handle.cancel()
            self._handle = None
