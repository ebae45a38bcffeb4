"""What instances and `bridge admin` tell each other. Routing depends on none of it."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from msgspec import Struct

# A status or a trace's command is written again this often.
REFRESH_SECONDS = 1.0
# A status or a command lasts this long unless it is written again.
ENTRY_SECONDS = 5.0
HISTORY_RECORDS = 10
HISTORY_SECONDS = 24 * 3600
MOST_TRACES = 4
# An instance has the first of these states that any of its workers has.
STATES_WORST_FIRST = "stopping", "draining", "unsubscribed", "serving"

# One thing that happened to a user. It holds metadata only, never a payload or a cookie.
Record = dict[str, object]


class ProcessStatus(Struct):
    """One process that serves endpoints: a whole instance, or one of its workers."""

    instance: str
    worker: int | None
    version: str
    state: str
    connections: int
    ops_url: str
    started_at: int
    traces: list[str] = []  # The ids of the traces that it feeds.


class Command(Struct, omit_defaults=True):
    """Each sets one field. An instance ignores fields that it does not know."""

    drain: str = ""  # An instance.
    trace: str = ""  # A user.


class AdminStore(Protocol):
    """The side that an instance uses."""

    async def report(self, process: str, status: ProcessStatus) -> dict[str, Command]:
        """Store the status, and return the current commands by id. Raises `StoreUnavailable`."""

    async def publish_trace(self, trace: str, records: Sequence[Record]) -> None:
        """Raises `StoreUnavailable`."""

    async def add_history(self, records: Mapping[str, Sequence[Record]]) -> list[str]:
        """Append to each user's history. Returns the users for whom that failed."""
