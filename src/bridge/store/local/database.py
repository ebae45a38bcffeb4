"""The SQLite file of `bridge dev`."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bridge.store.errors import StoreUnavailable
from bridge.store.migrations import pending_migrations


class LocalDatabase:
    def __init__(self, path: Path | None) -> None:
        """Without a path, the database is in memory."""
        if path:
            path.touch(mode=0o600)  # It holds the login cookie.
        self._path = path or ":memory:"
        self._connection = sqlite3.connect(self._path, timeout=1)
        with self.transaction() as sql:
            sql.execute("PRAGMA journal_mode = WAL")
            (applied,) = sql.execute("PRAGMA user_version").fetchone()
            for version, script in pending_migrations(applied, "sqlite"):
                sql.executescript(f"BEGIN; {script}; PRAGMA user_version = {version}; COMMIT")

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._connection:
                yield self._connection
        except sqlite3.Error as error:
            raise StoreUnavailable(f"{self._path}: {error}") from None

    def close(self) -> None:
        self._connection.close()
