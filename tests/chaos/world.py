"""Three instances, their stores, and the faults that can befall them."""

import asyncio
from contextlib import ExitStack
from functools import partial
from time import monotonic, sleep

from tests.chaos.history import Fault
from tests.support.deployment import UNLIMITED, Production
from tests.support.outages import OUTAGES
from tests.support.proxy import Proxy, subscribers
from tests.support.redis_cluster import RedisCluster
from tests.support.servers import Postgres, Redis, free_port, wait_until

ENDPOINT_LIMIT = 4
SETTINGS = UNLIMITED | {
    "heartbeat_interval": 0.5,
    "heartbeat_timeout": 2.4,
    "lease_ttl": 3,
    "max_endpoints": ENDPOINT_LIMIT,
    "log_level": "info",
}


class World(ExitStack):
    def __init__(self, dice, history, **settings):
        super().__init__()
        self.dice, self.history, self._settings = dice, history, SETTINGS | settings
        self.links = []

    def __enter__(self):
        with ExitStack() as stack:
            own = stack.enter_context
            self.postgres, sessions = own(Postgres()), own(Redis())
            self._urls = self._start_redis(own)
            self.ports = [free_port() for _ in self._urls]
            self.deployment = Production(
                self.postgres, self.redis, sessions=sessions, count=0, **self._settings
            )
            stack.callback(self.deployment.close)
            self.instances = [self._launch(n) for n in range(3)]
            for instance in self.instances:
                instance.wait_until_started()
            self.push(stack.pop_all())
        return self

    def _start_redis(self, own):
        """Returns each instance's URL for it."""
        self.redis = own(Redis())
        self.links = [own(Proxy(self.redis.port)) for _ in range(3)]
        return [self.redis.url(link.port) for link in self.links]

    def _launch(self, n):
        return self.deployment.launch(redis_url=self._urls[n], port=self.ports[n])

    async def _last(self, least=0.3, most=3.0):
        await asyncio.sleep(self.dice.uniform(least, most))

    async def strike(self, name, n):
        """Strike instance `n` or a store. The fault has healed when this returns."""
        fault = Fault(name, n, monotonic())
        self.history.faults.append(fault)
        if name in OUTAGES:
            link = self.links[n] if self.links else None
            async with OUTAGES[name](self.redis, link, self.instances[n]):
                fault.held_from = monotonic()
                await self._last(most=3.5)
                fault.held_until = monotonic()
        else:
            await getattr(self, name)(n)
        fault.end = monotonic()

    async def _restart(self, n, end):
        await asyncio.to_thread(end)
        self.instances[n] = await asyncio.to_thread(self._launch(n).wait_until_started)

    async def _without_postgres(self, begin, end):
        await asyncio.to_thread(begin)
        await self._last(most=2)
        await asyncio.to_thread(end)

    # The faults other than outages of Redis.

    async def redis_slow(self, n):
        self.links[n].delay = 0.1
        await self._last(1, 2)
        self.links[n].delay = 0

    async def subscriber_pauses(self, n):
        self.links[n].black_hole(subscribers)
        await self._last(0.9, 1.2)
        self.links[n].heal()

    async def unknown_item(self, _n):
        for channel in self.redis.client.pubsub_channels():
            self.redis.client.publish(channel, b"\x93\x01\xa1x\x91\x91\x63")

    async def long_cut_off(self, n):
        self.links[n].refuse()
        await self._last(5, 6)
        self.links[n].heal()

    async def postgres_restarts(self, _n):
        await self._without_postgres(self.postgres.stop, self.postgres.start)

    async def postgres_freezes(self, _n):
        await self._without_postgres(self.postgres.freeze, self.postgres.thaw)

    async def instance_killed(self, n):
        await self._restart(n, self.instances[n].kill)

    async def rolling_restart(self, _n):
        for n, instance in enumerate(self.instances):
            await self._restart(n, instance.stop)

    async def no_fault(self, _n):
        await self._last(1, 2)


FAULTS = [*OUTAGES, *(name for name in vars(World) if name[0] != "_" and name != "strike")]


class ClusterWorld(World):
    """On Redis Cluster. Each fault strikes a slot that some connected user is in."""

    def _start_redis(self, own):
        self.redis = own(RedisCluster())
        return [self.redis.url()] * 3

    def _busy_slot(self):
        keys = [key for node in self.redis.masters for key in node.client.keys("*:leases")]
        return self.redis.client.keyslot(self.dice.choice(sorted(keys)))

    async def master_killed(self, _n):
        master = self.redis.master_of(self._busy_slot())
        await asyncio.to_thread(master.stop)
        await asyncio.to_thread(self.redis.wait_for_failover)
        await asyncio.to_thread(master.start)
        await asyncio.to_thread(self.redis.wait_until_whole)

    async def planned_failover(self, _n):
        port = self.redis.master_of(self._busy_slot()).port
        (replica,) = [n for n in self.redis.nodes if n.client.info().get("master_port") == port]
        replica.cluster("FAILOVER")
        await asyncio.to_thread(wait_until, lambda: replica.is_master, "the failover")
        await asyncio.to_thread(self.redis.wait_until_whole)

    async def slots_move(self, _n):
        for _ in range(3):
            pause = self.dice.uniform(0, 0.2)
            await asyncio.to_thread(self.redis.move_slot, self._busy_slot(), partial(sleep, pause))


CLUSTER_FAULTS = [
    *("master_killed", "planned_failover", "slots_move"),
    *("instance_killed", "instance_stalls", "no_fault"),
]
