"""Using PostgreSQL: a pool whose every call has a deadline, and the schema's version.

A server process that waits for a lock does not notice that its client has gone. So a connection's
statement is cancelled before it is closed, and it counts toward the pool's size until then.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

import asyncpg

from bridge import metrics
from bridge.store.errors import StoreMisconfigured, StoreUnavailable, log_failure
from bridge.store.migrations import pending_migrations
from bridge.store.postgres.server import (
    DRIVER_ERRORS,
    NAME,
    TIMEOUT,
    Connection,
    PostgresServer,
    explain,
)

POOL_SIZE = 5

# The server gives up on a lock just before we would. That names the cause, and it works even when
# this process has died or cannot reach the server to cancel.
_LOCK_TIMEOUT_MS = round(TIMEOUT * 900)
_MIGRATION_TIMEOUT = 300.0
_MIGRATION_LOCK = int.from_bytes(b"bridge")
# Shutdown waits for this, and must end within 10 s.
_CLOSE_SECONDS = 2.0

_latency = metrics.store_latency.of("postgres")
_errors = metrics.store_errors.of("postgres")


async def _disconnect(connection: Any) -> None:
    """Cancel any statement, and close. If the server does not confirm that, abort instead."""
    with suppress(*DRIVER_ERRORS):
        await connection.close(timeout=_CLOSE_SECONDS)


@asynccontextmanager
async def transaction(server: PostgresServer) -> AsyncIterator[Connection]:
    """A connection outside the pool, in a transaction that is rolled back unless committed."""
    connection = await server.connect(statement_cache_size=0)
    try:
        await connection.execute(
            f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = {_LOCK_TIMEOUT_MS}"
        )
        yield connection
    except DRIVER_ERRORS as error:
        raise explain(error) from None
    finally:
        await _disconnect(connection)


async def schema_version(connection: Connection) -> int:
    if not await connection.fetchval("SELECT to_regclass('bridge.migrations') IS NOT NULL"):
        return 0
    return int(await connection.fetchval("SELECT coalesce(max(version), 0) FROM bridge.migrations"))


async def migrate(url: str) -> list[int]:
    """Apply the missing migrations, all or none. Returns their numbers."""
    async with transaction(PostgresServer(url)) as connection:
        applied = await apply_migrations(connection, _MIGRATION_TIMEOUT)
        await connection.execute("COMMIT", timeout=_MIGRATION_TIMEOUT)
        return applied


async def apply_migrations(connection: Connection, seconds_each: float) -> list[int]:
    """Run the missing migrations in the caller's transaction, one instance at a time."""
    await connection.execute(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
    # In another encoding, one user's device name could fail a statement that many share.
    if connection.get_settings().server_encoding not in ("UTF8", "SQL_ASCII"):
        raise StoreMisconfigured(f"{NAME}: the database's encoding must be UTF8")
    # We look first, because even IF NOT EXISTS needs the right to create schemas.
    if await connection.fetchval("SELECT to_regnamespace('bridge') IS NULL"):
        await connection.execute("CREATE SCHEMA bridge")
    pending = pending_migrations(await schema_version(connection))
    for version, script in pending:
        await connection.execute(
            f"""{script};
            CREATE TABLE IF NOT EXISTS bridge.migrations (
                version integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now()
            );
            INSERT INTO bridge.migrations VALUES ({version})""",
            timeout=seconds_each,
        )
    return [version for version, _ in pending]


async def _no_reset(_connection: object) -> None:
    """We change no session state, so a reset on each release would be a wasted round trip."""


class Database:
    def __init__(self, pool: "asyncpg.Pool[Any]") -> None:
        self._pool = pool
        self._busy: set[Any] = set()
        self._disconnecting: set[asyncio.Task[None]] = set()

    @classmethod
    async def open(cls, url: str) -> Self:
        server = PostgresServer(url)
        async with transaction(server) as connection:
            # A pooler such as PgBouncer reports a made-up process id, which is how we detect it.
            backend = await connection.fetchval("SELECT pg_backend_pid()")
            is_pooled = backend != connection.get_server_pid()
            await connection.execute("ROLLBACK")

        async def connect(*_: object, **__: object) -> Connection:
            if is_pooled:  # It can keep neither prepared statements nor settings for us.
                return await server.connect(statement_cache_size=0)
            return await server.connect(
                statement_cache_size=16,
                max_cached_statement_lifetime=0,
                server_settings={"lock_timeout": str(_LOCK_TIMEOUT_MS)},
            )

        pool = asyncpg.create_pool(connect=connect, min_size=0, max_size=POOL_SIZE, reset=_no_reset)
        return cls(await pool)

    async def fetch(self, statement: str, *arguments: object) -> list[Any]:
        started = time.monotonic()
        try:
            rows = await self._fetch(statement, arguments)
        except (StoreUnavailable, *DRIVER_ERRORS) as error:
            failure = error if isinstance(error, StoreUnavailable) else explain(error)
            _errors.value += 1
            log_failure(failure)
            raise failure from None
        _latency.observe(time.monotonic() - started)
        return rows

    async def _fetch(self, statement: str, arguments: tuple[object, ...]) -> list[Any]:
        connection = await self._pool.acquire(timeout=TIMEOUT)
        self._busy.add(connection)
        try:
            rows = await connection.fetch(statement, *arguments)
        except BaseException as error:
            self._discard(connection)
            if isinstance(error, TimeoutError):
                # If the host has gone silent, each idle connection would fail one more call.
                await self._pool.expire_connections()
            raise
        self._busy.discard(connection)
        await self._pool.release(connection, timeout=TIMEOUT)
        return rows

    def _discard(self, connection: Any) -> None:
        """Disconnect in the background, so that a frozen server keeps no caller waiting."""
        if connection in self._busy:
            self._busy.remove(connection)
            task = asyncio.create_task(_disconnect(connection))
            self._disconnecting.add(task)
            task.add_done_callback(self._disconnecting.discard)

    async def aclose(self) -> None:
        for connection in list(self._busy):
            self._discard(connection)
        await asyncio.gather(*self._disconnecting)
        self._pool.terminate()
