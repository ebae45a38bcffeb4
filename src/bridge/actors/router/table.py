"""What the router knows of one user: their leases, and their connections on this instance."""

from bridge.actors.directory import rules
from bridge.actors.messages import Attach, Close
from bridge.protocol import problems
from bridge.protocol.codes import CloseCode
from bridge.store.leases import Lease
from bridge.store.registry import Roster

_NO_ROSTER = Roster(0, {})


class RouteTable:
    __slots__ = ("roster", "leases", "routes", "attached", "unclaimed", "sent_to")

    def __init__(self) -> None:
        self.roster = _NO_ROSTER
        self.leases: dict[str, Lease] = {}
        self.routes: dict[str, Lease] = {}  # The leases that messages may follow.
        self.attached: dict[int, Attach] = {}  # By generation.
        self.unclaimed: tuple[int, ...] = ()  # Generations whose lease has not been seen yet.
        self.sent_to: tuple[str, ...] = ()  # The other instances that this user has sent to.

    def attach(self, attach: Attach) -> None:
        self.attached[attach.generation] = attach
        self.unclaimed += (attach.generation,)

    def detach(self, generation: int) -> None:
        del self.attached[generation]
        self.unclaimed = tuple(each for each in self.unclaimed if each != generation)

    def reconcile(self) -> None:
        """Bring the routes up to date, and close the connections that have lost their lease."""
        self.routes = {
            machine: lease
            for machine, lease in self.leases.items()
            if rules.is_online(self.roster, machine, lease)
        }
        live = {lease.generation for lease in self.routes.values()}
        self.unclaimed = tuple(each for each in self.unclaimed if each not in live)
        for generation in self.attached.keys() - live:
            attach = self.attached[generation]
            if close := self.reason_to_close(attach.machine, generation):
                attach.connection.tell(close)
                self.detach(generation)

    def reason_to_close(self, machine: str, generation: int) -> Close | None:
        """For a connection without a live lease."""
        lease = self.leases.get(machine)
        newer = lease if lease and lease.generation > generation else None
        if rules.is_revoked(self.roster, machine, generation) or (newer and newer.revoked):
            return Close(CloseCode.REVOKED, problems.REVOKED)
        if newer:
            return Close(CloseCode.REPLACED)
        if generation in self.unclaimed:
            return None
        return Close(CloseCode.TRY_AGAIN_LATER, problems.SERVICE_UNAVAILABLE)

    def is_superseded(self, machine: str, generation: int) -> bool:
        """Replaced or revoked. Messages sent just before a normal close are still delivered."""
        lease = self.leases.get(machine)
        is_replaced = lease is not None and lease.generation > generation
        return is_replaced or rules.is_revoked(self.roster, machine, generation)
