"""The work of each heartbeat interval: pings, lease renewals, and checks of logins and revisions.

Users are spread over slots of about a second, so that the work is even and can be batched. The
four duties run as separate tasks, so that one store's trouble does not delay the others. They keep
no state but their place in the round, and so lose nothing when they are restarted.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from time import monotonic

from bridge.actors import messages
from bridge.actors.messages import Attach, ConnectedUser
from bridge.actors.recovery import CurrentRouting
from bridge.actors.runtime import NoAnswer
from bridge.logs import audit
from bridge.protocol import problems
from bridge.protocol.codes import CloseCode
from bridge.settings import Settings
from bridge.store import Stores
from bridge.store.errors import StoreUnavailable
from bridge.store.leases import Leases
from bridge.store.write_behind import LastSeenWriter

# An endpoint that stays online has `last_seen_at` stored this often, in case its instance dies.
BEATS_PER_LAST_SEEN = 10

Duty = Callable[[list[ConnectedUser]], Awaitable[None]]


class Heartbeat:
    def __init__(self, settings: Settings, stores: Stores, last_seen: LastSeenWriter) -> None:
        self._settings, self._stores, self._last_seen = settings, stores, last_seen
        self.slots = min(max(1, round(settings.heartbeat_interval)), 1000)
        self._slot_seconds = settings.heartbeat_interval / self.slots
        self._next_tick: dict[Duty, int] = {}

    async def repeat(self, duty: Duty, partitions: Sequence[CurrentRouting]) -> None:
        """A duty that has fallen behind takes all the slots that are due together."""
        while True:
            first = self._next_tick.setdefault(duty, self._tick() + 1)
            await asyncio.sleep(first * self._slot_seconds - monotonic())
            self._next_tick[duty] = end = max(first, self._tick()) + 1
            slots = [tick % self.slots for tick in range(first, end)[-self.slots :]]
            users: list[ConnectedUser] = []
            for routing in partitions:
                with suppress(NoAnswer):
                    users += await routing()[1].ask(messages.ListUsers(slots), timeout=60)
            if users:
                with suppress(StoreUnavailable):
                    await duty(users)

    def _tick(self) -> int:
        return int(monotonic() / self._slot_seconds)

    async def ping(self, users: list[ConnectedUser]) -> None:
        attached, ping = _all_attached(users), messages.Ping()
        for each in attached:
            each.connection.tell(ping)
        # Setting and cancelling a timer for each connection would cost more than the pings.
        loop = asyncio.get_running_loop()
        loop.call_later(self._settings.heartbeat_timeout, _check_pongs, attached)
        # The round's number plus the slot's, so that the slots do not all write in the same round.
        if sum(divmod(self._tick(), self.slots)) % BEATS_PER_LAST_SEEN == 0:
            now = self._stores.registry.now()
            for each in attached:
                self._last_seen.mark_seen(each.user, each.machine, now)

    async def renew_leases(
        self, leases: Leases, routing: CurrentRouting, users: list[ConnectedUser]
    ) -> None:
        """Each partition has its own task for this."""
        generations = {each.user: each.claimed for each in users}
        expiries = await leases.renew(generations, routing()[0])
        for each, in_ms in zip(users, expiries, strict=True):
            if 0 < in_ms / 1000 < self._settings.heartbeat_interval and each.attached:
                each.attached[0].directory.tell(messages.LeaseExpiring(in_ms))

    async def check_logins(self, users: list[ConnectedUser]) -> None:
        attached = _all_attached(users)
        owners = await self._stores.sessions.users(list({each.cookie for each in attached}))
        for each in attached:
            if owners.get(each.cookie, each.user) != each.user:
                audit("endpoint.session_expired", user=each.user, machine_id=each.machine)
                each.connection.tell(messages.Close(CloseCode.SESSION_ENDED, problems.UNAUTHORIZED))

    async def check_revisions(self, users: list[ConnectedUser]) -> None:
        revisions = await self._stores.registry.revisions([each.user for each in users])
        for each in users:
            if (revision := revisions.get(each.user, 0)) > each.revision and each.attached:
                each.attached[0].directory.offer(messages.RegistryChanged(revision))


def _all_attached(users: list[ConnectedUser]) -> list[Attach]:
    return [attach for each in users for attach in each.attached]


def _check_pongs(attached: list[Attach]) -> None:
    check = messages.CheckDeadline()
    for each in attached:
        each.connection.tell(check)
