"""Detects that the computer has slept. On most systems, timers simply stop during sleep."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

CHECK_SECONDS = 0.25
# A longer gap on the wall clock between two checks counts as sleep. Setting the clock forward looks
# the same, so waking is a reason to test a connection, never to drop it.
SLEEP_SECONDS = 5.0


class WakeWatch:
    """Watches the wall clock for as long as its `with` block lasts."""

    def __init__(self) -> None:
        self.woke_at = -math.inf  # This is a time on the monotonic clock.
        self._timeouts: set[asyncio.Timeout] = set()

    def __enter__(self) -> Self:
        self._check(time.time())
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()

    @asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[None]:
        """Like `asyncio.timeout`, but it also expires when the computer wakes."""
        async with asyncio.timeout(seconds) as timeout:
            self._timeouts.add(timeout)
            try:
                yield
            finally:
                self._timeouts.remove(timeout)

    def _check(self, last_checked: float) -> None:
        now, loop = time.time(), asyncio.get_running_loop()
        if now - last_checked > SLEEP_SECONDS:
            self.woke_at = time.monotonic()
            for timeout in self._timeouts:
                if not timeout.expired():
                    timeout.reschedule(loop.time())
        self._timer = loop.call_later(CHECK_SECONDS, self._check, now)
