"""The registry in SQLite, for `bridge dev`. Its calls are short enough to run on the loop."""

from asyncio import Event
from collections.abc import Mapping, Sequence

from msgspec.structs import astuple

from bridge.protocol.rules import unix_ms
from bridge.store.local.database import LocalDatabase
from bridge.store.registry import COLUMNS, Endpoint, Roster

_LOAD = f"SELECT {', '.join(COLUMNS)} FROM endpoints WHERE user_id = ? ORDER BY created_at"
_ADVANCE = """
    INSERT INTO directories VALUES (:user, :revision)
    ON CONFLICT (user_id) DO UPDATE SET revision = :revision WHERE revision = :read_at
"""
_SAVE = f"REPLACE INTO endpoints (user_id, {', '.join(COLUMNS)}) VALUES (?{', ?' * len(COLUMNS)})"
_MARK_SEEN = """
    UPDATE endpoints SET last_seen_at = max(last_seen_at, ?) WHERE user_id = ? AND machine_id = ?
"""


class SqliteRegistry:
    def __init__(self, database: LocalDatabase) -> None:
        self._transaction = database.transaction

    def now(self) -> int:
        return unix_ms()

    async def load(
        self,
        user: str,
        *,
        also: Sequence[str] = (),
        revoked: bool = False,
        unless: Event | None = None,
    ) -> Roster:
        revision = (await self.revisions([user])).get(user, 0)
        with self._transaction() as sql:
            rows = sql.execute(_LOAD, (user,)).fetchall()
        return Roster(revision, {row[0]: Endpoint(*row) for row in rows}, len(rows))

    async def load_many(self, wanted: Mapping[str, Sequence[str]]) -> dict[str, Roster]:
        return {user: await self.load(user) for user in wanted}

    async def save(
        self,
        user: str,
        endpoint: Endpoint,
        *,
        read_at: int,
        revision: int,
        unless: Event | None = None,
    ) -> bool:
        with self._transaction() as sql:
            change = {"user": user, "read_at": read_at, "revision": revision}
            if won := sql.execute(_ADVANCE, change).rowcount > 0:
                sql.execute(_SAVE, (user, *astuple(endpoint)))
            return won

    async def revisions(self, users: Sequence[str]) -> dict[str, int]:
        with self._transaction() as sql:
            query = "SELECT user_id, revision FROM directories WHERE user_id = ?"
            return dict(row for user in users for row in sql.execute(query, (user,)))

    async def mark_seen(self, updates: Sequence[tuple[str, str, int]]) -> None:
        with self._transaction() as sql:
            sql.executemany(_MARK_SEEN, [(at, user, machine) for user, machine, at in updates])
