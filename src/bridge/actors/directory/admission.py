"""Letting a connection in: register its endpoint, claim its lease, and fence any older one."""

from bridge.actors.directory import rules
from bridge.actors.directory.state import Member, UserState
from bridge.actors.messages import Attach, AwaitFence, Close, Connection, Directory, Join, NewRoster
from bridge.actors.runtime import NoAnswer
from bridge.logs import audit
from bridge.protocol import problems
from bridge.protocol.codes import CloseCode
from bridge.store.errors import StoreUnavailable
from bridge.store.leases import FENCE_SECONDS, Takeover
from bridge.store.registry import Endpoint, Roster

_REFUSALS = {
    rules.EndpointRevoked: Close(CloseCode.REVOKED, problems.REVOKED),
    rules.EndpointLimitReached: Close(CloseCode.POLICY_VIOLATION, problems.ENDPOINT_LIMIT),
    rules.RegistryFull: Close(CloseCode.POLICY_VIOLATION, problems.REGISTRY_FULL),
}


class _Abandoned(Exception):
    pass


async def admit(state: UserState, join: Join, directory: Directory) -> None:
    """The welcome follows in a later turn, when the subscription has brought the new lease."""
    services, user, machine = state.services, state.user, join.hello.machine_id

    def register(roster: Roster, machine: str, now: rules.Moment) -> Endpoint:
        # An abandoned hello must not replace the connection that its client has made since.
        if join.abandoned.is_set():
            raise _Abandoned
        return rules.register(roster, machine, now, join.hello, services.settings.max_endpoints)

    try:
        await state.change(machine, register)
    except _Abandoned:
        return
    except tuple(_REFUSALS) as refusal:
        join.connection.tell(_REFUSALS[type(refusal)])
        return
    generation = state.roster.revision
    if join.abandoned.is_set():
        await services.leases.announce(user, generation)
        return
    state.members[join.connection] = Member(machine, generation)
    services.router.tell(Attach(user, machine, generation, join.cookie, join.connection, directory))
    services.router.tell(NewRoster(user, state.roster))
    takeover = await services.leases.claim(user, machine, generation, services.instance)
    if takeover.replaced:
        audit("endpoint.connection_replaced", user=user, machine_id=machine)
    await await_fence(state, takeover)


async def await_fence(state: UserState, takeover: Takeover) -> None:
    if takeover.instances_to_fence:
        try:
            question = AwaitFence(takeover.instances_to_fence)
            await state.services.pubsub.ask(question, 2 * FENCE_SECONDS)
        except NoAnswer:
            raise StoreUnavailable("the old connection's instance could not be asked") from None


def dismiss(state: UserState, connection: Connection) -> None:
    if member := state.members.pop(connection, None):
        state.has_changed = True
        state.services.write_behind.release(state.user, member.machine, member.generation)
