"""One actor for each user who is active on this instance.

It owns the changes to that user's endpoints, and the snapshots that their connections here get.
It accepts `ToDirectory` messages. Requests run one at a time, in order, and each batch ends with at
most one snapshot. It stops when it is no longer used.
A crash closes this user's connections here with 1011, and fails their waiting requests.
"""

import asyncio
from collections.abc import Awaitable
from enum import Enum, auto

from bridge.actors import messages
from bridge.actors.directory import admission, management, snapshots
from bridge.actors.directory.state import DirectoryServices, UserState
from bridge.actors.messages import Close, Join, Request, ToDirectory
from bridge.actors.runtime import Actor, Scheduler
from bridge.protocol.codes import CloseCode
from bridge.store.errors import StoreUnavailable
from bridge.store.leases import Presence

# An unused directory stays this long, so that reconnecting does not reset the rate limits.
LINGER_SECONDS = 1.0


class Timer(Enum):
    IDLE = auto()  # Stop if unused, or try again to read the registry.
    LEASE_EXPIRY = auto()  # Have Redis end the leases that have expired.


Message = ToDirectory | Timer


class DirectoryActor(Actor[Message]):
    KIND = "directory"
    CAPACITY = 1024

    __slots__ = ("_state", "_has_idle_timer", "_expiry_timer")

    def __init__(self, scheduler: Scheduler, services: DirectoryServices, user: str) -> None:
        super().__init__(scheduler, user)
        self._state = UserState(user, services)
        self._has_idle_timer = False
        self._expiry_timer: asyncio.TimerHandle | None = None

    def receive(self, batch: list[Message]) -> Awaitable[None] | None:
        state = self._state
        requests: list[Request] = []
        checks_leases = False
        for message in batch:
            match message:
                case Presence():
                    self._note_presence(message)
                case messages.Leave(connection):
                    admission.dismiss(state, connection)
                case messages.FenceEnded(subject, has_passed):
                    state.fences -= 1
                    if isinstance(subject, tuple):
                        management.end_fence(*subject, has_passed)
                    else:
                        admission.end_fence(state, subject, has_passed)
                case messages.RegistryChanged(revision):
                    state.known_revision = max(state.known_revision, revision)
                case messages.LeaseExpiring(in_ms):
                    self._expect_expiry(in_ms)
                case Timer.LEASE_EXPIRY:
                    checks_leases = True
                case Timer.IDLE:
                    self._has_idle_timer = False
                    if len(batch) == 1 and not state.members and not state.fences:
                        self.stop()
                        return None
                case _:
                    requests.append(message)
        if requests or checks_leases or state.is_behind:
            return self._use_stores(requests, checks_leases)
        self._end_batch()
        return None

    async def _use_stores(self, requests: list[Request], checks_leases: bool) -> None:
        state, services, listing = self._state, self._state.services, None
        try:
            if checks_leases:
                self._expect_expiry(
                    *await services.leases.renew({self.user: []}, services.instance)
                )
            while requests:
                match request := requests[0]:
                    case Join():
                        await admission.admit(state, request, self)
                    case _ if request.reply.done():
                        pass  # Its caller has gone.
                    case messages.ListEndpoints():
                        # The whole batch was asked before any is answered, so one read serves all.
                        listing = listing or await management.list_endpoints(state)
                        request.answer(listing)
                    case _:
                        await management.manage(state, request, self)
                del requests[0]
            if state.is_behind:
                await state.load()
        except StoreUnavailable as failure:
            # The remaining requests would only wait as long for the same failure.
            for request in requests:
                if isinstance(request, Join):
                    request.connection.tell(messages.TRY_AGAIN)
                else:
                    request.fail(StoreUnavailable(*failure.args))
        self._end_batch()

    def _note_presence(self, presence: Presence) -> None:
        state, services = self._state, self._state.services
        state.presence, state.has_changed = presence, True
        state.known_revision = max(state.known_revision, presence.revision)
        others = {lease.instance for lease in presence.leases.values()} - {"", services.instance}
        services.limiter.of(self.user).instances = 1 + len(others)
        if others:
            self._expect_expiry(presence.expires_in_ms)

    def _expect_expiry(self, in_ms: int) -> None:
        """Look again when another instance's lease runs out, unless a heartbeat comes first."""
        if self._expiry_timer:
            self._expiry_timer.cancel()
            self._expiry_timer = None
        if 0 < in_ms / 1000 < self._state.services.settings.heartbeat_interval:
            self._expiry_timer = self.tell_later(in_ms / 1000 + 0.01, Timer.LEASE_EXPIRY)

    def _end_batch(self) -> None:
        state = self._state
        if state.members and state.has_changed:
            state.has_changed = False
            snapshots.broadcast(state)
        if (not state.members or state.is_behind) and not self._has_idle_timer:
            self._has_idle_timer = True
            self.tell_later(LINGER_SECONDS, Timer.IDLE)

    def on_stop(self, unhandled: list[Message]) -> None:
        self._expect_expiry(0)
        self._state.services.limiter.forget(self.user)
        waiting = [message.connection for message in unhandled if isinstance(message, Join)]
        for connection in [*self._state.members, *waiting]:
            connection.tell(Close(CloseCode.INTERNAL_ERROR))
            admission.dismiss(self._state, connection)
