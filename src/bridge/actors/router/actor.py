"""One actor for each instance.

Owns the leases of the users connected here, and which local connection has which generation.
Accepts parcels from connections and from other instances, and lease changes, which it applies in
the order of the subscription before it passes them to the user's directory. It calls no store.
A crash closes all of this instance's connections with 1013, and a fresh router takes over.
"""

from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING

from msgspec import Struct

from bridge.actors.directory import rules
from bridge.actors.pubsub.actor import Barrier, Bounce, Passed, PubSubActor
from bridge.actors.router.outcomes import Parcel
from bridge.actors.runtime import Actor
from bridge.protocol import problems
from bridge.protocol.codes import CloseCode
from bridge.protocol.frames import Problem
from bridge.store.leases import Lease, Presence
from bridge.store.registry import Roster

if TYPE_CHECKING:
    from bridge.actors.connection.actor import ConnectionActor
    from bridge.actors.supervisor import Node


class Attach(Struct):
    connection: "ConnectionActor"
    generation: int
    roster: Roster


class Detach(Struct):
    connection: "ConnectionActor"
    awaits_answer: bool


class Settled(Struct):
    """Any error for this connection's last messages has reached the router before this."""

    user: str
    generation: int
    is_certain: bool


class BarrierReached(Struct):
    """The connections have handled all that came before this barrier."""

    barrier: Barrier


class NewRoster(Struct):
    user: str
    roster: Roster


class Returned(Struct):
    parcel: Parcel
    problem: Problem


Message = (Parcel | Presence | Attach | Detach | Settled | NewRoster | Returned | Bounce) | (
    Barrier | BarrierReached
)


class _Table:
    """What the router knows of one user."""

    __slots__ = ("roster", "leases", "routes", "connections", "unclaimed", "sent_to")

    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self.leases: dict[str, Lease] = {}
        self.routes: dict[str, Lease] = {}  # The leases that messages may follow.
        self.connections: dict[int, ConnectionActor] = {}  # By generation.
        self.unclaimed: tuple[int, ...] = ()  # Generations whose lease has not been heard of yet.
        self.sent_to: tuple[str, ...] = ()  # The other instances that this user has sent to.


class RouterActor(Actor[Message]):
    KIND = "router"
    CAPACITY = 131_072

    def __init__(self, node: "Node", pubsub: PubSubActor) -> None:
        super().__init__(node.scheduler)
        self._node = node
        self._pubsub = pubsub
        self._instance = pubsub.instance
        self._record: Callable[[Parcel, str], None] = node.ledger.record
        self._tables: dict[str, _Table] = {}
        self._leaving: dict[tuple[str, int], ConnectionActor] = {}  # By user and generation.

    def attach(self, connection: "ConnectionActor", generation: int, roster: Roster) -> None:
        """Call before claiming the lease, so that no message for it can come first."""
        self.tell(Attach(connection, generation, roster))

    def detach(self, connection: "ConnectionActor", awaits_answer: bool) -> None:
        """Forget a connection. If its peer's close awaits an answer, settle its messages first."""
        self.tell(Detach(connection, awaits_answer))

    def update_roster(self, user: str, roster: Roster) -> None:
        self.tell(NewRoster(user, roster))

    def return_to_sender(self, parcel: Parcel, problem: Problem) -> None:
        self.tell(Returned(parcel, problem))

    def receive(self, batch: list[Message]) -> None:
        # A silent subscription may be hiding a revocation, so even local messages must stop.
        is_informed = monotonic() < self._pubsub.trusted_until
        for message in batch:
            if type(message) is not Parcel:
                self._handle(message)
            elif not is_informed:
                self._refuse(message, problems.SERVICE_UNAVAILABLE)
            elif message.origin:
                self._route_arrival(message)
            else:
                self._route(message)

    def _route(self, parcel: Parcel) -> None:
        table = self._tables.get(parcel.user)
        if table is None or parcel.source_generation not in table.connections:
            self._record(parcel, "fenced")
        elif (lease := table.routes.get(parcel.target)) is None:
            is_own = rules.is_active(table.roster, parcel.target, table.leases.get(parcel.target))
            self._refuse(parcel, problems.TARGET_OFFLINE if is_own else problems.NO_SUCH_TARGET)
        elif (target := table.connections.get(lease.generation)) is not None:
            if not target.offer(parcel):
                self._refuse(parcel, problems.TARGET_BUSY)
        elif lease.instance == self._instance:
            self._refuse(parcel, problems.TARGET_OFFLINE)
        else:
            parcel.origin, parcel.target_generation = self._instance, lease.generation
            if lease.instance not in table.sent_to:
                table.sent_to += (lease.instance,)
            if not self._pubsub.forward(lease.instance, parcel):
                self._refuse(parcel, problems.SERVICE_UNAVAILABLE)

    def _route_arrival(self, parcel: Parcel) -> None:
        table = self._tables.get(parcel.user)
        if table is None or (target := table.connections.get(parcel.target_generation)) is None:
            self._refuse(parcel, problems.STALE_ROUTE)
        elif _is_superseded(table, parcel.source, parcel.source_generation):
            self._record(parcel, "fenced")
        elif not target.offer(parcel):
            self._refuse(parcel, problems.TARGET_BUSY)

    def _refuse(self, parcel: Parcel, problem: Problem) -> None:
        self._record(parcel, problem.code)
        bounce = Bounce(parcel.user, parcel.source_generation, parcel.message_ids(), problem)
        if parcel.origin in ("", self._instance):
            self._handle(bounce)
        else:
            self._pubsub.post(parcel.origin, bounce)

    def _handle(self, message: Message) -> None:
        match message:
            case Presence() if table := self._tables.get(message.user):
                table.leases = message.leases
                self._reconcile(message.user, table)
                self._node.pass_to_directory(message)
            case NewRoster() if table := self._tables.get(message.user):
                table.roster = message.roster
                self._reconcile(message.user, table)
            case Attach(connection, generation, roster):
                table = self._tables.setdefault(connection.user, _Table(roster))
                table.connections[generation] = connection
                table.unclaimed += (generation,)
            case Detach(connection, awaits_answer):
                self._detach(connection, awaits_answer)
            case Settled(user, generation, is_certain):
                code = CloseCode.NORMAL if is_certain else CloseCode.TRY_AGAIN_LATER
                self._leaving.pop((user, generation)).close(code)
            case Returned(parcel, problem):
                self._refuse(parcel, problem)
            case Bounce(user, generation):
                table = self._tables.get(user)
                attached = table.connections.get(generation) if table else None
                if sender := attached or self._leaving.get((user, generation)):
                    sender.refuse(message.message_ids, message.problem)
            case Barrier():
                self._scheduler.tell_after_others(self, BarrierReached(message))
            case BarrierReached(Barrier(origin, token)):
                self._pubsub.post(origin, Passed(token))

    def _detach(self, connection: "ConnectionActor", awaits_answer: bool) -> None:
        if table := self._tables.get(connection.user):
            for generation, attached in list(table.connections.items()):
                if attached is connection:
                    self._forget(connection.user, table, generation)
                    if awaits_answer:
                        self._leaving[connection.user, generation] = connection
                        self._node.spawn(self._settle(connection.user, generation, table.sent_to))

    async def _settle(self, user: str, generation: int, instances: tuple[str, ...]) -> None:
        is_certain = await self._pubsub.wait_until_heard(instances, is_fence=False)
        self._scheduler.tell_after_others(self, Settled(user, generation, is_certain))

    def _reconcile(self, user: str, table: _Table) -> None:
        """Bring the routes up to date, and close the connections that have lost their lease."""
        table.routes = {
            machine: lease
            for machine, lease in table.leases.items()
            if rules.is_online(table.roster, machine, lease)
        }
        live = {lease.generation for lease in table.routes.values()}
        table.unclaimed = tuple(waiting for waiting in table.unclaimed if waiting not in live)
        for generation in table.connections.keys() - live:
            connection = table.connections[generation]
            lease = table.leases.get(connection.machine)
            is_newer = lease is not None and lease.generation > generation
            if rules.is_revoked(table.roster, connection.machine, generation) or (
                lease and is_newer and lease.revoked
            ):
                connection.close(CloseCode.REVOKED, problems.REVOKED)
            elif is_newer:
                connection.close(CloseCode.REPLACED)
            elif generation in table.unclaimed:
                continue
            else:
                connection.close(CloseCode.TRY_AGAIN_LATER, problems.SERVICE_UNAVAILABLE)
            self._forget(user, table, generation)

    def _forget(self, user: str, table: _Table, generation: int) -> None:
        del table.connections[generation]
        table.unclaimed = tuple(waiting for waiting in table.unclaimed if waiting != generation)
        if not table.connections:
            del self._tables[user]

    def on_stop(self, unhandled: list[Message]) -> None:
        for message in unhandled:
            if isinstance(message, Parcel | Returned):
                parcel = message.parcel if isinstance(message, Returned) else message
                self._record(parcel, "routing_stopped")
        self._pubsub.stop()


def _is_superseded(table: _Table, machine: str, generation: int) -> bool:
    """Replaced or revoked. A lease that merely ended keeps its generation, and its last words."""
    lease = table.leases.get(machine)
    is_replaced = lease is not None and lease.generation > generation
    return is_replaced or rules.is_revoked(table.roster, machine, generation)
