"""What the router knows of one user: their leases, and their connections on this instance."""

from msgspec.structs import replace

from bridge.actors.directory import rules
from bridge.actors.messages import TRY_AGAIN, Attach, Close, Connection
from bridge.protocol import problems
from bridge.protocol.codes import CloseCode
from bridge.store.leases import FENCE_SECONDS, NO_PRESENCE, Lease, Presence
from bridge.store.registry import NO_ROSTER, Roster

_NO_LEASES: dict[str, Lease] = {}


class Suspension:
    """Why nothing is routed for a user. It ends when none of these reasons is left."""

    __slots__ = ("since", "retry_at", "needs_leases", "needs_roster", "is_verified", "outdated")

    def __init__(self, since: float) -> None:
        self.since = since
        self.retry_at = 0.0  # When a recovery task may take this user again.
        self.needs_leases = True  # A lease change may have been missed, or a lease of ours is gone.
        self.needs_roster = False  # Redis may have forgotten a revoke or a replacement.
        self.is_verified = False  # The registry has shown that it did not.
        # Generations that the registry shows to have a later hello, with the time to close them.
        self.outdated: dict[int, float] = {}


class RouteTable:
    __slots__ = (
        *("roster", "presence", "routes", "local_routes", "attached", "unclaimed"),
        *("suspension", "awaited", "awaited_until"),
    )

    def __init__(self) -> None:
        self.roster, self.presence = NO_ROSTER, NO_PRESENCE
        self.routes = _NO_LEASES  # The leases that messages may follow, by machine id.
        self.local_routes: dict[str, Connection] = {}  # Where those on this instance lead.
        self.attached: dict[int, Attach] = {}  # By generation.
        self.unclaimed: tuple[int, ...] = ()  # Generations whose lease has not been seen yet.
        self.suspension: Suspension | None = None
        # Other instances' leases that vanished in an outage, and that they may yet reclaim.
        self.awaited, self.awaited_until = _NO_LEASES, 0.0

    def attach(self, attach: Attach) -> None:
        self.attached[attach.generation] = attach
        self.unclaimed += (attach.generation,)

    def detach(self, generation: int, close: Close | None = None) -> None:
        attach = self.attached.pop(generation)
        self.unclaimed = tuple(each for each in self.unclaimed if each != generation)
        if close:
            attach.connection.tell(close)

    def suspend(self, now: float, needs_roster: bool) -> None:
        earlier = self.suspension
        self.suspension = Suspension(earlier.since if earlier else now)
        was_in_doubt = earlier is not None and (earlier.needs_roster or earlier.is_verified)
        self.suspension.needs_roster = needs_roster or was_in_doubt

    def verify(self, roster: Roster, now: float) -> None:
        """Compare our connections with a roster that was read after Redis lost its data."""
        if suspension := self.suspension:
            suspension.needs_roster, suspension.is_verified = False, True
            suspension.needs_leases, suspension.retry_at = True, 0.0
            for generation, attach in self.attached.items():
                stored = roster.endpoints.get(attach.machine)
                if stored and stored.generation > generation:
                    # That hello may have failed. Only its lease would show that it replaced us.
                    suspension.outdated[generation] = now + FENCE_SECONDS

    def undo_rollback(self, presence: Presence) -> tuple[Presence, dict[str, Lease]]:
        """Redis may return with older data, in which a released lease is live again.

        Returns the presence with such leases ended, and those leases.
        """
        known = self.presence.leases
        revived = {
            machine: lease
            for machine, lease in presence.leases.items()
            if lease.instance
            and (old := known.get(machine))
            and not (old.instance or old.expired or old.unclaimed)
            and lease.generation <= old.generation
        }
        if revived:
            presence = replace(presence, leases=presence.leases | {m: known[m] for m in revived})
        return presence, revived

    def set_presence(self, presence: Presence, instance: str, now: float) -> None:
        awaited = {}
        for machine, old in (self.routes | self.awaited).items():
            new = presence.leases.get(machine)
            if new is None or new.generation < old.generation:
                is_lost = True
            else:
                is_lost = new.expired and (self.suspension is not None or machine in self.awaited)
            if is_lost and old.instance != instance:
                awaited[machine] = old
        if awaited and not self.awaited:
            self.awaited_until = now + FENCE_SECONDS
        self.presence, self.awaited = presence, awaited or _NO_LEASES
        if self.suspension:
            self.suspension.needs_leases = False

    def reconcile(self, now: float) -> None:
        """Update the routes, close connections that were superseded, and suspend or resume."""
        if self.awaited and now >= self.awaited_until:
            self.awaited = _NO_LEASES
        self.routes = {
            machine: lease
            for machine, lease in self.presence.leases.items()
            if rules.is_online(self.roster, machine, lease) and machine not in self.awaited
        }
        live = {lease.generation for lease in self.routes.values()}
        self.unclaimed = tuple(each for each in self.unclaimed if each not in live)
        for generation in self.attached.keys() - live:
            machine = self.attached[generation].machine
            if close := self.reason_to_close(machine, generation):
                self.detach(generation, close)
            elif generation not in self.unclaimed:
                self._note_missing_lease(self.presence.leases.get(machine), generation, now)
        if suspension := self.suspension:
            for generation, due in list(suspension.outdated.items()):
                if generation in self.attached and now >= due:
                    self.detach(generation, TRY_AGAIN)
                if generation not in self.attached:
                    del suspension.outdated[generation]
            if not (suspension.needs_leases or suspension.needs_roster or suspension.outdated):
                self.suspension = None
        self.local_routes = {
            attach.machine: attach.connection
            for generation, attach in self.attached.items()
            if generation in live
        }

    def _note_missing_lease(self, lease: Lease | None, generation: int, now: float) -> None:
        suspension = self.suspension = self.suspension or Suspension(now)
        if generation in suspension.outdated:
            return
        suspension.needs_leases = True
        is_forgotten = lease is None or lease.generation < generation
        if is_forgotten and not (suspension.is_verified or suspension.needs_roster):
            suspension.needs_roster, suspension.retry_at = True, 0.0

    def reason_to_close(self, machine: str, generation: int) -> Close | None:
        """For a connection without a live lease. None if it may yet get one."""
        lease = self.presence.leases.get(machine)
        newer = lease if lease and lease.generation > generation else None
        if rules.is_revoked(self.roster, machine, generation) or (newer and newer.revoked):
            return Close(CloseCode.REVOKED, problems.REVOKED)
        if newer:
            return TRY_AGAIN if newer.unclaimed else Close(CloseCode.REPLACED)
        is_released = lease and lease.generation == generation and not lease.expired
        return TRY_AGAIN if is_released else None

    def is_superseded(self, machine: str, generation: int) -> bool:
        """Replaced or revoked. Messages sent just before a normal close are still delivered."""
        lease = self.presence.leases.get(machine)
        is_replaced = lease is not None and lease.generation > generation
        return is_replaced or rules.is_revoked(self.roster, machine, generation)

    def presence_to_show(self) -> Presence:
        """An endpoint whose lease is awaited still shows as online."""
        if not self.awaited:
            return self.presence
        return replace(self.presence, leases=self.presence.leases | self.awaited)
