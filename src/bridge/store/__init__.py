"""Narrow interfaces to what an instance shares with others, and two sets of back ends.

`production` opens PostgreSQL and Redis; `local` opens SQLite and memory, for `bridge dev`.
"""

from dataclasses import dataclass

from bridge.store.bus import Bus
from bridge.store.leases import Leases
from bridge.store.registry import Registry
from bridge.store.sessions import Sessions
from bridge.store.usage import Usage


@dataclass(frozen=True)
class Stores:
    registry: Registry
    leases: Leases
    bus: Bus
    usage: Usage
    sessions: Sessions
