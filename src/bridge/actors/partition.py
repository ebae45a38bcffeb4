"""The actors of one partition of the users: a router, a pub/sub actor, and the directories.

Users never talk across users, so partitions share no state and fail apart. The router and the
pub/sub actor restart together, and the partition's connections and directories end with them, since
their routes and links are lost.
"""

import asyncio
import itertools
from collections import defaultdict
from time import monotonic
from typing import Any, NamedTuple

from bridge import store
from bridge.actors.connection.actor import ConnectionActor, ConnectionServices
from bridge.actors.connection.send_queue import QueueBudget
from bridge.actors.connection.socket import Socket
from bridge.actors.connection.valve import Valve
from bridge.actors.directory.actor import DirectoryActor
from bridge.actors.directory.state import DirectoryServices
from bridge.actors.journal import Journal
from bridge.actors.messages import TRY_AGAIN, Directory, Router
from bridge.actors.pubsub.actor import PubSubActor
from bridge.actors.pubsub.subscription import SubscriptionStatus
from bridge.actors.rates import RateLimiter
from bridge.actors.restarts import FIRST_DELAY, CrashHistory
from bridge.actors.router.actor import RouterActor
from bridge.actors.router.outcomes import Outcomes
from bridge.actors.router.tables import RouteTables
from bridge.actors.runtime import Actor, Scheduler
from bridge.settings import Settings
from bridge.store.audited import AuditedWriter
from bridge.store.write_behind import LastSeenWriter, ReleaseWriter


class Shared(NamedTuple):
    """What all partitions of an instance have in common."""

    settings: Settings
    process_id: str
    scheduler: Scheduler
    stores: store.Stores
    writer: AuditedWriter
    last_seen: LastSeenWriter
    limiter: RateLimiter
    valve: Valve
    queue_budget: QueueBudget
    outcomes: Outcomes
    journal: Journal
    heartbeat_slots: int


class PartitionActors:
    def __init__(self, shared: Shared, partition: store.Partition) -> None:
        self.leases = partition.leases
        self.releases = ReleaseWriter(partition.leases, shared.settings.lease_ttl)
        self.subscription = SubscriptionStatus()
        self.crashes: defaultdict[str, CrashHistory] = defaultdict(CrashHistory)  # By kind.
        self._shared, self._partition = shared, partition
        self._directories: dict[str, DirectoryActor] = {}
        self._starts = itertools.count()
        self._restart: asyncio.TimerHandle | None = None
        self._start()

    @property
    def is_subscribed(self) -> bool:
        return monotonic() < self.subscription.trusted_until

    @property
    def is_idle(self) -> bool:
        return self.releases.is_done and not any(actor.backlog() for actor in self.actors())

    def routing(self) -> tuple[str, Router]:
        """The instance's name in this partition, and the router. Both change at a restart."""
        return self._name, self._router

    def connect(self, socket: Socket, user: str, cookie: str, debts: dict[str, float]) -> None:
        ConnectionActor(self._shared.scheduler, self._for_connections, socket, user, cookie, debts)

    def directory_of(self, user: str) -> Directory:
        if user not in self._directories:
            scheduler = self._shared.scheduler
            self._directories[user] = DirectoryActor(scheduler, self._for_directories, user)
        return self._directories[user]

    def actors(self) -> list[Actor[Any]]:
        return [self._router, self._pubsub, *self._directories.values()]

    def forget_directory(self, user: str) -> None:
        del self._directories[user]

    def on_stopped(self, actor: Actor[Any], has_crashed: bool) -> None:
        """Restart, if it was this partition's router or pub/sub actor."""
        if actor in (self._router, self._pubsub) and not self._restart:
            shared = self._shared
            delay = self.crashes[actor.KIND].note_crash() if has_crashed else FIRST_DELAY
            self._restart = shared.scheduler.loop.call_later(delay, self._start)
            for connection in shared.scheduler.kinds["connection"].live:
                if shared.stores.partition_of(connection.user) is self._partition:
                    connection.tell(TRY_AGAIN)
            for each in self.actors():
                each.stop()

    def cancel_restart(self) -> None:
        if self._restart:
            self._restart.cancel()

    def _start(self) -> None:
        # A request that came during the restart has made a directory with the old addresses.
        for directory in list(self._directories.values()):
            directory.stop()
        shared, self._restart = self._shared, None
        settings, scheduler, outcomes = shared.settings, shared.scheduler, shared.outcomes
        self._name = name = f"{shared.process_id}-{next(self._starts)}"
        grace = settings.outage_grace
        self._pubsub = pubsub = PubSubActor(
            scheduler, name, self._partition.bus, outcomes, self.subscription, grace
        )
        tables = RouteTables(name, shared.heartbeat_slots, grace, self.releases.release)
        self._router = router = RouterActor(scheduler, tables, pubsub, outcomes)
        pubsub.start(router)
        self._for_connections = ConnectionServices(
            *(settings, router, self.directory_of, shared.limiter),
            *(shared.valve, shared.queue_budget, outcomes, shared.journal),
        )
        self._for_directories = DirectoryServices(
            *(settings, name, router, pubsub, shared.stores.registry, shared.writer),
            *(self.leases, self.releases, shared.last_seen, shared.limiter),
        )
