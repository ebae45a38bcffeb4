"""The store calls that bring suspended users back. The router decides who needs which.

These are two tasks, so that an outage of PostgreSQL delays only the users who need it. The router
offers a user again if a call fails.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from bridge.actors.messages import ConnectedUser, ListSuspended, Router, Verified
from bridge.actors.runtime import NoAnswer
from bridge.store.errors import StoreUnavailable
from bridge.store.leases import Leases, Reclaim
from bridge.store.registry import Registry

CurrentRouting = Callable[[], tuple[str, Router]]


async def read_rosters(registry: Registry, current_routing: CurrentRouting) -> None:
    """After Redis has lost data, only the registry can show who was revoked or replaced."""
    async for interruptions, users in _suspended(current_routing, needs_roster=True):
        with suppress(StoreUnavailable):
            wanted = {each.user: [attach.machine for attach in each.attached] for each in users}
            rosters = await registry.load_many(wanted)
            current_routing()[1].tell(Verified(interruptions, rosters))


async def reclaim_leases(leases: Leases, current_routing: CurrentRouting) -> None:
    """The result comes over the subscription, in order with every other lease change."""
    async for _, users in _suspended(current_routing, needs_roster=False):
        with suppress(StoreUnavailable):
            reclaims = [
                Reclaim(
                    each.user, [(a.machine, a.generation) for a in each.attached], each.is_verified
                )
                for each in users
            ]
            await leases.reclaim(reclaims, current_routing()[0])


async def _suspended(
    current_routing: CurrentRouting, needs_roster: bool
) -> AsyncIterator[tuple[int, list[ConnectedUser]]]:
    while True:
        try:
            yield await current_routing()[1].ask(ListSuspended(needs_roster), timeout=3600)
        except NoAnswer:  # The router is being restarted, or is full.
            await asyncio.sleep(0.1)
