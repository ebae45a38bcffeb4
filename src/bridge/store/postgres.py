"""Connections to PostgreSQL: a pool whose every call has a deadline, and the schema's version."""

import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, Self

import asyncpg

from bridge import metrics
from bridge.store.errors import StoreMisconfigured, network_failure
from bridge.store.migrations import pending_migrations

NAME = "PostgreSQL (BRIDGE_DATABASE_URL)"
TIMEOUT = 2.0
POOL_SIZE = 5

_MIGRATION_TIMEOUT = 300.0
_LOCK = int.from_bytes(b"bridge")
_DRIVER_ERRORS = (
    OSError,
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
)
_MISCONFIGURED: dict[type[Exception], str] = {
    asyncpg.InvalidAuthorizationSpecificationError: "the user or password was refused",
    asyncpg.InvalidCatalogNameError: "that database does not exist",
    asyncpg.InsufficientPrivilegeError: "this user may not create or use the schema bridge",
    asyncpg.UndefinedObjectError: "the URL has a parameter that the server does not know",
    asyncpg.ReadOnlySQLTransactionError: "the server is read-only",
    asyncpg.ProtocolViolationError: "the pooler refused the login or a parameter of the URL",
}
_latency = metrics.store_latency.of("postgres")
_errors = metrics.store_errors.of("postgres")


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except _DRIVER_ERRORS as error:
        _errors.value += 1
        for kind, reason in _MISCONFIGURED.items():
            if isinstance(error, kind):
                raise StoreMisconfigured(f"{NAME}: {reason}") from None
        raise network_failure(NAME, error) from None


@asynccontextmanager
async def connect(url: str) -> AsyncIterator["asyncpg.Connection[Any]"]:
    """One connection outside the pool, for start-up and checks."""
    with _plain_errors():
        try:
            connection = await asyncpg.connect(
                url, timeout=TIMEOUT, command_timeout=2 * TIMEOUT, statement_cache_size=0
            )
        except (ValueError, OverflowError, FileNotFoundError):
            raise StoreMisconfigured(
                f"{NAME}: the URL is malformed or names a missing file; "
                "percent-encode any special characters in the password"
            ) from None
        try:
            yield connection
        finally:
            connection.terminate()


async def schema_version(connection: "asyncpg.Connection[Any]") -> int:
    if not await connection.fetchval("SELECT to_regclass('bridge.migrations') IS NOT NULL"):
        return 0
    return int(await connection.fetchval("SELECT coalesce(max(version), 0) FROM bridge.migrations"))


async def migrate(url: str) -> list[int]:
    """Apply the missing migrations, all or none, one instance at a time. Returns their numbers."""
    async with connect(url) as connection:
        await connection.execute(
            f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock({_LOCK})",
            timeout=_MIGRATION_TIMEOUT,
        )
        # In another encoding, one user's device name could fail a statement that many share.
        if connection.get_settings().server_encoding not in ("UTF8", "SQL_ASCII"):
            raise StoreMisconfigured(f"{NAME}: the database's encoding must be UTF8")
        # Asked first, because even IF NOT EXISTS needs the right to create schemas.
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
                timeout=_MIGRATION_TIMEOUT,
            )
        await connection.execute("COMMIT")
        return [version for version, _ in pending]


async def _leave_as_is(_connection: object) -> None:
    """We change no session state, so a reset on each release would be a wasted round trip."""


class Database:
    def __init__(self, pool: "asyncpg.Pool[Any]") -> None:
        self._pool = pool

    @classmethod
    async def open(cls, url: str) -> Self:
        async with connect(url) as connection:
            # A pooler invents the process id that it reports, and cannot keep our statements.
            backend = await connection.fetchval("SELECT pg_backend_pid()")
            is_pooled = backend != connection.get_server_pid()
        return cls(
            await asyncpg.create_pool(
                url,
                min_size=0,
                max_size=POOL_SIZE,
                timeout=TIMEOUT,
                statement_cache_size=0 if is_pooled else 16,
                max_cached_statement_lifetime=0,
                reset=_leave_as_is,
            )
        )

    async def fetch(self, statement: str, *arguments: object) -> list[Any]:
        started = time.monotonic()
        with _plain_errors():
            connection = await self._pool.acquire(timeout=TIMEOUT)
            try:
                rows = await connection.fetch(statement, *arguments, timeout=TIMEOUT)
            except BaseException:
                # Releasing it would wait for a cancellation that a frozen server never confirms.
                with suppress(asyncpg.InterfaceError):
                    connection.terminate()
                raise
            await self._pool.release(connection, timeout=TIMEOUT)
        _latency.observe(time.monotonic() - started)
        return rows

    def close(self) -> None:
        self._pool.terminate()
