"""Every message that crosses between actors, in the order of a connection's life.

There is a connection actor for each socket, a directory for each active user, and one router and
one pub/sub actor for the instance. An actor keeps its state to itself, and knows the others only
by their addresses. Whoever sends a message gives up what is in it.

    a local message:  connection -> router -> connection
    a remote message: connection -> router -> pub/sub -> Redis -> pub/sub -> router -> connection
    a hello:          connection -> directory -> PostgreSQL, then Redis
    a lease change:   Redis -> pub/sub -> router -> directory -> a snapshot for each connection
"""

import asyncio

from msgspec import Struct, field
from msgspec.structs import replace

from bridge.actors.runtime import Address, Ask
from bridge.protocol.codes import CloseCode
from bridge.protocol.envelope import stamped_id
from bridge.protocol.frames import Hello, Problem
from bridge.protocol.rest import ManagedEndpoint
from bridge.store.leases import Presence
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


class AwaitFence(Ask[None]):
    """Directory to pub/sub: answer once these instances can no longer use an old lease."""

    instances: list[str]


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

    # Redis's slow log keeps the first 128 bytes of a publish, so these come before the frames.
    user: str
    source: str
    source_generation: int
    target: str
    routed_at: float
    frames: list[bytes]
    # The router sets these two when the target is on another instance.
    target_generation: int = 0
    origin: str = ""

    @property
    def size(self) -> int:
        return sum(map(len, self.frames))

    def message_ids(self) -> list[str]:
        return [stamped_id(frame) for frame in self.frames]

    def split(self, count: int) -> tuple["Parcel", "Parcel"]:
        return replace(self, frames=self.frames[:count]), replace(self, frames=self.frames[count:])


class Undeliverable(Struct):
    """Connection or pub/sub to router: tell this parcel's sender that it was not delivered."""

    parcel: Parcel
    problem: Problem


class Refused(Struct, array_like=True, tag=1, gc=False):
    """Router to the sender's connection, through pub/sub if that is on another instance."""

    user: str
    generation: int
    message_ids: list[str]
    problem: Problem


class Barrier(Struct, array_like=True, tag=2, gc=False):
    """From another instance to the router: say when all that came before has been handled."""

    origin: str
    token: int


class BarrierAck(Struct, array_like=True, tag=3, gc=False):
    """The answer. The router first sends it to itself, to let the connections have their turn."""

    origin: str
    token: int


class Publish(Struct, gc=False):
    """Router to pub/sub: send this to another instance."""

    instance: str
    item: Parcel | Refused | Barrier | BarrierAck
    size: int = 0


class Trusted(Struct, gc=False):
    """Pub/sub to router: no lease change has been missed, so route until this monotonic time."""

    until: float


# 3. Staying alive. The heartbeat is a supervised task, which learns all it needs from the router.


class ConnectedUser(Struct, gc=False):
    user: str
    revision: int
    attached: list[Attach]
    claimed: list[int]  # The generations whose leases the router has seen.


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
    """Heartbeat to directory: the registry has reached a revision that nobody announced."""

    revision: int


# 4. Management: from the REST handlers to the directory.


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


# 5. Leaving.


class Close(Struct, gc=False):
    """Anyone to connection: send the error, if there is one, and close with this code."""

    code: CloseCode
    problem: Problem | None = None


class Leave(Struct):
    """Connection to directory: release my lease."""

    connection: "Connection"


class Detach(Struct):
    """Connection to router: route nothing more to me. After a peer's close, answer with `Close`."""

    user: str
    connection: "Connection"
    after_peer_close: bool


class Settle(Struct):
    """Router to pub/sub: find out whether these instances refuse a connection's last messages."""

    user: str
    generation: int
    instances: tuple[str, ...]


class Settled(Struct):
    """Pub/sub to router: every refusal of that connection's messages has come before this."""

    user: str
    generation: int
    is_certain: bool


# What each actor accepts from the others.

ToConnection = Parcel | Welcomed | NewSnapshot | Refused | Ping | CheckDeadline | Close
Request = Join | ListEndpoints | AboutEndpoint
ToDirectory = Request | Leave | Presence | LeaseExpiring | RegistryChanged
ToRouter = (Parcel | Undeliverable | Refused | Barrier | BarrierAck | Trusted | Presence) | (
    Attach | NewRoster | Detach | Settled | ListUsers
)
ToPubSub = Publish | AwaitFence | Settle

Connection = Address[ToConnection]
Directory = Address[ToDirectory]
Router = Address[ToRouter]
PubSub = Address[ToPubSub]
