"""What `bridge check` asks of the stores. It writes only one Redis key, which soon expires."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import closing
from time import monotonic
from typing import Any, Literal, NamedTuple

from redis.exceptions import NoPermissionError, OutOfMemoryError, ReadOnlyError

from bridge.settings import Settings
from bridge.store import postgres
from bridge.store.bus_redis import RedisBus
from bridge.store.errors import StoreMisconfigured, StoreUnavailable
from bridge.store.leases_redis import RedisLeases
from bridge.store.migrations import pending_migrations
from bridge.store.redis_keys import Keys
from bridge.store.redis_link import TIMEOUT, RedisLink, Refusal
from bridge.store.redis_server import RedisServer
from bridge.store.sessions_redis import LOOKUP_PREFIX, RedisSessions

SEARCH_SECONDS = 5.0

_NOBODY = "00000000-0000-0000-0000-000000000000"
_LACKS_A_RIGHT = """
    SELECT bool_or(NOT has_table_privilege(name, needed))
    FROM unnest(ARRAY['bridge.directories', 'bridge.endpoints']) name,
         unnest(ARRAY['SELECT', 'INSERT', 'UPDATE']) needed"""
_MAY_MIGRATE = """
    SELECT coalesce(has_schema_privilege(to_regnamespace('bridge')::oid, 'CREATE'),
                    has_database_privilege(current_database(), 'CREATE'))"""


class Finding(NamedTuple):
    verdict: Literal["ok", "warning", "failed"]
    fact: str
    remedy: str = ""


async def check_stores(settings: Settings) -> list[Finding]:
    checks = _postgres(settings), _redis(settings), _sessions(settings)
    return [each for found in await asyncio.gather(*map(_run, checks)) for each in found]


async def _run(check: AsyncIterator[Finding]) -> list[Finding]:
    findings = []
    try:
        async for finding in check:
            findings.append(finding)
    except StoreMisconfigured as failure:
        remedy = "Correct that URL, or the server's users and rights to match it."
        findings.append(Finding("failed", str(failure), remedy))
    except StoreUnavailable as failure:
        remedy = "See that the server runs, and that the URL's scheme, host and port lead to it."
        findings.append(Finding("failed", str(failure), remedy))
    return findings


# PostgreSQL.


async def _postgres(settings: Settings) -> AsyncIterator[Finding]:
    name = postgres.NAME
    async with postgres.connect(settings.database_url) as connection:
        if await connection.fetchval("SHOW transaction_read_only") == "on":
            remedy = "Name the primary, and turn default_transaction_read_only off."
            yield Finding("failed", f"{name}: the server is read-only", remedy)
            return
        version = await postgres.schema_version(connection)
        schema = f"{name}: the schema is at version {version}"
        try:
            pending = pending_migrations(version)
        except StoreMisconfigured:
            remedy = "Upgrade the bridge to the release that migrated this database."
            yield Finding("failed", f"{schema}, newer than this bridge knows", remedy)
            return
        if pending and await connection.fetchval(_MAY_MIGRATE):
            remedy = "Run `bridge migrate`, or let `bridge serve` do that when it starts."
            yield Finding("warning", f"{schema}, and {pending[-1][0]} is needed", remedy)
        elif pending:
            remedy = "GRANT CREATE on the database, or run `bridge migrate` as its owner."
            yield Finding("failed", f"{schema}, and this user may not migrate it", remedy)
        elif await connection.fetchval(_LACKS_A_RIGHT):
            remedy = "GRANT SELECT, INSERT, UPDATE ON ALL TABLES IN SCHEMA bridge to this user."
            yield Finding("failed", f"{name}: this user may not read and write the tables", remedy)
        else:
            yield Finding("ok", f"{schema}, the current one")


# Our Redis.


async def _redis(settings: Settings) -> AsyncIterator[Finding]:
    server = RedisServer(settings.redis_url, "BRIDGE_REDIS_URL", "redis")
    keys, instance = Keys(settings.redis_prefix), f"check-{secrets.token_hex(8)}"
    with closing(RedisLink(server)) as link:
        await link.call("PING")
        info = await _info(link)
        if info.get("cluster_enabled") == "1":
            remedy = "Use a single Redis, or one under Sentinel."
            yield Finding("failed", f"{server.name}: Redis Cluster is not supported", remedy)
            return
        (reply,) = await link.pipeline([("SET", keys.canary(instance), 1, "PX", 1000)])
        if isinstance(reply, Refusal):
            why, remedy = _why_unwritable(reply, keys)
            yield Finding("failed", f"{server.name}: cannot be written: {why}", remedy)
        else:
            await RedisLeases(link, keys, settings.lease_ttl).read(_NOBODY)
            await _hear_ourselves(link, keys, instance)
            yield Finding("ok", f"{server.name}: writes, scripts and Pub/Sub work")
        yield _eviction(server.name, info)


async def _info(link: RedisLink) -> dict[str, str]:
    """Empty if it is refused. Not CONFIG GET, which most hosted servers refuse."""
    (reply,) = await link.pipeline([("INFO",)])
    lines = [] if isinstance(reply, Refusal) else reply.decode(errors="replace").splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line)


def _why_unwritable(refusal: Refusal, keys: Keys) -> tuple[str, str]:
    match refusal:
        case ReadOnlyError():
            return "it is a replica", "Name the master, or its sentinels with redis+sentinel://."
        case OutOfMemoryError():
            return "it is out of memory", "Raise maxmemory, or give the bridge a Redis of its own."
        case NoPermissionError():
            return "its ACL forbids it", f"Allow this user ~{keys.prefix}:* and &{keys.prefix}:*."
        case _ if str(refusal).startswith("MISCONF"):
            return "it cannot save to disk", "Mend its disk, or turn persistence off."
        case _ if str(refusal).startswith("NOREPLICAS"):
            return "too few replicas", "Bring the replicas back, or lower min-replicas-to-write."
    return "it refused a SET", "Redis's own log should say why."


async def _hear_ourselves(link: RedisLink, keys: Keys, instance: str) -> None:
    bus = RedisBus(link, keys)
    subscription = await bus.subscribe(instance)
    try:
        await link.call("PUBLISH", keys.channel(instance), "check")
        await asyncio.wait_for(subscription.receive(), TIMEOUT)
    except TimeoutError:
        raise StoreUnavailable(f"{link.server.name}: a published message never arrived") from None
    finally:
        await subscription.close()


def _eviction(name: str, info: dict[str, str]) -> Finding:
    remedy = "Set maxmemory-policy to noeviction, or give the bridge a Redis of its own."
    if (policy := info.get("maxmemory_policy")) is None:
        remedy = "See for yourself that maxmemory-policy is noeviction."
        return Finding("warning", f"{name}: INFO does not tell the eviction policy", remedy)
    # Every key of ours expires, so the volatile policies take them as readily as the others.
    if policy != "noeviction" and info.get("maxmemory") != "0":
        return Finding("failed", f"{name}: the eviction policy {policy} can drop leases", remedy)
    return Finding("ok", f"{name}: no lease can be evicted")


# MonkeyCode's Redis.


async def _sessions(settings: Settings) -> AsyncIterator[Finding]:
    setting = "BRIDGE_SESSION_REDIS_URL" if settings.session_redis_url else "BRIDGE_REDIS_URL"
    url = settings.session_redis_url or settings.redis_url
    with closing(RedisLink(RedisServer(url, setting, "sessions"))) as link:
        try:
            await link.call("PING")
        except StoreUnavailable:
            if settings.session_redis_url:
                raise
            return  # The same server, whose failure is reported already.
        yield await _find_sessions(link)


async def _find_sessions(link: RedisLink) -> Finding:
    name, deadline = link.server.name, monotonic() + SEARCH_SECONDS
    remedy = "Set BRIDGE_SESSION_REDIS_URL to the Redis and database of MonkeyCode's backend."
    try:
        cookie = await _any_cookie(link, deadline)
    except (Refusal, TimeoutError):
        cookie = None
        absence = "could not search all keys for login sessions"
    else:
        absence = "no login sessions in this database"

    if not await RedisSessions(link).users([cookie or _NOBODY]):
        remedy = f"Allow this user GET on {LOOKUP_PREFIX}* and HGET on monkeycode_ai_session:*."
        return Finding("failed", f"{name}: login sessions may not be read", remedy)
    if cookie:
        return Finding("ok", f"{name}: MonkeyCode's login sessions are here")
    if other := await _database_with_sessions(link, deadline):
        return Finding("failed", f"{name}: {absence}, but database {other} has some", remedy)
    return Finding("warning", f"{name}: {absence}", f"{remedy} Or has nobody logged in yet?")


async def _database_with_sessions(link: RedisLink, deadline: float) -> str | None:
    for field in await _info(link):
        if (number := field.removeprefix("db")).isdigit():
            try:
                await link.call("SELECT", number)
                if await _any_cookie(link, deadline):
                    return number
            except (StoreUnavailable, Refusal, TimeoutError):
                break
    return None


async def _any_cookie(link: RedisLink, deadline: float) -> str | None:
    """Raises `Refusal` if SCAN is not allowed, and `TimeoutError` if the keys are too many."""
    cursor: Any = 0
    while monotonic() < deadline:
        scan = "SCAN", cursor, "MATCH", f"{LOOKUP_PREFIX}*", "COUNT", 2000
        (reply,) = await link.pipeline([scan])
        if isinstance(reply, Refusal):
            raise reply
        cursor, found = reply
        if found:
            return str(found[0].decode("latin-1").removeprefix(LOOKUP_PREFIX))
        if cursor == b"0":
            return None
    raise TimeoutError
