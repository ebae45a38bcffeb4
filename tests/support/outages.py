"""Faults of Redis and of the way to it. Each has healed when its block ends."""

import asyncio
from contextlib import asynccontextmanager

from tests.support.proxy import subscribers
from tests.support.servers import free_port


def _between(begin, end):
    @asynccontextmanager
    async def outage(redis, link, instance):
        await asyncio.to_thread(begin, redis=redis, link=link, instance=instance)
        yield
        await asyncio.to_thread(end, redis=redis, link=link, instance=instance)

    return outage


def _heal(link, **_):
    link.heal()


@asynccontextmanager
async def _subscribers_killed(redis, link, instance):
    async def kill_again_and_again():
        while not healed.is_set():
            await asyncio.to_thread(redis.client.client_kill_filter, _type="pubsub")
            await asyncio.sleep(0.15)

    healed = asyncio.Event()
    killing = asyncio.create_task(kill_again_and_again())
    yield
    healed.set()
    await killing  # Cancelling it would not stop a kill that its thread has begun.


def _restart_from_snapshot(redis, **_):
    redis.stop()
    redis.start()
    redis.client.ping()  # Redis listens before it has read the snapshot.
    (redis.folder / "dump.rdb").unlink()


OUTAGES = {
    "redis_pauses": _between(lambda redis, **_: redis.freeze(), lambda redis, **_: redis.thaw()),
    "redis_refuses": _between(lambda link, **_: link.refuse(), _heal),
    "black_hole": _between(lambda link, **_: link.black_hole(), _heal),
    # Only the connections of that moment go silent, and what they held arrives when they heal.
    "half_open": _between(lambda link, **_: link.black_hole(lambda _: True), _heal),
    "subscriber_silent": _between(lambda link, **_: link.black_hole(subscribers), _heal),
    "subscribers_killed": _subscribers_killed,
    "reply_cut": _between(
        lambda link, **_: link.lose_reply_to(b'"routed_at"', then_cut=True), _heal
    ),
    "reply_lost": _between(
        lambda link, **_: link.lose_reply_to(b'"routed_at"', then_cut=False), _heal
    ),
    "read_only": _between(
        lambda redis, **_: redis.client.replicaof("127.0.0.1", free_port()),
        lambda redis, **_: redis.client.replicaof("NO", "ONE"),
    ),
    "out_of_memory": _between(
        lambda redis, **_: redis.client.config_set("maxmemory", 1),
        lambda redis, **_: redis.client.config_set("maxmemory", 0),
    ),
    "restart_empty": _between(lambda redis, **_: redis.stop(), lambda redis, **_: redis.start()),
    "flushed": _between(lambda **_: None, lambda redis, **_: redis.client.flushall()),
    "restart_older": _between(lambda redis, **_: redis.client.save(), _restart_from_snapshot),
    "instance_stalls": _between(
        lambda instance, **_: instance.freeze(), lambda instance, **_: instance.thaw()
    ),
}
# While one of these lasts, the instance behind the link cannot use Redis at all.
TOTAL = [
    "redis_pauses",
    "redis_refuses",
    "black_hole",
    "read_only",
    "out_of_memory",
    "restart_empty",
]
# These strike every instance, and not only the one behind the link.
EVERYWHERE = {"redis_pauses", "subscribers_killed", "read_only", "out_of_memory"}
LOSING_DATA = {"restart_empty", "flushed", "restart_older"}
# A new master in a cluster is treated as if it had lost data.
LOSING_DATA |= {"master_killed", "planned_failover", "slots_move"}
