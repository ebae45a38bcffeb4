"""The names of one partition's keys and channels. Every key expires."""

import itertools
from dataclasses import dataclass

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

# Twelve divide evenly among 1, 2, 3, 4, 6 or 12 masters. All instances must use the same number.
CLUSTER_PARTITIONS = 12


@dataclass(frozen=True)
class Keys:
    prefix: str
    is_sharded: bool = False  # In a cluster, a hash tag in the prefix puts them all in one slot.

    @property
    def publish_command(self) -> str:
        return "SPUBLISH" if self.is_sharded else "PUBLISH"

    @property
    def subscribe_command(self) -> str:
        return "SSUBSCRIBE" if self.is_sharded else "SUBSCRIBE"

    def leases(self, user: str) -> str:
        return f"{self.prefix}:{{{user}}}:leases"

    def usage(self, user: str) -> str:
        return f"{self.prefix}:{{{user}}}:usage"

    def history(self, user: str) -> str:
        return f"{self.prefix}:{{{user}}}:history"

    @property
    def processes(self) -> str:
        return f"{self.prefix}:processes"

    @property
    def commands(self) -> str:
        return f"{self.prefix}:commands"

    def trace(self, trace_id: str) -> str:
        return f"{self.prefix}:trace:{trace_id}"

    def canary(self, instance: str) -> str:
        """A key that the instance counts up. If the count falls back, Redis has lost data."""
        return f"{self.prefix}:canary:{instance}"

    def channel(self, instance: str) -> str:
        return f"{self.prefix}:instance:{instance}"


def cluster_keys(prefix: str) -> dict[int, Keys]:
    """By slot. Each partition's is near the middle of its own twelfth of all the slots."""
    width = REDIS_CLUSTER_HASH_SLOTS / CLUSTER_PARTITIONS
    found: dict[int, tuple[int, Keys]] = {}
    tags = itertools.count()
    while len(found) < CLUSTER_PARTITIONS:
        slot = key_slot((tag := str(next(tags))).encode())
        number, offset = divmod(slot, width)
        if 0.4 < offset / width < 0.6:
            found.setdefault(int(number), (slot, Keys(f"{prefix}:{{{tag}}}", is_sharded=True)))
    return dict(sorted(found.values()))
