"""The tests that `bridge check` runs on the stores, with the code that `bridge serve` uses.

Its PostgreSQL transaction is rolled back, and its Redis keys belong to no real user and expire.
"""

import asyncio
from collections.abc import Awaitable
from contextlib import closing
from time import monotonic
from typing import Any, Literal, NamedTuple, cast
from uuid import uuid4

import asyncpg

from bridge.settings import Settings
from bridge.store.errors import StoreMisconfigured, StoreUnavailable
from bridge.store.migrations import pending_migrations
from bridge.store.postgres import database as postgres
from bridge.store.postgres.registry import PostgresRegistry
from bridge.store.postgres.server import NAME, TIMEOUT, PostgresServer
from bridge.store.production import redis_server, session_reader
from bridge.store.redis.client import RedisClient, Refusal
from bridge.store.redis.cluster import ClusterReader
from bridge.store.redis.keys import Keys
from bridge.store.redis.partitions import open_partition, partition_clients
from bridge.store.redis.sessions import LOOKUP_PREFIX, RedisSessions
from bridge.store.registry import Endpoint

SEARCH_SECONDS = 5.0

_LEASE_TTL = 10.0
# The remedy for a failure whose reason holds these words.
_REMEDIES = {
    "read-only": "Name the primary, and turn default_transaction_read_only off.",
    "holds a lock": "Find that session in pg_locks, or wait for it to finish.",
    "is a replica": "Name the master, or its sentinels with redis+sentinel://.",
    "out of memory": "Raise maxmemory, or give the bridge a Redis of its own.",
    "save to disk": "Mend its disk, or turn persistence off.",
    "too few replicas": "Bring the replicas back, or lower min-replicas-to-write.",
    "cluster is down": "See that every slot has a master, with CLUSTER INFO.",
    "service name": "Use a name that SENTINEL MASTERS lists.",
    "this user": "Grant the rights that docs/configuration.md lists.",
}


class Finding(NamedTuple):
    verdict: Literal["ok", "warning", "failed"]
    fact: str
    remedy: str = ""


async def check_stores(settings: Settings) -> list[Finding]:
    checks = _postgres(settings), _redis(settings), _sessions(settings)
    findings = [each for found in await asyncio.gather(*map(_run, checks)) for each in found]
    # When one Redis serves both purposes, both checks may fail for the same reason.
    return list(dict.fromkeys(findings))


async def _run(check: Awaitable[list[Finding]]) -> list[Finding]:
    try:
        return await check
    except StoreUnavailable as failure:
        return [Finding("failed", str(failure), _remedy(failure))]


def _remedy(failure: StoreUnavailable) -> str:
    for words, remedy in _REMEDIES.items():
        if words in str(failure):
            return remedy
    if isinstance(failure, StoreMisconfigured):
        return "Correct that URL, or the server's settings to match it."
    return "See that the server runs, and that the URL's scheme, host and port lead to it."


# PostgreSQL.


async def _postgres(settings: Settings) -> list[Finding]:
    async with postgres.transaction(PostgresServer(settings.database_url)) as connection:
        version = await postgres.schema_version(connection)
        schema = f"{NAME}: the schema is at version {version}"
        if version > max(number for number, _ in pending_migrations(0)):
            remedy = "Upgrade the bridge to the release that migrated this database."
            return [Finding("failed", f"{schema}, newer than this bridge knows", remedy)]
        try:
            applied = await postgres.apply_migrations(connection, TIMEOUT)
        except asyncpg.InsufficientPrivilegeError:
            remedy = "GRANT CREATE on the database, or run `bridge migrate` as its owner."
            return [Finding("failed", f"{schema}, and this user may not migrate it", remedy)]
        try:
            # The registry calls only `fetch`, so it can run in this connection's transaction.
            await _use_registry(PostgresRegistry(cast(postgres.Database, connection)))
        except asyncpg.InsufficientPrivilegeError:
            fact = f"{NAME}: this user may not read and write the tables"
            remedy = "GRANT SELECT, INSERT, UPDATE ON ALL TABLES IN SCHEMA bridge to this user."
            return [Finding("failed", fact, remedy)]
    if applied:
        remedy = "Run `bridge migrate`, or let `bridge serve` do that when it starts."
        return [Finding("warning", f"{schema}, and {applied[-1]} is needed", remedy)]
    return [Finding("ok", f"{schema}, the current one; reads and writes work")]


async def _use_registry(registry: PostgresRegistry) -> None:
    user, machine = str(uuid4()), str(uuid4())
    endpoint = Endpoint(machine, "check", "linux", "1", "x64", "1", 1, None, "active", 1, 1, 0, 1)
    await registry.save(user, endpoint, read_at=0, revision=1)
    await registry.mark_seen([(user, machine, 2)])
    await registry.revisions([user])
    if machine not in (await registry.load(user)).endpoints:
        raise StoreMisconfigured(f"{NAME}: this user cannot read a row that it has written")


# Our Redis.


async def _redis(settings: Settings) -> list[Finding]:
    server, findings = redis_server(settings, "redis"), []
    with partition_clients(server, settings.redis_prefix) as clients:
        for keys, client in clients.items():
            await client.require_matching_mode()
            findings += await _run(_use_redis(client, keys))
            findings.append(_eviction(server.name, await client.info()))
    # What is right on one master says nothing of a cluster in which another has a fault.
    faults = [finding for finding in findings if finding.verdict != "ok"]
    return faults if faults and server.cluster_seeds else findings


async def _use_redis(client: RedisClient, keys: Keys) -> list[Finding]:
    user, machine, instance = str(uuid4()), str(uuid4()), f"check-{uuid4().hex}"
    partition = open_partition(client, keys, _LEASE_TTL)
    bus, leases = partition.bus, partition.leases
    subscription = await bus.subscribe(instance)
    arrived: asyncio.Queue[object] = asyncio.Queue()
    listening = asyncio.create_task(subscription.listen(arrived.put_nowait))
    try:
        await subscription.verify()
        await client.call(keys.publish_command, keys.channel(instance), "check")
        for generation in 1, 2:  # The second replaces the first, which takes one more command.
            await leases.claim(user, machine, generation, instance, generation - 1)
        await leases.renew({user: [2]}, instance)
        await leases.read(user)
        await leases.release([(user, machine, 2)])
        await client.call("EXPIRE", keys.canary(instance), 10)
        # The refund makes the script delete a bucket, which takes one more command.
        await partition.usage.add(user, {"spent": 1, "refunded": -5}, 0)
        # Redis may hold the scripts today, but they must be loaded again after it restarts.
        await client.call("SCRIPT", "LOAD", "return 0")
        async with asyncio.timeout(TIMEOUT):
            await arrived.get()  # What was published above.
            await arrived.get()  # What the lease script published.
    except TimeoutError:
        raise StoreUnavailable(f"{client.server.name}: a published message never arrived") from None
    finally:
        listening.cancel()
        await asyncio.gather(listening, return_exceptions=True)
        await subscription.close()
    return [Finding("ok", f"{client.server.name}: writes, scripts and Pub/Sub work")]


def _eviction(name: str, info: dict[str, str]) -> Finding:
    remedy = "Set maxmemory-policy to noeviction, or give the bridge a Redis of its own."
    if (policy := info.get("maxmemory_policy")) is None:
        remedy = "Allow INFO: without it, recovery needs PostgreSQL. Is the policy noeviction?"
        return Finding("warning", f"{name}: INFO does not tell the eviction policy", remedy)
    # Every key of ours expires, so the volatile policies take them as readily as the others.
    if policy != "noeviction" and info.get("maxmemory") != "0":
        return Finding("failed", f"{name}: the eviction policy {policy} can drop leases", remedy)
    return Finding("ok", f"{name}: no lease can be evicted")


# MonkeyCode's Redis.


async def _sessions(settings: Settings) -> list[Finding]:
    remedy = "Set BRIDGE_SESSION_REDIS_URL to the Redis and database of MonkeyCode's backend."
    with closing(session_reader(redis_server(settings, "sessions"))) as reader:
        await (sessions := RedisSessions(reader)).verify()
        name, deadline = reader.server.name, monotonic() + SEARCH_SECONDS
        try:
            for client in await _masters(reader):
                if await _has_a_session(client, sessions, deadline):
                    return [Finding("ok", f"{name}: MonkeyCode's login sessions are here")]
            fact = f"{name}: no login sessions in this database"
        except (Refusal, TimeoutError):
            fact = f"{name}: could not search all keys for login sessions"
        if isinstance(reader, RedisClient) and (
            other := await _database_with_sessions(reader, deadline)
        ):
            return [Finding("failed", f"{fact}, but database {other} has some", remedy)]
    return [Finding("warning", fact, f"{remedy} Or has nobody logged in yet?")]


async def _masters(reader: RedisClient | ClusterReader) -> list[RedisClient]:
    if isinstance(reader, RedisClient):
        return [reader]
    return [reader.cluster.client(node) for node in (await reader.cluster.slot_map()).masters]


async def _database_with_sessions(client: RedisClient, deadline: float) -> str | None:
    for field in await client.info():
        if (number := field.removeprefix("db")).isdigit():
            try:
                await client.call("SELECT", number)
                if await _has_a_session(client, RedisSessions(client), deadline):
                    return number
            except (StoreUnavailable, Refusal, TimeoutError):
                break
    return None


async def _has_a_session(client: RedisClient, sessions: RedisSessions, deadline: float) -> bool:
    """Whether some cookie in this database would log a user in.

    Raises `Refusal` if SCAN is not allowed, and `TimeoutError` if the keys are too many.
    """
    cursor: Any = 0
    while monotonic() < deadline:
        scan = "SCAN", cursor, "MATCH", f"{LOOKUP_PREFIX}*", "COUNT", 2000
        (reply,) = await client.pipeline([scan])
        if isinstance(reply, Refusal):
            raise reply
        cursor, found = reply
        cookies = [key.decode("latin-1").removeprefix(LOOKUP_PREFIX) for key in found]
        if cookies and any((await sessions.users(cookies)).values()):
            return True
        if cursor == b"0":
            return False
    raise TimeoutError
