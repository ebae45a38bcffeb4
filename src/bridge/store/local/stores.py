"""Opening the stores of `bridge dev`: one SQLite file, and memory."""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import filelock

from bridge.store import Partition, Stores
from bridge.store.errors import StoreMisconfigured
from bridge.store.local.bus import MemoryBus
from bridge.store.local.database import LocalDatabase
from bridge.store.local.leases import MemoryLeases
from bridge.store.local.registry import SqliteRegistry
from bridge.store.local.sessions import SqliteSessions
from bridge.store.local.usage import MemoryUsage
from bridge.store.sessions import Sessions


@contextmanager
def open_stores(folder: Path) -> Iterator[tuple[Stores, str]]:
    """The stores, and the developer's login cookie."""
    with ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(folder / "lock", blocking=False))
            database = stack.enter_context(closing(LocalDatabase(folder / "bridge.sqlite3")))
        except filelock.Timeout:
            raise StoreMisconfigured(
                f"another `bridge dev` is using {folder}; stop it, or pass --data-dir"
            ) from None
        except (OSError, sqlite3.Error) as error:
            raise StoreMisconfigured(f"--data-dir cannot be used: {error}") from None
        sessions = SqliteSessions(database)
        yield local_stores(database, sessions), sessions.developer_cookie()


def local_stores(database: LocalDatabase, sessions: Sessions) -> Stores:
    bus = MemoryBus()
    partition = Partition(MemoryLeases(bus), bus, MemoryUsage())
    return Stores(SqliteRegistry(database), [partition], sessions)
