"""Opening the stores of `bridge serve`, and waiting for one that is still starting."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, closing
from typing import Literal, TypeVar

import tenacity

from bridge.logs import log
from bridge.settings import Settings, variable
from bridge.store import Stores
from bridge.store.errors import StoreMisconfigured, StoreUnavailable
from bridge.store.postgres import database as postgres
from bridge.store.postgres.registry import PostgresRegistry
from bridge.store.redis.bus import RedisBus
from bridge.store.redis.client import RedisClient
from bridge.store.redis.continuity import Continuity
from bridge.store.redis.keys import Keys
from bridge.store.redis.leases import RedisLeases
from bridge.store.redis.server import RedisServer
from bridge.store.redis.sessions import RedisSessions
from bridge.store.redis.usage import RedisUsage

T = TypeVar("T")


def redis_client(settings: Settings, store: Literal["redis", "sessions"]) -> RedisClient:
    """The login sessions are in our own Redis, unless a setting names another."""
    url = "session_redis_url" if store == "sessions" and settings.session_redis_url else "redis_url"
    return RedisClient(RedisServer(getattr(settings, url), variable(url), store))


@asynccontextmanager
async def open_stores(settings: Settings) -> AsyncIterator[Stores]:
    own, theirs = redis_client(settings, "redis"), redis_client(settings, "sessions")
    keys, sessions = Keys(settings.redis_prefix), RedisSessions(theirs)
    continuity = Continuity(own, keys)
    with closing(own), closing(theirs):
        await migrate(settings)
        # Any GET shows that Redis answers. PING would need one more right in its ACL.
        await _retry_until_up(own.call, "GET", keys.canary(""))
        await _retry_until_up(sessions.verify)
        database = await _retry_until_up(postgres.Database.open, settings.database_url)
        own.server.logs_failures = theirs.server.logs_failures = True
        async with aclosing(database):
            yield Stores(
                PostgresRegistry(database),
                RedisLeases(own, keys, settings.lease_ttl, continuity),
                RedisBus(own, keys, continuity),
                RedisUsage(own, keys),
                sessions,
            )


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
