"""The login sessions of `bridge dev`."""

from collections.abc import Sequence
from uuid import uuid4

from bridge.store.local.database import LocalDatabase


class SqliteSessions:
    def __init__(self, database: LocalDatabase) -> None:
        self._transaction = database.transaction

    async def users(self, cookies: Sequence[str]) -> dict[str, str | None]:
        with self._transaction() as sql:
            known = dict(sql.execute("SELECT cookie, user_id FROM sessions"))
        return {cookie: known.get(cookie) for cookie in cookies}

    def developer_cookie(self) -> str:
        """The oldest session's cookie. The first call logs a new user in."""
        with self._transaction() as sql:
            sql.execute(
                "INSERT INTO sessions SELECT ?, ? WHERE NOT EXISTS (SELECT 1 FROM sessions)",
                (str(uuid4()), str(uuid4())),
            )
            return str(sql.execute("SELECT cookie FROM sessions ORDER BY rowid").fetchone()[0])
