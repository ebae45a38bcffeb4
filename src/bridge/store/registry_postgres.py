"""The registry in PostgreSQL. Each call is one statement, so a pooler in between does no harm."""

from collections.abc import Sequence

from msgspec.structs import astuple

from bridge.store.postgres import Database
from bridge.store.registry import COLUMNS, Endpoint, Roster

_DETAILS = COLUMNS[1:]
_TYPES = {"machine_id": "uuid", "protocol_version": "int"} | {
    column: "bigint" for column in COLUMNS if column.endswith("_at")
}

_LOAD = f"""
    SELECT d.revision, e.machine_id::text, {", ".join(f"e.{column}" for column in _DETAILS)}
    FROM bridge.directories d
    LEFT JOIN bridge.endpoints e ON e.user_id = d.user_id
        AND (e.status = 'active' OR $3 OR e.machine_id::text = ANY($2::text[]))
    WHERE d.user_id = $1
    ORDER BY e.created_at
"""
_SAVE = f"""
    WITH won AS (
        INSERT INTO bridge.directories AS d VALUES ($1, $3)
        ON CONFLICT (user_id) DO UPDATE SET revision = $3 WHERE d.revision = $2
        RETURNING user_id
    )
    INSERT INTO bridge.endpoints AS e (user_id, {", ".join(COLUMNS)})
    SELECT user_id, {", ".join(f"${n}::{_TYPES.get(c, 'text')}" for n, c in enumerate(COLUMNS, 4))}
    FROM won
    ON CONFLICT (user_id, machine_id) DO UPDATE SET
        {", ".join(f"{c} = excluded.{c}" for c in _DETAILS if c != "last_seen_at")},
        last_seen_at = greatest(e.last_seen_at, excluded.last_seen_at)
    RETURNING true
"""
_REVISIONS = """
    SELECT user_id::text, revision FROM bridge.directories WHERE user_id = ANY($1::text[]::uuid[])
"""
_MARK_SEEN = """
    UPDATE bridge.endpoints e SET last_seen_at = seen.at::bigint
    FROM unnest($1::text[], $2::text[], $3::text[]) AS seen (user_id, machine_id, at)
    WHERE (e.user_id, e.machine_id) = (seen.user_id::uuid, seen.machine_id::uuid)
        AND e.last_seen_at < seen.at::bigint
"""


class PostgresRegistry:
    def __init__(self, database: Database) -> None:
        self._fetch = database.fetch

    async def load(self, user: str, *, also: Sequence[str] = (), revoked: bool = False) -> Roster:
        rows = await self._fetch(_LOAD, user, also, revoked)
        endpoints = {row[1]: Endpoint(*row[1:]) for row in rows if row[1]}
        return Roster(rows[0][0] if rows else 0, endpoints)

    async def save(self, user: str, endpoint: Endpoint, *, read_at: int, revision: int) -> bool:
        return bool(await self._fetch(_SAVE, user, read_at, revision, *astuple(endpoint)))

    async def revisions(self, users: Sequence[str]) -> dict[str, int]:
        return {row[0]: row[1] for row in await self._fetch(_REVISIONS, users)}

    async def mark_seen(self, sightings: Sequence[tuple[str, str, int]]) -> None:
        # Sorted, so that instances lock rows in the same order. As text, because asyncpg would
        # look other array types up first, in statements that a pooler may split.
        users, machines, times = zip(*sorted(sightings), strict=True)
        await self._fetch(_MARK_SEEN, users, machines, [str(time) for time in times])
