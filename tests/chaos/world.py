"""Three instances, their stores, and the faults that can befall them."""

import asyncio
from contextlib import ExitStack
from time import monotonic

from tests.chaos.history import Fault
from tests.support.deployment import UNLIMITED, Production
from tests.support.outages import OUTAGES
from tests.support.proxy import Proxy, subscribers
from tests.support.servers import Postgres, Redis, free_port

ENDPOINT_LIMIT = 4
SETTINGS = UNLIMITED | {
    "heartbeat_interval": 0.5,
    "heartbeat_timeout": 2,
    "lease_ttl": 3,
    "max_endpoints": ENDPOINT_LIMIT,
    "log_level": "info",
}


class World(ExitStack):
    def __init__(self, dice, history, **settings):
        super().__init__()
        self.dice, self.history, self._settings = dice, history, SETTINGS | settings

    def __enter__(self):
        with ExitStack() as stack:
            own = stack.enter_context
            self.postgres, self.redis, sessions = own(Postgres()), own(Redis()), own(Redis())
            self.links = [own(Proxy(self.redis.port)) for _ in range(3)]
            self.ports = [free_port() for _ in self.links]
            self.deployment = Production(
                self.postgres, self.redis, sessions=sessions, count=0, **self._settings
            )
            stack.callback(self.deployment.close)
            self.instances = [self._launch(n) for n in range(3)]
            for instance in self.instances:
                instance.wait_until_started()
            self.push(stack.pop_all())
        return self

    def _launch(self, n):
        url = self.redis.url(self.links[n].port)
        return self.deployment.launch(redis_url=url, port=self.ports[n])

    async def _last(self, least=0.3, most=3.0):
        await asyncio.sleep(self.dice.uniform(least, most))

    async def strike(self, name, n):
        """Strike instance `n` or a store. The fault has healed when this returns."""
        fault = Fault(name, n, monotonic())
        self.history.faults.append(fault)
        if name in OUTAGES:
            async with OUTAGES[name](self.redis, self.links[n], self.instances[n]):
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
