"""Keeps sending under the bridge's rate limits, by running the same token buckets with a margin.

Each bucket is stored as the time at which it will be full again. A frame moves that time later by
its cost in seconds, and must wait if that would put it more than one burst into the future.
"""

import math

from bridge.protocol.frames import Limits
from bridge.protocol.rules import BURST_SECONDS, MAX_FRAME_BYTES

RATE_SHARE = 0.95
# The rest of the burst is left for heartbeat pings, and for frames that arrive bunched together.
BURST_SHARE = 0.6
# A ping follows every so many bytes, so that pongs keep arriving during a slow upload. The bridge
# counts each ping as a message.
BYTES_PER_PING = 32 * 1024


class Pacer:
    """One pacer serves all of an agent's connections, since reconnecting refills no bucket."""

    def __init__(self) -> None:
        self.bytes_per_ping = BYTES_PER_PING
        self._message_cost = self._byte_cost = 0.0
        self._burst = BURST_SECONDS * BURST_SHARE
        self._messages_full_at = self._bytes_full_at = -math.inf

    def set_limits(self, limits: Limits) -> None:
        self._message_cost = _cost(limits.endpoint_message_rate, limits.user_message_rate)
        self._byte_cost = _cost(limits.endpoint_byte_rate, limits.user_byte_rate)
        self._burst = (limits.burst_seconds or BURST_SECONDS) * BURST_SHARE
        # Under a very low message rate, the pings of one frame must still fit in half a burst.
        spacing = MAX_FRAME_BYTES * self._message_cost / (self._burst / 2)
        self.bytes_per_ping = max(BYTES_PER_PING, math.ceil(spacing))

    def take(self, size: int, now: float) -> float:
        """Count a frame and return 0, or count nothing and return the seconds to wait."""
        messages = 1 + size / self.bytes_per_ping
        messages_full_at = max(self._messages_full_at, now) + messages * self._message_cost
        bytes_full_at = max(self._bytes_full_at, now) + size * self._byte_cost
        # A frame that costs more than a whole burst passes once its bucket is full.
        ready_at = max(
            min(messages_full_at - self._burst, self._messages_full_at),
            min(bytes_full_at - self._burst, self._bytes_full_at),
        )
        if ready_at > now:
            return ready_at - now
        self._messages_full_at, self._bytes_full_at = messages_full_at, bytes_full_at
        return 0.0

    def pause(self, seconds: float, now: float) -> None:
        """Allow nothing for `seconds`. Then resume with empty buckets, since a burst would fail."""
        full_at = now + seconds + self._burst
        self._messages_full_at = max(self._messages_full_at, full_at)
        self._bytes_full_at = max(self._bytes_full_at, full_at)


def _cost(*rates: float | None) -> float:
    return max((1 / (rate * RATE_SHARE) for rate in rates if rate and rate > 0), default=0.0)
