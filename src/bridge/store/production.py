"""Opening the stores of `bridge serve`, and waiting for one that is still starting."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, closing
from typing import TypeVar

import tenacity

from bridge.logs import log
from bridge.settings import Settings
from bridge.store import Stores
from bridge.store.errors import StoreMisconfigured, StoreUnavailable
from bridge.store.postgres import database as postgres
from bridge.store.postgres.registry import PostgresRegistry
from bridge.store.redis.bus import RedisBus
from bridge.store.redis.client import RedisClient
from bridge.store.redis.keys import Keys
from bridge.store.redis.leases import RedisLeases
from bridge.store.redis.server import RedisServer
from bridge.store.redis.sessions import RedisSessions
from bridge.store.redis.usage import RedisUsage

T = TypeVar("T")


def own_redis(settings: Settings) -> RedisServer:
    return RedisServer(settings.redis_url, "BRIDGE_REDIS_URL", "redis")


def session_redis(settings: Settings) -> RedisServer:
    """MonkeyCode's Redis, which is ours too unless it has a setting of its own."""
    if settings.session_redis_url:
        return RedisServer(settings.session_redis_url, "BRIDGE_SESSION_REDIS_URL", "sessions")
    return RedisServer(settings.redis_url, "BRIDGE_REDIS_URL", "sessions")


@asynccontextmanager
async def open_stores(settings: Settings) -> AsyncIterator[Stores]:
    own, theirs = RedisClient(own_redis(settings)), RedisClient(session_redis(settings))
    keys, sessions = Keys(settings.redis_prefix), RedisSessions(theirs)
    with closing(own), closing(theirs):
        await migrate(settings)
        # Not PING, which would need a right that the bridge has no other use for.
        await _once_started(lambda: own.call("GET", keys.canary("")))
        await _once_started(sessions.verify)
        database = await _once_started(lambda: postgres.Database.open(settings.database_url))
        own.server.logs_failures = theirs.server.logs_failures = True
        async with aclosing(database):
            yield Stores(
                PostgresRegistry(database),
                RedisLeases(own, keys, settings.lease_ttl),
                RedisBus(own, keys),
                RedisUsage(own, keys),
                sessions,
            )


async def migrate(settings: Settings) -> list[int]:
    applied = await _once_started(lambda: postgres.migrate(settings.database_url))
    if applied:
        log.info("schema.migrated", versions=applied)
    return applied


async def _once_started(call: Callable[[], Awaitable[T]]) -> T:
    def say_why(state: tenacity.RetryCallState) -> None:
        log.warning("store.waiting", reason=str(state.outcome and state.outcome.exception()))

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(StoreUnavailable)
        & tenacity.retry_if_not_exception_type(StoreMisconfigured),
        wait=tenacity.wait_exponential(multiplier=0.25, max=2),
        before_sleep=say_why,
    )
    async def attempt() -> T:
        return await call()

    return await attempt()
