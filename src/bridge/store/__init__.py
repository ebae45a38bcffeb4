"""Narrow interfaces to what an instance shares with others, and two sets of back ends.

`production` opens PostgreSQL and Redis; `local` opens SQLite and memory, for `bridge dev`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from zlib import crc32

from bridge.store.admin import AdminStore
from bridge.store.bus import Bus
from bridge.store.leases import Leases
from bridge.store.registry import Registry
from bridge.store.sessions import Sessions
from bridge.store.usage import Usage


@dataclass(frozen=True, eq=False)
class Partition:
    """All that a fixed share of the users keeps in Redis. It can fail while the others work."""

    leases: Leases
    bus: Bus
    usage: Usage


@dataclass(frozen=True)
class Stores:
    registry: Registry
    partitions: Sequence[Partition]
    sessions: Sessions
    admin: AdminStore | None = None  # `bridge dev` has no fleet to manage.
    are_sessions_in_cluster: bool = False

    def partition_of(self, user: str) -> Partition:
        return self.partitions[partition_number(user, len(self.partitions))]


def partition_number(user: str, count: int) -> int:
    """Every instance, of every release, must choose the same one."""
    return crc32(user.encode()) % count
