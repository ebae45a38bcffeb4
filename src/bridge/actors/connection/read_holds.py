"""Why the instance is not reading one socket: any of `metrics.THROTTLE_REASONS`."""

from time import monotonic

from bridge import metrics


class ReadHolds:
    """A reason can be held more than once: each link that is out of credit adds its own."""

    __slots__ = ("reasons", "since")

    def __init__(self) -> None:
        self.reasons: tuple[str, ...] = ()
        self.since = 0.0  # When the socket was last stopped.

    def add(self, reason: str) -> None:
        if not self.reasons:
            self.since = monotonic()
        if reason not in self.reasons:
            metrics.throttled_connections.of(reason).value += 1
            metrics.read_pauses.of(reason).value += 1
        self.reasons += (reason,)

    def remove(self, reason: str) -> bool:
        """Whether that was the last hold."""
        if reason not in self.reasons:
            return False
        at = self.reasons.index(reason)
        self.reasons = self.reasons[:at] + self.reasons[at + 1 :]
        if reason not in self.reasons:
            metrics.throttled_connections.of(reason).value -= 1
        return not self.reasons

    def clear(self) -> None:
        for reason in self.reasons:
            self.remove(reason)
