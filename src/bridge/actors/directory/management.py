"""The five calls of the management API."""

from functools import partial

from bridge.actors.directory import rules
from bridge.actors.directory.state import UserState
from bridge.actors.messages import AboutEndpoint, Directory, Fence, Rename, Restore, Revoke
from bridge.protocol.rest import ManagedEndpoint
from bridge.store.errors import StoreUnavailable


async def list_endpoints(state: UserState) -> list[ManagedEndpoint]:
    roster = await state.services.registry.load(state.user, revoked=True)
    presence = await state.services.leases.read(state.user)
    return [rules.managed_view(roster, each, presence) for each in roster.endpoints.values()]


async def manage(state: UserState, request: AboutEndpoint, directory: Directory) -> None:
    user, machine, leases = state.user, request.machine, state.services.leases
    takeover = None
    try:
        match request:
            case Rename():
                await state.change(machine, partial(rules.rename, alias=request.alias))
                await leases.announce(user, state.roster.revision)
            case Restore():
                limit = state.services.settings.max_endpoints
                await state.change(machine, partial(rules.restore, limit=limit))
                await leases.announce(user, state.roster.revision)
            case Revoke():
                revoked = await state.change(machine, rules.revoke)
                # This runs even if nothing changed, since an earlier attempt may have failed here.
                takeover = await leases.revoke(
                    user, machine, revoked.revoked_at, revoked.generation
                )
            case _:
                await state.load(machine)
        endpoint = rules.find(state.roster, machine)
    except (rules.UnknownEndpoint, rules.EndpointLimitReached) as refusal:
        request.fail(refusal)
        return
    view = rules.managed_view(state.roster, endpoint, await leases.read(user))
    if takeover and takeover.needs_fence:
        state.fences += 1
        state.services.pubsub.tell(Fence(takeover, directory, (request, view)))
    else:
        request.answer(view)


def end_fence(request: AboutEndpoint, view: ManagedEndpoint, has_passed: bool) -> None:
    if has_passed:
        request.answer(view)
    else:
        request.fail(StoreUnavailable("the revoke could not be confirmed"))
