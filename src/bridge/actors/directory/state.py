"""What a directory knows of its user, and how it reads and changes that in the registry."""

from asyncio import Event
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from bridge.actors.directory import rules
from bridge.actors.messages import Connection, NewRoster, PubSub, Router
from bridge.actors.rates import RateLimiter
from bridge.settings import Settings
from bridge.store.audited import AuditedWriter
from bridge.store.errors import StoreUnavailable
from bridge.store.leases import NO_PRESENCE, Leases
from bridge.store.registry import NO_ROSTER, Endpoint, Registry, Roster
from bridge.store.write_behind import LastSeenWriter, ReleaseWriter

SAVE_ATTEMPTS = 20


class DirectoryServices(NamedTuple):
    settings: Settings
    instance: str
    router: Router
    pubsub: PubSub
    registry: Registry
    writer: AuditedWriter
    leases: Leases
    releases: ReleaseWriter
    last_seen: LastSeenWriter
    limiter: RateLimiter


class Member(Struct, gc=False):
    """One of the user's connections on this instance."""

    machine: str
    generation: int
    has_passed_fence: bool = False  # No older connection of this endpoint can still be routing.
    is_welcomed: bool = False


class UserState:
    __slots__ = (
        *("user", "services", "members", "roster", "presence"),
        *("known_revision", "has_changed", "snapshot_hash", "fences"),
    )

    def __init__(self, user: str, services: DirectoryServices) -> None:
        self.user, self.services = user, services
        self.members: dict[Connection, Member] = {}
        self.roster, self.presence = NO_ROSTER, NO_PRESENCE
        self.known_revision = 0  # The newest that we have heard of. The roster may be older.
        self.has_changed = False  # Since the last snapshot.
        self.snapshot_hash = 0
        self.fences = 0  # How many we have asked for that have not ended yet.

    @property
    def is_behind(self) -> bool:
        return bool(self.members) and self.known_revision > self.roster.revision

    async def load(self, *also: str, unless: Event | None = None) -> Roster:
        machines = [*also, *(member.machine for member in self.members.values())]
        loaded = await self.services.registry.load(self.user, also=machines, unless=unless)
        self.known_revision = 0
        # `last_seen_at` reaches the registry late, and a snapshot must not go back in time.
        seen = {machine: known.last_seen_at for machine, known in self.roster.endpoints.items()}
        self._adopt(rules.with_last_seen(loaded, seen))
        return self.roster

    async def change(
        self,
        machine: str,
        rule: Callable[[Roster, str, rules.Moment], Endpoint],
        unless: Event | None = None,
    ) -> Endpoint:
        """Apply a rule to the newest roster, and again if another instance got there first."""
        for _ in range(SAVE_ATTEMPTS):
            roster = await self.load(machine, unless=unless)
            now = rules.next_moment(roster, self.services.registry.now())
            old, new = roster.endpoints.get(machine), rule(roster, machine, now)
            if new is old:
                return new
            if await self.services.writer.save(self.user, roster, new, now.revision, unless):
                endpoints, stored = roster.endpoints | {machine: new}, roster.stored + (not old)
                self._adopt(Roster(now.revision, endpoints, stored))
                return new
        raise StoreUnavailable("too many changes at once")

    def _adopt(self, roster: Roster) -> None:
        self.roster, self.has_changed = roster, True
        if self.members:
            self.services.router.tell(NewRoster(self.user, roster))
