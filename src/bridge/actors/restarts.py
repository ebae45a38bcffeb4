"""Restarting what has crashed: how long to wait, and when to call the crashes persistent."""

import asyncio
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any

from bridge import metrics
from bridge.logs import log_crash

FIRST_DELAY = 0.25
LONGEST_DELAY = 5.0
PERSISTENT_CRASHES = 3
# A crash after a run of this length begins a new count.
STABLE_SECONDS = 120.0


class CrashHistory:
    def __init__(self) -> None:
        self._count = 0
        self._restarted_at = self._recovered_at = 0.0

    def note_crash(self) -> float:
        """Returns the seconds to wait before the restart."""
        ran_for = monotonic() - self._restarted_at
        self._count = self._count + 1 if ran_for < STABLE_SECONDS else 1
        delay = min(FIRST_DELAY * 2.0 ** min(self._count - 1, 16), LONGEST_DELAY)
        self._restarted_at = monotonic() + delay
        # It has recovered once it has run for much longer than it did last time.
        self._recovered_at = self._restarted_at + max(LONGEST_DELAY, 2 * ran_for)
        return delay

    @property
    def is_persistent(self) -> bool:
        return self._count >= PERSISTENT_CRASHES and monotonic() < self._recovered_at


async def keep_running(
    name: str, work: Callable[[], Coroutine[Any, Any, None]], history: CrashHistory
) -> None:
    """Run work that never returns. Count and log each crash, and start it again."""
    while True:
        try:
            # Each run gets a new task, since a failed `TaskGroup` leaves its task half cancelled.
            await asyncio.create_task(work())
            raise RuntimeError("the task returned")
        except (Exception, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            metrics.task_crashes.of(name).value += 1
            log_crash("task.crashed", error, task=name)
        await asyncio.sleep(history.note_crash())
