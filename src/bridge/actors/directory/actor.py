"""One actor for each user who is active on this instance.

Owns the changes to that user's endpoints and the snapshots that their connections here get.
Accepts hellos, departures, management requests and lease changes. Requests run one at a time, in
order; each batch ends with at most one snapshot. It stops when unused. A crash closes this user's
connections here with 1011, and fails their waiting requests.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct

from bridge.actors.connection.actor import JOINING, ConnectionActor
from bridge.actors.connection.inbound import Intake
from bridge.actors.connection.rates import UserRates
from bridge.actors.directory import rules
from bridge.actors.runtime import Actor, Ask
from bridge.logs import audit
from bridge.protocol import problems
from bridge.protocol.codes import CloseCode
from bridge.protocol.frames import Hello, Snapshot, encode
from bridge.protocol.rest import ManagedEndpoint
from bridge.store.errors import StoreUnavailable
from bridge.store.leases import Presence
from bridge.store.registry import Endpoint, Roster

if TYPE_CHECKING:
    from bridge.actors.supervisor import Node

# Long enough for small rate debts, which the store never hears of, to be paid.
LINGER_SECONDS = 1.0
SAVE_ATTEMPTS = 20

_NO_ROSTER = Roster(0, {})
_NO_PRESENCE = Presence("", 0, {})


class Join(Struct):
    connection: ConnectionActor
    hello: Hello
    debts: dict[str, float]


class Leave(Struct):
    connection: ConnectionActor


class Revised(Struct):
    """The registry is at this revision, which no announcement brought."""

    revision: int


class Tick(Struct):
    """Time to stop if unused, or to try again to read the registry."""


class ListAll(Ask[list[ManagedEndpoint]]):
    pass


class Show(Ask[ManagedEndpoint]):
    machine: str


class Rename(Show):
    alias: str | None


class Revoke(Show):
    pass


class Restore(Show):
    pass


Request = Join | ListAll | Show
Message = Request | Leave | Presence | Revised | Tick


class Member(Struct):
    generation: int
    debts: dict[str, float] | None  # Kept until the welcome.
    has_claimed: bool = False


class _Abandoned(Exception):
    pass


class DirectoryActor(Actor[Message]):
    KIND = "directory"
    CAPACITY = 1024

    __slots__ = (
        *("members", "roster", "_node", "_presence", "_latest"),
        *("_shown", "_rates", "_has_changed", "_ticks"),
    )

    def __init__(self, node: "Node", user: str) -> None:
        super().__init__(node.scheduler, user)
        self.members: dict[ConnectionActor, Member] = {}
        self.roster = _NO_ROSTER
        self._node = node
        self._presence = _NO_PRESENCE
        self._latest = 0  # A revision that exists, and that the roster may not have reached.
        self._shown = 0  # The hash of the last snapshot.
        self._rates = UserRates(node, user)
        self._has_changed = self._ticks = False

    def join(self, connection: ConnectionActor, hello: Hello, debts: dict[str, float]) -> None:
        if not self.offer(Join(connection, hello, debts)):
            connection.close(CloseCode.TRY_AGAIN_LATER, problems.SERVICE_UNAVAILABLE)

    def leave(self, connection: ConnectionActor) -> None:
        self.tell(Leave(connection))

    def note_revision(self, revision: int) -> None:
        self.offer(Revised(revision))

    def receive(self, batch: list[Message]) -> Awaitable[None] | None:
        requests: list[Request] = []
        for message in batch:
            match message:
                case Presence():
                    self._note_presence(message)
                case Leave(connection):
                    self._dismiss(connection)
                case Revised(revision):
                    self._latest = max(self._latest, revision)
                case Tick():
                    self._ticks = False
                    if len(batch) == 1 and not self.members:
                        self.stop()
                        return None
                case _:
                    requests.append(message)
        if requests or self._is_behind():
            return self._serve(requests)
        self._end_batch()
        return None

    async def _serve(self, requests: list[Request]) -> None:
        listing = None
        try:
            while requests:
                match request := requests[0]:
                    case Join():
                        await self._admit(request)
                    case _ if request.reply.done():
                        pass
                    case ListAll():
                        # All of a batch were asked before any is answered, so one read serves.
                        listing = listing or await self._list_all()
                        request.answer(listing)
                    case _:
                        await self._manage(request)
                del requests[0]
            if self._is_behind():
                await self._load()
        except StoreUnavailable as failure:
            # The rest would wait as long for the same answer.
            for request in requests:
                if isinstance(request, Join):
                    problem = problems.SERVICE_UNAVAILABLE
                    request.connection.close(CloseCode.TRY_AGAIN_LATER, problem)
                else:
                    request.fail(StoreUnavailable(*failure.args))
        self._end_batch()

    # Connections.

    async def _admit(self, join: Join) -> None:
        node, connection, machine = self._node, join.connection, join.hello.machine_id

        def greet(roster: Roster, machine: str, now: rules.Moment) -> Endpoint:
            # An abandoned hello must not replace the connection that its client made instead.
            if connection.state is not JOINING:
                raise _Abandoned
            limit = node.settings.max_endpoints
            return rules.greet(roster, machine, now, hello=join.hello, limit=limit)

        try:
            await self._change(machine, greet)
        except rules.EndpointRevoked:
            return connection.close(CloseCode.REVOKED, problems.REVOKED)
        except rules.EndpointLimitReached:
            return connection.close(CloseCode.POLICY_VIOLATION, problems.ENDPOINT_LIMIT)
        except rules.RegistryFull:
            return connection.close(CloseCode.POLICY_VIOLATION, problems.REGISTRY_FULL)
        except _Abandoned:
            return None

        generation, pubsub = self.roster.revision, node.pubsub
        if connection.state is not JOINING:
            return await node.stores.leases.announce(self.user, generation)
        member = self.members[connection] = Member(generation, join.debts)
        node.router.attach(connection, generation, self.roster)
        takeover = await node.stores.leases.claim(self.user, machine, generation, pubsub.instance)
        member.has_claimed = True
        if takeover.replaced:
            audit("endpoint.connection_replaced", user=self.user, machine_id=machine)
        # The welcome follows in a later turn, when the subscription has brought the lease.
        await pubsub.wait_until_heard(takeover.ousted)
        return None

    def _dismiss(self, connection: ConnectionActor) -> None:
        if member := self.members.pop(connection, None):
            self._has_changed = True
            self._node.departures.release(self.user, connection.machine, member.generation)

    # Management.

    async def _list_all(self) -> list[ManagedEndpoint]:
        roster = await self._node.stores.registry.load(self.user, revoked=True)
        presence = await self._node.stores.leases.read(self.user)
        return [rules.managed_view(roster, each, presence) for each in roster.endpoints.values()]

    async def _manage(self, request: Show) -> None:
        leases, machine = self._node.stores.leases, request.machine
        try:
            match request:
                case Rename():
                    await self._change(machine, partial(rules.rename, alias=request.alias))
                    await leases.announce(self.user, self.roster.revision)
                case Restore():
                    limit = self._node.settings.max_endpoints
                    await self._change(machine, partial(rules.restore, limit=limit))
                    await leases.announce(self.user, self.roster.revision)
                case Revoke():
                    new = await self._change(machine, rules.revoke)
                    # Even when nothing changed: an earlier attempt may have failed just here.
                    takeover = await leases.revoke(self.user, machine, new.revoked_at)
                    await self._node.pubsub.wait_until_heard(takeover.ousted)
                case _:
                    await self._load(machine)
            endpoint = rules.find(self.roster, machine)
        except (rules.UnknownEndpoint, rules.EndpointLimitReached) as refusal:
            request.fail(refusal)
        else:
            request.answer(rules.managed_view(self.roster, endpoint, await leases.read(self.user)))

    # The registry.

    async def _change(
        self, machine: str, rule: Callable[[Roster, str, rules.Moment], Endpoint]
    ) -> Endpoint:
        """Apply a rule to the newest roster, again if another instance got there first."""
        for _ in range(SAVE_ATTEMPTS):
            roster = await self._load(machine)
            now = rules.next_moment(roster, self._node.stores.registry.now())
            old, new = roster.endpoints.get(machine), rule(roster, machine, now)
            if new is old:
                return new
            if await self._node.audited.save(self.user, roster, new, revision := now.revision):
                self._adopt(
                    Roster(revision, roster.endpoints | {machine: new}, roster.stored + (not old))
                )
                return new
        raise StoreUnavailable("too many changes at once")

    async def _load(self, *also: str) -> Roster:
        machines = [*also, *(connection.machine for connection in self.members)]
        roster = await self._node.stores.registry.load(self.user, also=machines)
        for machine in roster.endpoints.keys() & self.roster.endpoints.keys():
            # Departures reach the registry late, and a snapshot must not go back in time.
            loaded, known = roster.endpoints[machine], self.roster.endpoints[machine]
            loaded.last_seen_at = max(loaded.last_seen_at, known.last_seen_at)
        self._latest = 0
        self._adopt(roster)
        return roster

    def _adopt(self, roster: Roster) -> None:
        self.roster, self._has_changed = roster, True
        if self.members:
            self._node.router.update_roster(self.user, roster)

    def _is_behind(self) -> bool:
        return bool(self.members) and self._latest > self.roster.revision

    # Snapshots.

    def _note_presence(self, presence: Presence) -> None:
        self._presence, self._has_changed = presence, True
        self._latest = max(self._latest, presence.revision)
        elsewhere = {lease.instance for lease in presence.leases.values()}
        self._rates.spans_instances = bool(elsewhere - {"", self._node.pubsub.instance})
        if self._rates.spans_instances:
            self._node.heartbeat.expect_expiry(self, presence.expires_in_ms)

    def _end_batch(self) -> None:
        if self.members and self._has_changed:
            self._has_changed = False
            self._record_departures()
            self._broadcast()
        if (not self.members or self._is_behind()) and not self._ticks:
            self._ticks = True
            self._scheduler.loop.call_later(LINGER_SECONDS, self.tell, Tick())

    def _record_departures(self) -> None:
        for machine, lease in self._presence.leases.items():
            endpoint = self.roster.endpoints.get(machine)
            if endpoint and not lease.instance and lease.seen_at > endpoint.last_seen_at:
                endpoint.last_seen_at = lease.seen_at
                self._node.departures.mark_seen(self.user, machine, lease.seen_at)

    def _broadcast(self) -> None:
        live = {lease.generation for lease in self._presence.leases.values() if lease.instance}
        audience = [pair for pair in self.members.items() if pair[1].generation in live]
        # A lease that was just claimed is on its way here, and will bring a truer snapshot.
        heard = self._presence.revision
        is_early = any(m.debts is not None and m.generation > heard for m in self.members.values())
        if is_early or not audience:
            return
        snapshot = encode(Snapshot(rules.snapshot(self.roster, self._presence)))
        is_news, self._shown = hash(snapshot) != self._shown, hash(snapshot)
        for connection, member in audience:
            if member.debts is not None:
                allowance = self._rates.allowance(connection.machine, member.debts)
                intake = Intake(
                    self._node, self.user, connection.machine, member.generation, allowance
                )
                member.debts = None
                version = self.roster.endpoints[connection.machine].protocol_version
                frames = [self._node.welcome_frame(version), snapshot]
                connection.welcome(intake, frames)
            elif is_news:
                connection.show(snapshot)

    def on_stop(self, unhandled: list[Message]) -> None:
        self._node.forget_directory(self)
        waiting = [message.connection for message in unhandled if isinstance(message, Join)]
        for connection in [*self.members, *waiting]:
            connection.close(CloseCode.INTERNAL_ERROR)
            self._dismiss(connection)
