"""An instance whose subscription is up, but whose users cannot be recovered."""

import asyncio
from contextlib import asynccontextmanager

from tests.support.scenes import get
from tests.support.servers import Postgres, Redis
from tests.support.wire import Endpoint, eventually


def report(instance):
    return get(instance, "/actors").json()


@asynccontextmanager
async def suspended_user(private, own, sessions):
    """Within the block, Redis has lost its data and PostgreSQL is down. Yields the instance."""
    postgres, redis = own(Postgres()), own(Redis())
    deployment = private(
        postgres=postgres, redis=redis, sessions=sessions, count=1, outage_grace=300
    )
    instance = deployment.a
    await Endpoint.join(instance, deployment.login())
    await asyncio.to_thread(postgres.stop)
    redis.client.flushall()

    def is_suspended_though_subscribed():
        latest = report(instance)
        return latest["suspended_users"] and latest["state"] == "serving"

    await eventually(is_suspended_though_subscribed)
    yield instance
    await asyncio.to_thread(postgres.start)
    await eventually(lambda: not report(instance)["suspended_users"])
