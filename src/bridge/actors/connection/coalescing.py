"""Letting reads gather between two runs of the actors, while many endpoints are sending.

Waking the process for one small message costs more than routing it, and so does a publish that
carries only one. As with a network card's interrupt coalescing, a short pause shares those costs.
A few senders never cause a pause, since they may be waiting for each other's answers.
"""

from time import monotonic

from bridge.actors.connection.valve import READ_COST, Valve

# While the instance is busy, the actors begin on new input at most this often.
INTERVAL_SECONDS = 0.002
# It is busy if so many sockets sent something in the last window. A pause then gathers some reads.
BUSY_SOCKETS, WINDOW_SECONDS = 64, 0.1
# A run with this much input would gain nothing from more.
ENOUGH_LOAD = 64 * READ_COST


class Coalescer:
    def __init__(self, valve: Valve) -> None:
        self._valve = valve
        self._is_busy = False
        self._window_began = self._polled_at = 0.0

    def on_idle(self) -> float:
        """The actors have handled all that was read. Returns the seconds to pause, if any."""
        valve, load = self._valve, self._valve.load
        valve.on_idle()
        if not load:
            return 0.0
        now = monotonic()
        if (window := now - self._window_began) >= WINDOW_SECONDS:
            self._is_busy = len(valve.senders) >= BUSY_SOCKETS * window / WINDOW_SECONDS
            self._window_began = now
            valve.senders.clear()
        pause = self._polled_at + INTERVAL_SECONDS - now
        if not self._is_busy or pause <= 0 or load >= ENOUGH_LOAD or valve.waiting:
            pause = 0.0
        self._polled_at = now + pause
        return pause
