"""The registry in PostgreSQL. Each statement stands alone, so a pooler in between does no harm.

Statements lock rows in the order of their keys, so that instances cannot deadlock. Arrays travel
as text: asyncpg would look other array types up first, in statements that a pooler may split.
"""

from asyncio import Event
from collections.abc import Mapping, Sequence
from functools import partial
from time import monotonic

from msgspec import Struct

from bridge.protocol.frames import encode
from bridge.store.postgres.batcher import Batcher
from bridge.store.postgres.database import Database
from bridge.store.registry import COLUMNS, Endpoint, Roster

_DETAILS = COLUMNS[1:]
_NOW = "(SELECT floor(extract(epoch FROM clock_timestamp()) * 1000)::bigint)"

# The outer join gives one row, with the time alone, when none of the users has an endpoint.
_LOAD = f"""
    SELECT {_NOW}, d.user_id::text, d.revision, e.stored, e.machine_id::text, {", ".join(_DETAILS)}
    FROM (SELECT) one_row LEFT JOIN (bridge.directories d CROSS JOIN LATERAL (
        SELECT *, count(*) OVER () AS stored, row_number() OVER () AS position
        FROM bridge.endpoints WHERE user_id = d.user_id
    ) e) ON d.user_id = ANY($1::text[]::uuid[])
        -- The first row always comes, to carry the revision and the count.
        AND (status = 'active' OR $3 OR machine_id = ANY($2::text[]::uuid[]) OR position = 1)
    ORDER BY e.created_at, e.machine_id
"""
_SAVE = f"""
    WITH changes AS (
        SELECT * FROM json_to_recordset($1::json)
            AS (user_id uuid, read_at bigint, revision bigint, endpoint json)
    ), won AS (
        INSERT INTO bridge.directories AS d SELECT user_id, revision FROM changes ORDER BY user_id
        ON CONFLICT (user_id) DO UPDATE SET revision = excluded.revision
        WHERE d.revision = (SELECT read_at FROM changes WHERE user_id = d.user_id)
        RETURNING user_id
    )
    INSERT INTO bridge.endpoints AS e (user_id, {", ".join(COLUMNS)})
    SELECT won.user_id, {", ".join(f"new.{column}" for column in COLUMNS)}
    FROM won JOIN changes USING (user_id),
        json_populate_record(NULL::bridge.endpoints, endpoint) new
    ORDER BY won.user_id
    ON CONFLICT (user_id, machine_id) DO UPDATE SET
        {", ".join(f"{c} = excluded.{c}" for c in _DETAILS if c != "last_seen_at")},
        last_seen_at = greatest(least(e.last_seen_at, {_NOW}), excluded.last_seen_at)
    RETURNING user_id::text
"""
_REVISIONS = """
    SELECT user_id::text, revision FROM bridge.directories WHERE user_id = ANY($1::text[]::uuid[])
"""
_MARK_SEEN = """
    UPDATE bridge.endpoints e SET last_seen_at = later.at FROM (
        SELECT e.user_id, e.machine_id, seen.at::bigint
        FROM unnest($1::text[], $2::text[], $3::text[]) AS seen (user_id, machine_id, at)
        JOIN bridge.endpoints e
            ON (e.user_id, e.machine_id) = (seen.user_id::uuid, seen.machine_id::uuid)
        WHERE e.last_seen_at < seen.at::bigint
        ORDER BY e.user_id, e.machine_id FOR UPDATE OF e
    ) later
    WHERE (e.user_id, e.machine_id) = (later.user_id, later.machine_id)
"""


class _Change(Struct):
    user_id: str
    read_at: int
    revision: int
    endpoint: Endpoint


class PostgresRegistry:
    def __init__(self, database: Database) -> None:
        self._fetch = database.fetch
        self._load_active = Batcher(partial(self._load_many, revoked=False))
        self._load_all = Batcher(partial(self._load_many, revoked=True))
        self._save = Batcher(self._save_many)
        self._clock_offset = 0.0  # From the monotonic clock to the database's, in ms.

    def now(self) -> int:
        return int(monotonic() * 1000 + self._clock_offset)

    async def load(
        self,
        user: str,
        *,
        also: Sequence[str] = (),
        revoked: bool = False,
        unless: Event | None = None,
    ) -> Roster:
        return await (self._load_all if revoked else self._load_active)((user, also), unless)

    async def load_many(self, wanted: Mapping[str, Sequence[str]]) -> dict[str, Roster]:
        rosters = await self._load_many(list(wanted.items()), revoked=False)
        return dict(zip(wanted, rosters, strict=True))

    async def save(
        self,
        user: str,
        endpoint: Endpoint,
        *,
        read_at: int,
        revision: int,
        unless: Event | None = None,
    ) -> bool:
        return await self._save(_Change(user, read_at, revision, endpoint), unless)

    async def revisions(self, users: Sequence[str]) -> dict[str, int]:
        return dict(await self._fetch(_REVISIONS, users))

    async def mark_seen(self, updates: Sequence[tuple[str, str, int]]) -> None:
        users, machines, times = zip(*updates, strict=True)
        await self._fetch(_MARK_SEEN, users, machines, [str(time) for time in times])

    async def _load_many(
        self, wanted: list[tuple[str, Sequence[str]]], revoked: bool
    ) -> list[Roster]:
        users = [user for user, _ in wanted]
        machines = [machine for _, also in wanted for machine in also]
        rosters: dict[str, Roster] = {}
        rows = await self._fetch(_LOAD, users, machines, revoked)
        self._clock_offset = rows[0][0] - monotonic() * 1000
        for row in rows if rows[0][1] else ():
            if (roster := rosters.get(row[1])) is None:
                roster = rosters[row[1]] = Roster(row[2], {}, row[3])
            roster.endpoints[row[4]] = Endpoint(*row[4:])
        return [rosters.get(user) or Roster(0, {}) for user in users]

    async def _save_many(self, changes: list[_Change]) -> list[bool]:
        # A statement may touch a user only once. Any other change of theirs lost the race.
        entered = {change.user_id: change for change in changes}
        won = {user for (user,) in await self._fetch(_SAVE, encode([*entered.values()]).decode())}
        return [each.user_id in won and entered[each.user_id] is each for each in changes]
