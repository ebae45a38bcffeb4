"""Builds one instance's actors and tasks, hands each its addresses, and restarts them.

Connections and directories are made on demand, and a crash of one affects no other user. The router
and the pub/sub actor restart together, and all connections and directories end with them, since
their routes and links are lost. A task that crashes is restarted alone.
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
from bridge.actors.connection.actor import ConnectionActor, ConnectionServices
from bridge.actors.connection.send_queue import QueueBudget
from bridge.actors.connection.socket import Socket
from bridge.actors.connection.valve import Valve
from bridge.actors.directory.actor import DirectoryActor
from bridge.actors.directory.state import DirectoryServices
from bridge.actors.drain import Drain
from bridge.actors.heartbeat import Heartbeat
from bridge.actors.messages import Close, CloseGracefully, Directory, Router
from bridge.actors.pubsub.actor import REPORT_SECONDS, PubSubActor
from bridge.actors.pubsub.subscription import SubscriptionStatus
from bridge.actors.rates import RateLimiter
from bridge.actors.restarts import FIRST_DELAY, CrashHistory, keep_running
from bridge.actors.router.actor import RouterActor
from bridge.actors.router.outcomes import Outcomes
from bridge.actors.router.tables import RouteTables
from bridge.actors.runtime import Actor, Scheduler
from bridge.logs import log
from bridge.protocol import problems
from bridge.protocol.codes import CloseCode
from bridge.settings import Settings
from bridge.store import Stores
from bridge.store.audited import AuditedWriter
from bridge.store.write_behind import WriteBehind

SHUTDOWN_SECONDS = 7.0
_LAG_INTERVAL = 0.1


class Supervisor:
    def __init__(self, settings: Settings, stores: Stores) -> None:
        self.settings, self.stores = settings, stores
        self.valve = Valve()
        self.scheduler = Scheduler(self._on_stopped, self.valve.on_idle)
        self.connections = self.scheduler.kinds["connection"].live
        self.queue_budget = QueueBudget(settings)
        self.limiter = RateLimiter(settings, stores.usage)
        self.subscription = SubscriptionStatus()
        self.is_draining = self.is_stopping = False  # At most one of them holds.

        self._outcomes = Outcomes(is_verbose=settings.log_level == "debug")
        self._writer = AuditedWriter(stores.registry)
        self._write_behind = WriteBehind(stores.registry, stores.leases, settings.lease_ttl)
        self._heartbeat = heartbeat = Heartbeat(settings, stores, self._write_behind, self._routing)
        self._directories: dict[str, DirectoryActor] = {}
        self._crashes: defaultdict[str, CrashHistory] = defaultdict(CrashHistory)
        self._tasks: list[asyncio.Task[None]] = []
        self._restart: asyncio.TimerHandle | None = None

        self._start_routing()
        self.supervise("pings", partial(heartbeat.repeat, heartbeat.ping))
        self.supervise("lease_renewals", partial(heartbeat.repeat, heartbeat.renew_leases))
        self.supervise("login_checks", partial(heartbeat.repeat, heartbeat.check_logins))
        self.supervise("revision_checks", partial(heartbeat.repeat, heartbeat.check_revisions))
        self.supervise(
            "roster_recovery", partial(recovery.read_rosters, stores.registry, self._routing)
        )
        self.supervise(
            "lease_recovery", partial(recovery.reclaim_leases, stores.leases, self._routing)
        )
        self.supervise("lease_releases", self._write_behind.write_releases)
        self.supervise("last_seen_updates", self._write_behind.write_last_seen)
        self.supervise("audit_checks", self._writer.check_unconfirmed)
        self.supervise("usage_sharing", self.limiter.share_usage)
        self.supervise("loop_lag", partial(_measure_loop_lag, self.limiter))

    @property
    def is_subscribed(self) -> bool:
        return monotonic() < self.subscription.trusted_until

    @property
    def is_serving(self) -> bool:
        return self.is_subscribed and not self.is_stopping

    @property
    def crashing(self) -> list[str]:
        """The names of the tasks and actors that keep crashing."""
        return [name for name, history in self._crashes.items() if history.is_persistent]

    def connect(self, socket: Socket, user: str, cookie: str, debts: dict[str, float]) -> None:
        ConnectionActor(self.scheduler, self._for_connections, socket, user, cookie, debts)

    def directory_of(self, user: str) -> Directory:
        if user not in self._directories:
            self._directories[user] = DirectoryActor(self.scheduler, self._for_directories, user)
        return self._directories[user]

    def supervise(self, name: str, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Keep `work` running until shutdown. `name` is one of `metrics.TASKS`."""
        self._tasks.append(asyncio.create_task(keep_running(name, work, self._crashes[name])))

    def _routing(self) -> tuple[str, Router]:
        return self._instance, self._router

    def _start_routing(self) -> None:
        # A request that came during the restart has made a directory with the old addresses.
        for directory in list(self._directories.values()):
            directory.stop()
        stores, outcomes, self._restart = self.stores, self._outcomes, None
        self._instance = name = secrets.token_hex(8)
        grace = self.settings.outage_grace
        self._pubsub = pubsub = PubSubActor(
            self.scheduler, name, stores.bus, outcomes, self.subscription, grace
        )
        tables = RouteTables(name, self._heartbeat.slots, grace, self._write_behind.release)
        self._router = router = RouterActor(self.scheduler, tables, pubsub, outcomes)
        pubsub.start(router)
        self._for_connections = ConnectionServices(
            self.settings,
            router,
            self.directory_of,
            self.limiter,
            self.valve,
            self.queue_budget,
            outcomes,
        )
        self._for_directories = DirectoryServices(
            *(self.settings, name, router, pubsub, stores.registry, self._writer),
            *(stores.leases, self._write_behind, self.limiter),
        )

    def _on_stopped(self, actor: Actor[Any], has_crashed: bool) -> None:
        if isinstance(actor, DirectoryActor):
            del self._directories[actor.user]
        elif isinstance(actor, RouterActor | PubSubActor) and not self._restart:
            delay = self._crashes[actor.KIND].note_crash() if has_crashed else FIRST_DELAY
            self._restart = self.scheduler.loop.call_later(delay, self._start_routing)
            self._close_all(Close(CloseCode.TRY_AGAIN_LATER, problems.SERVICE_UNAVAILABLE))
            for each in self._routing_actors():
                each.stop()

    def _routing_actors(self) -> list[Actor[Any]]:
        return [self._router, self._pubsub, *self._directories.values()]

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
        if self._restart:
            self._restart.cancel()
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks, timeout=0.5)
        self._writer.close()

    def _is_idle(self) -> bool:
        is_busy = self.connections or any(actor.backlog() for actor in self._routing_actors())
        return not is_busy and self._write_behind.is_done


async def _measure_loop_lag(limiter: RateLimiter) -> None:
    while True:
        started = monotonic()
        limiter.tick(started, next_due=started + _LAG_INTERVAL)
        await asyncio.sleep(_LAG_INTERVAL)
        metrics.loop_lag.observe(max(0.0, monotonic() - started - _LAG_INTERVAL))
