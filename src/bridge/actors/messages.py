"""Every message that crosses between actors, in the order of a connection's life.

There is a connection actor for each socket, a directory for each active user, and a router and a
pub/sub actor for each partition. An actor keeps its state to itself, and knows the others only by
their addresses. A sender must not change a message after sending it.

    a local message:  connection -> router -> connection
    a remote message: connection -> router -> pub/sub -> Redis -> pub/sub -> router -> connection
    a hello:          connection -> directory -> PostgreSQL, then Redis
    a lease change:   Redis -> pub/sub -> router -> directory -> a snapshot for each connection
"""

import asyncio
from typing import TypeAlias

from msgspec import Struct, field
from msgspec.structs import replace

from bridge.actors.runtime import Address, Ask
from bridge.protocol import problems
from bridge.protocol.codes import CloseCode
from bridge.protocol.envelope import stamped_id
from bridge.protocol.frames import Hello, Problem
from bridge.protocol.rest import ManagedEndpoint
from bridge.store.leases import Presence, Takeover
from bridge.store.registry import Roster

# 1. Joining.


class Join(Struct):
    """Connection to directory: register this endpoint and claim its lease."""

    connection: "Connection"
    hello: Hello
    cookie: str
    # The connection sets this when it ends, since the directory may be too busy to read `Leave`.
    abandoned: asyncio.Event = field(default_factory=asyncio.Event)


class Attach(Struct, frozen=True, gc=False):
    """Directory to router: this connection is about to claim its lease, so expect messages."""

    user: str
    machine: str
    generation: int
    cookie: str
    connection: "Connection"
    directory: "Directory"


class NewRoster(Struct):
    """Directory to router: what the registry now says of this user's endpoints."""

    user: str
    roster: Roster


# Who waits for a fence: a joining connection, or a revoke with the answer that it will get.
FenceSubject: TypeAlias = "Connection | tuple[AboutEndpoint, ManagedEndpoint]"


class Fence(Struct):
    """Directory to pub/sub: say when no instance can use the leases that this takeover ended."""

    takeover: Takeover
    directory: "Directory"
    subject: FenceSubject  # The pub/sub actor only hands it back.


class FenceEnded(Struct):
    """Pub/sub to directory. A fence fails if this instance loses Redis meanwhile."""

    subject: FenceSubject
    has_passed: bool


# `Presence` goes from pub/sub to the router and on to the directory: all of one user's leases.


class Welcomed(Struct):
    """Directory to connection: write the welcome and the first snapshot, and begin to route."""

    generation: int
    frames: list[bytes]


class NewSnapshot(Struct, gc=False):
    """Directory to connection."""

    frame: bytes


# 2. Routing.


class Parcel(Struct, array_like=True, tag=0, gc=False):
    """Stamped frames from one connection to one target, in order. It passes through all actors."""

    # Redis's slow log keeps the first 128 bytes of a publish. The frames come after these fields,
    # so that no payload gets into it.
    user: str
    source: str
    source_generation: int
    target: str
    routed_at: float
    frames: list[bytes]
    target_generation: int = 0  # Set only if the target is on another instance.
    # That instance sets these on arrival: whose link brought the parcel, and its number there.
    origin: str = ""
    number: int = 0

    @property
    def size(self) -> int:
        return sum(map(len, self.frames))

    def message_ids(self) -> list[str]:
        return [stamped_id(frame) for frame in self.frames]

    def split(self, count: int) -> tuple["Parcel", "Parcel"]:
        return replace(self, frames=self.frames[:count]), replace(self, frames=self.frames[count:])


class Forward(Struct, gc=False):
    """Router to pub/sub: send this parcel to another instance."""

    instance: str
    parcel: Parcel

    @property
    def size(self) -> int:
        return self.parcel.size


class Undeliverable(Struct):
    """To the router, and on to pub/sub if the parcel came from there: its sender must be told."""

    parcel: Parcel
    problem: Problem


class Refused(Struct, gc=False):
    """Through the router to the sender's connection: write an error for each of these."""

    user: str
    generation: int
    message_ids: list[str]
    problem: Problem


class Flush(Struct, gc=False):
    """Pub/sub to router, and back once all before it has been written, queued or refused."""


class Throttle(Struct, gc=False):
    """Pub/sub through the router to a connection: stop reading, or go on. A link lacks credit."""

    user: str
    generation: int
    is_on: bool


class ResumeReading(Struct, gc=False):
    """The valve to a connection that it had stopped, because the instance is overloaded."""


class Overdue(Struct):
    """Pub/sub to router: no report will say in time whether these parcels arrived."""

    parcels: list[Parcel]


# 3. The heartbeat. Its supervised tasks learn all that they need from the router.


class ConnectedUser(Struct, gc=False):
    """What the router tells the heartbeat and the recovery about one user."""

    user: str
    revision: int
    attached: list[Attach]
    claimed: list[int]  # The generations whose leases the router has seen.
    is_verified: bool  # Whether the registry has just confirmed these connections.


class ListUsers(Ask[list[ConnectedUser]]):
    """Heartbeat to router: who is connected, among the users of these heartbeat slots?"""

    slots: list[int]


class Ping(Struct, gc=False):
    """Heartbeat to connection. One timer then sends `CheckDeadline` to all that were pinged."""


class CheckDeadline(Struct, gc=False):
    """A timer to a connection."""


class LeaseExpiring(Struct, gc=False):
    """Heartbeat to directory: another instance's lease ends before the next heartbeat."""

    in_ms: int


class RegistryChanged(Struct, gc=False):
    """Heartbeat or router to directory: the registry has a revision that nobody announced."""

    revision: int


# 4. Outages of Redis. The recovery is two supervised tasks, which the router gives their work.


class Trusted(Struct, gc=False):
    """Pub/sub to router: a probe came back, so it is safe to route until this monotonic time."""

    until: float


class Suspended(Struct, gc=False):
    """Pub/sub to router: the subscription has failed, so lease changes may be missed from now."""

    reason: str


class Subscribed(Struct, gc=False):
    """Pub/sub to router: there is a new subscription. Each user's leases must be read again."""

    may_have_lost_data: bool


class ListSuspended(Ask[tuple[int, list[ConnectedUser]]]):
    """Recovery to router: which users are due for recovery? It is answered once there are some.

    The answer begins with the number of interruptions so far, which `Verified` must repeat.
    """

    needs_roster: bool


class Verified(Struct):
    """Recovery to router: these users' rosters, as read after that many interruptions."""

    interruptions: int
    rosters: dict[str, Roster]


# 5. Management: from the REST handlers to the directory.


class ListEndpoints(Ask[list[ManagedEndpoint]]):
    pass


class AboutEndpoint(Ask[ManagedEndpoint]):
    machine: str


class Show(AboutEndpoint):
    pass


class Rename(AboutEndpoint):
    alias: str | None


class Revoke(AboutEndpoint):
    pass


class Restore(AboutEndpoint):
    pass


# 6. Leaving.


class Close(Struct, gc=False):
    """Anyone to connection: send the error, if there is one, and close with this code."""

    code: CloseCode
    problem: Problem | None = None


TRY_AGAIN = Close(CloseCode.TRY_AGAIN_LATER, problems.SERVICE_UNAVAILABLE)


class CloseGracefully(Struct, gc=False):
    """Drain or shutdown to connection: finish the messages that were accepted, then send 1012."""


class Leave(Struct):
    """Connection to directory: release my lease."""

    connection: "Connection"


class Detach(Struct):
    """Connection to router: route nothing more to me."""

    user: str
    connection: "Connection"
    awaits_settling: bool  # If so, answer with `Settled` once my messages are settled.


class Settle(Struct):
    """Router to pub/sub: wait for the other instances' reports on a connection's messages."""

    user: str
    generation: int
    peers: set[int]  # The generations of the user's connections that may still be open.


class Settled(Struct):
    """Pub/sub through the router to a connection: no more refusals of its messages will come."""

    user: str
    generation: int
    is_certain: bool  # False if another instance did not report in time.


# What each actor accepts from the others.

ToConnection = (Parcel | Welcomed | NewSnapshot | Refused | Close) | (
    Throttle | ResumeReading | Ping | CheckDeadline | CloseGracefully | Settled
)
Request = Join | ListEndpoints | AboutEndpoint
ToDirectory = Request | Leave | Presence | FenceEnded | LeaseExpiring | RegistryChanged
ToRouter = (
    (Parcel | Undeliverable | Refused | Flush | Throttle | Overdue)
    | (Attach | NewRoster | Presence | Detach | Settled | ListUsers)
    | (Trusted | Suspended | Subscribed | ListSuspended | Verified)
)
ToPubSub = Forward | Undeliverable | Flush | Fence | Settle

Connection = Address[ToConnection]
Directory = Address[ToDirectory]
Router = Address[ToRouter]
PubSub = Address[ToPubSub]
