"""Letting a connection in: register its endpoint, claim its lease, and fence any older one."""

from bridge.actors.directory import rules
from bridge.actors.directory.state import Member, UserState
from bridge.actors.messages import (
    TRY_AGAIN,
    Attach,
    Close,
    Connection,
    Directory,
    Fence,
    Join,
    NewRoster,
)
from bridge.logs import audit
from bridge.protocol import problems
from bridge.protocol.codes import CloseCode
from bridge.store.errors import Abandoned
from bridge.store.registry import Endpoint, Roster

_REFUSALS = {
    rules.EndpointRevoked: Close(CloseCode.REVOKED, problems.REVOKED),
    rules.EndpointLimitReached: Close(CloseCode.POLICY_VIOLATION, problems.ENDPOINT_LIMIT),
    rules.RegistryFull: Close(CloseCode.POLICY_VIOLATION, problems.REGISTRY_FULL),
}


async def admit(state: UserState, join: Join, directory: Directory) -> None:
    """The welcome follows in a later turn, when the new lease has come and the fence has passed."""
    services, user, machine = state.services, state.user, join.hello.machine_id
    previous = 0  # The generation of this endpoint's last hello.

    def register(roster: Roster, machine: str, now: rules.Moment) -> Endpoint:
        nonlocal previous
        previous = known.generation if (known := roster.endpoints.get(machine)) else 0
        # An abandoned hello must not replace the connection that its client has made since.
        if join.abandoned.is_set():
            raise Abandoned
        return rules.register(roster, machine, now, join.hello, services.settings.max_endpoints)

    try:
        await state.change(machine, register, unless=join.abandoned)
    except Abandoned:
        return
    except tuple(_REFUSALS) as refusal:
        join.connection.tell(_REFUSALS[type(refusal)])
        return
    generation = state.roster.revision
    if join.abandoned.is_set():
        await services.leases.announce(user, generation)
        return
    member = state.members[join.connection] = Member(machine, generation)
    services.router.tell(Attach(user, machine, generation, join.cookie, join.connection, directory))
    services.router.tell(NewRoster(user, state.roster))
    takeover = await services.leases.claim(user, machine, generation, services.instance, previous)
    if takeover.replaced:
        audit("endpoint.connection_replaced", user=user, machine_id=machine)
    if takeover.needs_fence:
        state.fences += 1
        services.pubsub.tell(Fence(takeover, directory, join.connection))
    else:
        member.has_passed_fence = True


def end_fence(state: UserState, connection: Connection, has_passed: bool) -> None:
    if not has_passed:
        connection.tell(TRY_AGAIN)
    elif member := state.members.get(connection):
        member.has_passed_fence = state.has_changed = True


def dismiss(state: UserState, connection: Connection) -> None:
    if member := state.members.pop(connection, None):
        state.has_changed = True
        services = state.services
        services.releases.release(state.user, member.machine, member.generation)
        services.last_seen.mark_seen(state.user, member.machine, services.registry.now())
