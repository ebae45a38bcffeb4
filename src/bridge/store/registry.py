"""The registry: each user's endpoints, kept permanently."""

from asyncio import Event
from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

from msgspec import Struct


class Endpoint(Struct, frozen=True, gc=False):
    """One row. The fields are the table's columns; times are Unix ms."""

    machine_id: str
    device_name: str
    platform: str
    os_version: str
    arch: str
    client_version: str
    protocol_version: int
    alias: str | None
    status: Literal["active", "revoked"]
    created_at: int
    updated_at: int
    revoked_at: int  # The revision of the latest revocation, or 0. A restore leaves it.
    last_seen_at: int
    generation: int = 0  # Of the latest hello.


COLUMNS = Endpoint.__struct_fields__


class Roster(Struct, frozen=True):
    """A user's endpoints by machine id, oldest first, as of one revision; 0 before any change."""

    revision: int
    endpoints: dict[str, Endpoint]
    stored: int = 0  # How many the user has, with those that were not loaded.


NO_ROSTER = Roster(0, {})  # Stands in until the first has been read.


class Registry(Protocol):
    """No call holds a lock beyond one statement. Each may raise `StoreUnavailable`.

    A call whose event `unless` is set while it waits for its turn raises `Abandoned`.
    """

    def now(self) -> int:
        """The database's time in Unix ms, known from the last `load`. It calls nothing.

        Stored times use this, so that one instance with a wrong clock cannot spoil them.
        """

    async def load(
        self,
        user: str,
        *,
        also: Sequence[str] = (),
        revoked: bool = False,
        unless: Event | None = None,
    ) -> Roster:
        """At least the active endpoints and those named by `also`; with `revoked`, all."""

    async def load_many(self, wanted: Mapping[str, Sequence[str]]) -> dict[str, Roster]:
        """Like `load`, for each user and what else to load of theirs."""

    async def save(
        self,
        user: str,
        endpoint: Endpoint,
        *,
        read_at: int,
        revision: int,
        unless: Event | None = None,
    ) -> bool:
        """Write one endpoint and the new revision, if the user's revision is still `read_at`."""

    async def revisions(self, users: Sequence[str]) -> dict[str, int]:
        """The current revision of each user who has one."""

    async def mark_seen(self, updates: Sequence[tuple[str, str, int]]) -> None:
        """For each user, machine and time, move `last_seen_at` forward. No revision changes."""
