"""Staying under the bridge's rate limits: its buckets, mirrored with a margin.

As there, a bucket is a debt in seconds that time pays off.
"""

import math

from bridge.protocol.frames import Limits
from bridge.protocol.rules import BURST_SECONDS

RATE_SHARE = 0.95
# The rest of the bridge's burst absorbs frames that the network bunches up, and the odd ping.
BURST_SHARE = 0.6


class Pacer:
    """Outlives connections, since reconnecting refills nothing."""

    def __init__(self) -> None:
        self._message_cost = self._byte_cost = 0.0
        self._burst = BURST_SECONDS * BURST_SHARE
        self._messages_paid_at = self._bytes_paid_at = -math.inf

    def adopt(self, limits: Limits) -> None:
        self._message_cost = _cost(limits.endpoint_message_rate, limits.user_message_rate)
        self._byte_cost = _cost(limits.endpoint_byte_rate, limits.user_byte_rate)
        self._burst = (limits.burst_seconds or BURST_SECONDS) * BURST_SHARE

    def take(self, size: int, now: float) -> float:
        """Pay for a frame and return 0, or pay nothing and return the seconds to wait."""
        messages_paid_at = max(self._messages_paid_at, now) + self._message_cost
        bytes_paid_at = max(self._bytes_paid_at, now) + size * self._byte_cost
        if max(messages_paid_at, bytes_paid_at) - now > self._burst:
            # A frame that costs more than a whole burst passes once its bucket is clear.
            wait = max(
                min(messages_paid_at - self._burst, self._messages_paid_at) - now,
                min(bytes_paid_at - self._burst, self._bytes_paid_at) - now,
            )
            if wait > 0:
                return wait
        self._messages_paid_at, self._bytes_paid_at = messages_paid_at, bytes_paid_at
        return 0.0

    def pause(self, seconds: float, now: float) -> None:
        """Admit nothing for so long, and then go on without a burst, which would be refused."""
        paid_at = now + seconds + self._burst
        self._messages_paid_at = max(self._messages_paid_at, paid_at)
        self._bytes_paid_at = max(self._bytes_paid_at, paid_at)


def _cost(*rates: float | None) -> float:
    return max((1 / (rate * RATE_SHARE) for rate in rates if rate and rate > 0), default=0.0)
