"""One instance's actors, and their supervision.

Connections and directories stand alone, and are made again on demand. The router and the pub/sub
actor stand or fall together, and every connection with them: a new pair starts from nothing, so no
route can outlive a gap in the subscription.
"""

import asyncio
from collections.abc import Coroutine
from time import monotonic
from typing import Any, cast

from bridge import metrics
from bridge.actors.connection.actor import ConnectionActor
from bridge.actors.connection.send_queue import QueueBudget
from bridge.actors.directory.actor import DirectoryActor
from bridge.actors.heartbeat import Heartbeat
from bridge.actors.pubsub.actor import PubSubActor
from bridge.actors.router.actor import RouterActor
from bridge.actors.router.outcomes import Ledger
from bridge.actors.runtime import Scheduler
from bridge.logs import log, log_crash
from bridge.protocol import frames, problems
from bridge.protocol.codes import CloseCode
from bridge.protocol.rules import BURST_SECONDS, MAX_FRAME_BYTES, unix_ms
from bridge.settings import Settings
from bridge.store import Stores
from bridge.store.audited import AuditedRegistry
from bridge.store.leases import Presence
from bridge.store.write_behind import Departures

RESTART_SECONDS = 0.25
DRAIN_SECONDS = 7.0
_LAG_INTERVAL = 0.1


class Node:
    router: RouterActor
    pubsub: PubSubActor

    def __init__(self, settings: Settings, stores: Stores) -> None:
        self.settings = settings
        self.stores = stores
        self.scheduler = Scheduler()
        self.connections = cast(set[ConnectionActor], self.scheduler.kinds["connection"].live)
        self.queue_budget = QueueBudget(settings)
        self.ledger = Ledger(is_verbose=settings.log_level == "debug")
        self.heartbeat = Heartbeat(self)
        self.departures = Departures(self)
        self.audited = AuditedRegistry(stores.registry)
        self.is_draining = False
        self.first_subscribed = asyncio.Event()

        self._directories: dict[str, DirectoryActor] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_stopped = False
        self._last_failure = ""
        self._terms = _terms_of_welcome(settings)

        self._start_routing(delay=0)
        self.spawn(self.heartbeat.run())
        self.spawn(self.audited.run())
        self.spawn(_measure_loop_lag())

    @property
    def is_subscribed(self) -> bool:
        return monotonic() < self.pubsub.trusted_until

    @property
    def is_serving(self) -> bool:
        return self.is_subscribed and not self.is_draining

    def directory(self, user: str) -> DirectoryActor:
        if user not in self._directories:
            self._directories[user] = DirectoryActor(self, user)
            self.heartbeat.add(self._directories[user])
        return self._directories[user]

    def forget_directory(self, directory: DirectoryActor) -> None:
        del self._directories[directory.user]
        self.heartbeat.remove(directory)

    def pass_to_directory(self, presence: Presence) -> None:
        if directory := self._directories.get(presence.user):
            directory.tell(presence)

    def welcome_frame(self, version: int) -> bytes:
        return frames.encode(frames.Welcome(version, unix_ms(), *self._terms))

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run background work that ends with the node."""
        task = self.scheduler.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log_crash("task.crashed", error)

    # Supervision of the router and the pub/sub actor.

    def _start_routing(self, delay: float) -> None:
        self.pubsub = PubSubActor(self, delay)
        self.router = RouterActor(self, self.pubsub)

    def on_subscribed(self) -> None:
        log.info("subscription.ready", instance=self.pubsub.instance)
        self._last_failure = ""
        self.first_subscribed.set()

    def on_subscribe_failed(self, reason: str) -> None:
        if reason != self._last_failure:
            self._last_failure = reason
            log.warning("store.waiting", reason=reason)

    def on_routing_stopped(self) -> None:
        self.router.stop()
        for connection in self.connections:
            connection.close(CloseCode.TRY_AGAIN_LATER, problems.SERVICE_UNAVAILABLE)
        if not self._is_stopped:
            self._start_routing(RESTART_SECONDS)

    async def shut_down(self) -> None:
        """Close every connection with 1012 and release its lease, as far as time allows."""
        self.is_draining = True
        for connection in self.connections:
            connection.close(CloseCode.RESTARTING)
        deadline = monotonic() + DRAIN_SECONDS
        while monotonic() < deadline and not self._is_drained():
            await asyncio.sleep(0.02)

        self._is_stopped = True
        for kind in self.scheduler.kinds.values():
            for actor in list(kind.live):
                actor.stop()
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks, timeout=0.5)
        self.audited.close()

    def _is_drained(self) -> bool:
        is_busy = (each.members or each.backlog() for each in self._directories.values())
        is_quiet = not self.connections and not self.pubsub.backlog() and not any(is_busy)
        return is_quiet and self.departures.is_done


def _terms_of_welcome(settings: Settings) -> tuple[frames.Heartbeat, frames.Limits]:
    def tidy(rate: float) -> float:
        return int(rate) if rate == int(rate) else rate

    return (
        frames.Heartbeat(
            round(settings.heartbeat_interval * 1000), round(settings.heartbeat_timeout * 1000)
        ),
        frames.Limits(
            max_frame_bytes=MAX_FRAME_BYTES,
            max_endpoints=settings.max_endpoints,
            endpoint_message_rate=tidy(settings.endpoint_message_rate),
            endpoint_byte_rate=settings.endpoint_byte_rate,
            user_message_rate=tidy(settings.user_message_rate),
            user_byte_rate=settings.user_byte_rate,
            burst_seconds=tidy(BURST_SECONDS),
            queue_messages=settings.queue_messages,
            queue_bytes=settings.queue_bytes,
        ),
    )


async def _measure_loop_lag() -> None:
    while True:
        started = monotonic()
        await asyncio.sleep(_LAG_INTERVAL)
        metrics.loop_lag.observe(max(0.0, monotonic() - started - _LAG_INTERVAL))
