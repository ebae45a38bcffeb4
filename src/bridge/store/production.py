"""Opening the stores of `bridge serve`, and waiting for one that is still starting."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, closing
from functools import partial
from typing import Literal, TypeVar

import tenacity

from bridge.logs import log
from bridge.settings import Settings, variable
from bridge.store import Stores
from bridge.store.errors import StoreMisconfigured, StoreUnavailable
from bridge.store.postgres import database as postgres
from bridge.store.postgres.registry import PostgresRegistry
from bridge.store.redis.admin import RedisAdmin
from bridge.store.redis.client import RedisClient
from bridge.store.redis.cluster import Cluster, ClusterReader
from bridge.store.redis.keys import Keys
from bridge.store.redis.partitions import open_partition, partition_clients
from bridge.store.redis.server import RedisServer
from bridge.store.redis.sessions import RedisSessions

T = TypeVar("T")


def redis_server(settings: Settings, store: Literal["redis", "sessions"]) -> RedisServer:
    """The login sessions are in our own Redis, unless a setting names another."""
    url = "session_redis_url" if store == "sessions" and settings.session_redis_url else "redis_url"
    return RedisServer(getattr(settings, url), variable(url), store)


def session_reader(server: RedisServer) -> RedisClient | ClusterReader:
    return ClusterReader(Cluster(server)) if server.cluster_seeds else RedisClient(server)


@asynccontextmanager
async def open_stores(settings: Settings) -> AsyncIterator[Stores]:
    own, theirs = redis_server(settings, "redis"), redis_server(settings, "sessions")
    with (
        partition_clients(own, settings.redis_prefix) as clients,
        closing(session_reader(theirs)) as reader,
    ):
        await migrate(settings)
        await _retry_until_up(partial(_reach_any, clients))
        sessions = RedisSessions(reader)
        await _retry_until_up(sessions.verify)
        database = await _retry_until_up(postgres.Database.open, settings.database_url)
        own.state.logs_failures = theirs.state.logs_failures = True
        partitions = [open_partition(clients[keys], keys, settings.lease_ttl) for keys in clients]
        async with aclosing(database):
            registry, admin = PostgresRegistry(database), RedisAdmin(clients)
            yield Stores(registry, partitions, sessions, admin, bool(theirs.cluster_seeds))


async def _reach_any(clients: dict[Keys, RedisClient]) -> None:
    """One partition is enough to start, since the others' users are refused by themselves."""
    for number, (keys, client) in enumerate(clients.items(), 1):
        try:
            # Any GET shows that Redis answers. PING would need one more right in its ACL.
            await client.call("GET", keys.canary(""))
            await client.require_matching_mode()
            return
        except StoreUnavailable as failure:
            if number == len(clients) or isinstance(failure, StoreMisconfigured):
                raise


async def migrate(settings: Settings) -> list[int]:
    applied = await _retry_until_up(postgres.migrate, settings.database_url)
    if applied:
        log.info("schema.migrated", versions=applied)
    return applied


def _log_waiting(state: tenacity.RetryCallState) -> None:
    log.warning("store.waiting", reason=str(state.outcome and state.outcome.exception()))


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(StoreUnavailable)
    & tenacity.retry_if_not_exception_type(StoreMisconfigured),
    wait=tenacity.wait_exponential(multiplier=0.25, max=2),
    before_sleep=_log_waiting,
)
async def _retry_until_up(call: Callable[..., Awaitable[T]], *arguments: str) -> T:
    return await call(*arguments)
