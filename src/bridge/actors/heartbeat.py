"""Once in each heartbeat interval, for every connection: a ping, and a look at three stores.

Users are spread over the slots of a wheel, so the work is even, and each slot needs one batch for
its leases, one for its logins and one for changes to the registry that nobody announced.
"""

import asyncio
import itertools
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

from bridge.actors.connection.actor import OPEN, ConnectionActor
from bridge.actors.directory.actor import DirectoryActor
from bridge.logs import audit
from bridge.protocol import problems
from bridge.protocol.codes import CloseCode
from bridge.store.errors import StoreUnavailable

if TYPE_CHECKING:
    from bridge.actors.supervisor import Node

SLOT_SECONDS = 1.0
# How often `last_seen_at` is stored for an endpoint that stays online, in case its instance dies.
BEATS_PER_SIGHTING = 10


class Heartbeat:
    def __init__(self, node: "Node") -> None:
        self._node = node
        self._interval = node.settings.heartbeat_interval
        slots = min(max(1, round(self._interval / SLOT_SECONDS)), 1000)
        self._wheel: list[set[DirectoryActor]] = [set() for _ in range(slots)]
        self._expiries: dict[DirectoryActor, asyncio.TimerHandle] = {}

    def add(self, directory: DirectoryActor) -> None:
        self._slot_of(directory).add(directory)

    def remove(self, directory: DirectoryActor) -> None:
        self._slot_of(directory).discard(directory)
        self.expect_expiry(directory, 0)

    def expect_expiry(self, directory: DirectoryActor, in_ms: int) -> None:
        """Look again when another instance's lease runs out, if that is before the next beat."""
        if timer := self._expiries.pop(directory, None):
            timer.cancel()
        if 0 < in_ms / 1000 < self._interval and not directory.is_stopped:
            self._expiries[directory] = self._node.scheduler.loop.call_later(
                in_ms / 1000 + 0.01, lambda: self._node.spawn(self._renew([directory]))
            )

    async def run(self) -> None:
        due = monotonic()
        for turn in itertools.count():
            for position, slot in enumerate(self._wheel):
                due = max(due + self._interval / len(self._wheel), monotonic())
                await asyncio.sleep(due - monotonic())
                if directories := [directory for directory in slot if directory.members]:
                    self._beat(directories, (turn + position) % BEATS_PER_SIGHTING == 0)

    def _beat(self, directories: list[DirectoryActor], is_sighting: bool) -> None:
        node, timeout = self._node, self._node.settings.heartbeat_timeout
        connections = [each for directory in directories for each in directory.members]
        pong_due, now = monotonic() + timeout, node.stores.registry.now()
        for connection in connections:
            connection.beat(pong_due)
            if is_sighting:
                node.departures.mark_seen(connection.user, connection.machine, now)
        node.scheduler.loop.call_later(timeout, _remind, connections, pong_due)
        node.spawn(self._renew(directories))
        node.spawn(self._check_logins(connections))
        node.spawn(self._check_revisions(directories))

    def _slot_of(self, directory: DirectoryActor) -> set[DirectoryActor]:
        return self._wheel[hash(directory.user) % len(self._wheel)]

    async def _renew(self, directories: list[DirectoryActor]) -> None:
        generations = {
            directory.user: [m.generation for m in directory.members.values() if m.has_claimed]
            for directory in directories
        }
        with suppress(StoreUnavailable):
            expiries = await self._node.stores.leases.renew(generations, self._node.pubsub.instance)
            for directory, in_ms in zip(directories, expiries, strict=True):
                if in_ms or directory in self._expiries:
                    self.expect_expiry(directory, in_ms)

    async def _check_logins(self, connections: list[ConnectionActor]) -> None:
        with suppress(StoreUnavailable):
            users = await self._node.stores.sessions.users(list({c.cookie for c in connections}))
            for connection in connections:
                is_valid = users.get(connection.cookie, connection.user) == connection.user
                if not is_valid and connection.state is OPEN:
                    user, machine = connection.user, connection.machine
                    audit("endpoint.session_expired", user=user, machine_id=machine)
                    connection.close(CloseCode.SESSION_ENDED, problems.UNAUTHORIZED)

    async def _check_revisions(self, directories: list[DirectoryActor]) -> None:
        with suppress(StoreUnavailable):
            revisions = await self._node.stores.registry.revisions([d.user for d in directories])
            for directory in directories:
                if (revision := revisions.get(directory.user, 0)) > directory.roster.revision:
                    directory.note_revision(revision)


def _remind(connections: list[ConnectionActor], pong_due: float) -> None:
    for connection in connections:
        connection.remind(pong_due)
