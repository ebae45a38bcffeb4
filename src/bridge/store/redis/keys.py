"""The names of one partition's keys and channels. Every key expires."""

import itertools
from dataclasses import dataclass

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

# Twelve divide evenly among 1, 2, 3, 4, 6 or 12 masters. All instances must use the same number.
CLUSTER_PARTITIONS = 12


@dataclass(frozen=True)
class Keys:
    prefix: str
    slot: int | None = None  # In a cluster, where a hash tag in the prefix puts them all.

    @property
    def publish_command(self) -> str:
        return "PUBLISH" if self.slot is None else "SPUBLISH"

    @property
    def subscribe_command(self) -> str:
        return "SUBSCRIBE" if self.slot is None else "SSUBSCRIBE"

    def leases(self, user: str) -> str:
        return f"{self.prefix}:{{{user}}}:leases"

    def usage(self, user: str) -> str:
        return f"{self.prefix}:{{{user}}}:usage"

    def canary(self, instance: str) -> str:
        """A key that the instance keeps renewing. If it is missing, Redis has lost its data."""
        return f"{self.prefix}:canary:{instance}"

    def channel(self, instance: str) -> str:
        return f"{self.prefix}:instance:{instance}"


def cluster_keys(prefix: str) -> list[Keys]:
    """Each partition's slot is near the middle of its own twelfth of all the slots."""
    width = REDIS_CLUSTER_HASH_SLOTS / CLUSTER_PARTITIONS
    found: dict[int, Keys] = {}
    tags = itertools.count()
    while len(found) < CLUSTER_PARTITIONS:
        slot = key_slot((tag := str(next(tags))).encode())
        number, offset = divmod(slot, width)
        if 0.4 < offset / width < 0.6:
            found.setdefault(int(number), Keys(f"{prefix}:{{{tag}}}", slot))
    return [found[number] for number in range(CLUSTER_PARTITIONS)]
