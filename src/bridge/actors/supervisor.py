"""Builds one instance's actors and tasks, hands each its addresses, and restarts them.

Connections and directories are made on demand, and a crash of one affects no other user. Each
partition restarts its own router and pub/sub actor. A task that crashes is restarted alone.
"""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Callable, Coroutine
from functools import partial
from time import monotonic
from typing import Any

from bridge import metrics
from bridge.actors import recovery
from bridge.actors.connection.actor import ConnectionActor
from bridge.actors.connection.coalescing import Coalescer
from bridge.actors.connection.send_queue import QueueBudget
from bridge.actors.connection.socket import Socket
from bridge.actors.connection.valve import Valve
from bridge.actors.directory.actor import DirectoryActor
from bridge.actors.drain import Drain
from bridge.actors.heartbeat import Heartbeat
from bridge.actors.journal import Journal
from bridge.actors.messages import Close, CloseGracefully, Directory
from bridge.actors.partition import PartitionActors, Shared
from bridge.actors.pubsub.actor import REPORT_SECONDS
from bridge.actors.pubsub.subscription import TRUST_SECONDS
from bridge.actors.rates import RateLimiter
from bridge.actors.restarts import CrashHistory, keep_running
from bridge.actors.router.outcomes import Outcomes
from bridge.actors.runtime import Actor, Scheduler
from bridge.logs import log
from bridge.settings import Settings
from bridge.store import Stores
from bridge.store.audited import AuditedWriter
from bridge.store.write_behind import LastSeenWriter

SHUTDOWN_SECONDS = 7.0
_LAG_INTERVAL = 0.1


class Supervisor:
    def __init__(self, settings: Settings, stores: Stores) -> None:
        self.settings, self.stores = settings, stores
        self.valve = Valve()
        self.scheduler = Scheduler(self._on_stopped, Coalescer(self.valve).on_idle)
        self.connections = self.scheduler.kinds["connection"].live
        self.queue_budget = QueueBudget(settings)
        self.limiter = RateLimiter(settings, lambda user: stores.partition_of(user).usage)
        self.process_id = secrets.token_hex(6)
        self.is_draining = self.is_stopping = False  # They are never both true.

        self._writer = AuditedWriter(stores.registry)
        self._last_seen = LastSeenWriter(stores.registry)
        self._crashes: defaultdict[str, CrashHistory] = defaultdict(CrashHistory)
        self._tasks: list[asyncio.Task[None]] = []
        heartbeat = Heartbeat(settings, stores, self._last_seen)
        self.journal = journal = Journal(stores.admin, settings.log_level == "debug")
        shared = Shared(
            *(settings, self.process_id, self.scheduler, stores, self._writer, self._last_seen),
            *(self.limiter, self.valve, self.queue_budget, Outcomes(journal), journal),
            heartbeat.slots,
        )
        self._partitions = {each: PartitionActors(shared, each) for each in stores.partitions}
        self._start_tasks(heartbeat)

    def _start_tasks(self, heartbeat: Heartbeat) -> None:
        for partition in self._partitions.values():
            leases, routing = partition.leases, partition.routing
            renew = partial(heartbeat.renew_leases, leases, routing)
            self.supervise("lease_renewals", partial(heartbeat.repeat, renew, [routing]))
            self.supervise("lease_recovery", partial(recovery.reclaim_leases, leases, routing))
            self.supervise("lease_releases", partition.releases.run)
            read_rosters = partial(recovery.read_rosters, self.stores.registry, routing)
            self.supervise("roster_recovery", read_rosters)
        everyone = [partition.routing for partition in self._partitions.values()]
        self.supervise("pings", partial(heartbeat.repeat, heartbeat.ping, everyone))
        self.supervise("login_checks", partial(heartbeat.repeat, heartbeat.check_logins, everyone))
        check_revisions = partial(heartbeat.repeat, heartbeat.check_revisions, everyone)
        self.supervise("revision_checks", check_revisions)
        self.supervise("last_seen_updates", self._last_seen.run)
        self.supervise("audit_checks", self._writer.check_unconfirmed)
        self.supervise("usage_sharing", self.limiter.share_usage)
        self.supervise("loop_lag", partial(_measure_loop_lag, self.limiter))
        if admin := self.stores.admin:
            self.supervise("history_writes", partial(self.journal.write_histories, admin))
            self.supervise("trace_writes", partial(self.journal.write_traces, admin))

    async def wait_until_subscribed(self) -> None:
        """One partition is enough, but the others get a moment, or their users would be refused."""
        while not self.is_subscribed:
            await asyncio.sleep(0.005)
        deadline = monotonic() + TRUST_SECONDS
        while self.partitions_down and monotonic() < deadline:
            await asyncio.sleep(0.005)

    @property
    def partitions_down(self) -> int:
        return sum(not partition.is_subscribed for partition in self._partitions.values())

    @property
    def is_subscribed(self) -> bool:
        """Whether any partition works."""
        return any(partition.is_subscribed for partition in self._partitions.values())

    def is_subscribed_for(self, user: str) -> bool:
        return self._partition_of(user).is_subscribed

    @property
    def is_serving(self) -> bool:
        return self.is_subscribed and not self.is_stopping

    @property
    def state(self) -> str:
        if self.is_stopping or self.is_draining:
            return "stopping" if self.is_stopping else "draining"
        return "serving" if self.is_subscribed else "unsubscribed"

    @property
    def crashing(self) -> list[str]:
        """The names of the tasks and actors that keep crashing."""
        histories = self._crashes, *(partition.crashes for partition in self._partitions.values())
        return sorted({name for each in histories for name in each if each[name].is_persistent})

    def connect(self, socket: Socket, user: str, cookie: str, debts: dict[str, float]) -> None:
        self._partition_of(user).connect(socket, user, cookie, debts)

    def directory_of(self, user: str) -> Directory:
        return self._partition_of(user).directory_of(user)

    def supervise(self, name: str, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Keep `work` running until shutdown. `name` is one of `metrics.TASKS`."""
        self._tasks.append(asyncio.create_task(keep_running(name, work, self._crashes[name])))

    def _partition_of(self, user: str) -> PartitionActors:
        return self._partitions[self.stores.partition_of(user)]

    def _on_stopped(self, actor: Actor[Any], has_crashed: bool) -> None:
        if isinstance(actor, DirectoryActor):
            self._partition_of(actor.user).forget_directory(actor.user)
        elif not isinstance(actor, ConnectionActor):
            for partition in self._partitions.values():
                partition.on_stopped(actor, has_crashed)

    def _close_all(self, close: Close | CloseGracefully) -> None:
        for connection in self.connections:
            connection.tell(close)

    def start_drain(self) -> None:
        """Refuse new connections, and close the others over `drain_seconds`. Safe to repeat."""
        if not (self.is_draining or self.is_stopping):
            self.is_draining, seconds = True, self.settings.drain_seconds
            log.info("bridge.draining", connections=len(self.connections), seconds=seconds)
            self.supervise("drain", Drain(self.connections, seconds).run)

    async def shut_down(self) -> None:
        """Close every connection with 1012 and release its lease, as far as time allows."""
        self.is_draining, self.is_stopping = False, True
        self._close_all(CloseGracefully())
        deadline = monotonic() + SHUTDOWN_SECONDS
        while monotonic() < deadline and not self._is_idle():
            await asyncio.sleep(0.02)
        await asyncio.sleep(2 * REPORT_SECONDS)  # Other instances are owed our last reports.

        for kind in self.scheduler.kinds.values():
            for actor in list(kind.live):
                actor.stop()
        for partition in self._partitions.values():
            partition.cancel_restart()
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks, timeout=0.5)
        self._writer.close()
        self.journal.close()

    def _is_idle(self) -> bool:
        has_ended = not self.connections and self._last_seen.is_done and self.journal.is_written
        return has_ended and all(partition.is_idle for partition in self._partitions.values())


async def _measure_loop_lag(limiter: RateLimiter) -> None:
    while True:
        started = monotonic()
        limiter.tick(started, next_due=started + _LAG_INTERVAL)
        await asyncio.sleep(_LAG_INTERVAL)
        metrics.loop_lag.observe(max(0.0, monotonic() - started - _LAG_INTERVAL))
