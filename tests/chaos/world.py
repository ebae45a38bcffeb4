"""Three instances, their stores, and the faults that can befall them."""

import asyncio
import signal
from contextlib import ExitStack
from time import monotonic

from tests.support.deployment import UNLIMITED, Production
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

    async def _cut_off(self, n, begin, is_total=True):
        started = monotonic()
        begin()
        await self._last(most=3.5)
        self.history.redis_outages.append((n, started, monotonic(), is_total))
        self.links[n].heal()

    async def _restart(self, n, end):
        await asyncio.to_thread(end)
        self.instances[n] = await asyncio.to_thread(self._launch(n).wait_until_started)

    async def _without_postgres(self, begin, end):
        started = monotonic()
        await asyncio.to_thread(begin)
        await self._last(most=2)
        await asyncio.to_thread(end)
        self.history.postgres_outages.append((started, monotonic()))

    # The faults. Each strikes instance `n` or a store, and has healed when it returns.

    async def redis_refuses(self, n):
        await self._cut_off(n, self.links[n].refuse)

    async def redis_black_hole(self, n):
        await self._cut_off(n, self.links[n].black_hole)

    async def subscriber_silent(self, n):
        await self._cut_off(n, lambda: self.links[n].black_hole(subscribers), is_total=False)

    async def subscriber_dropped(self, n):
        self.links[n].cut(subscribers)

    async def publish_reply_lost(self, n):
        self.links[n].lose_reply_to(b'"routed_at"', then_cut=True)
        await self._last(1, 1.5)
        self.links[n].heal()

    async def redis_slow(self, n):
        self.links[n].delay = 0.1
        await self._last(1, 2)
        self.links[n].delay = 0

    async def redis_loses_data(self, _n):
        await asyncio.to_thread(lambda: (self.redis.stop(), self.redis.start()))

    async def postgres_restarts(self, _n):
        await self._without_postgres(self.postgres.stop, self.postgres.start)

    async def postgres_freezes(self, _n):
        await self._without_postgres(self.postgres.freeze, self.postgres.thaw)

    async def instance_freezes(self, n):
        self.instances[n].process.send_signal(signal.SIGSTOP)
        await self._last()
        self.instances[n].process.send_signal(signal.SIGCONT)

    async def instance_killed(self, n):
        await self._restart(n, self.instances[n].kill)

    async def rolling_restart(self, _n):
        for n, instance in enumerate(self.instances):
            await self._restart(n, instance.stop)

    async def no_fault(self, _n):
        await self._last(1, 2)


FAULTS = [name for name in vars(World) if not name.startswith("_")]
