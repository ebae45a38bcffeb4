"""The costs from which a fleet is sized, on one Redis and on a cluster. Limits are the defaults."""

import asyncio
import itertools
import subprocess
import time
from contextlib import ExitStack

from benchmarks.crowd import Crowd
from benchmarks.machine import cpu_seconds, on_server_core
from benchmarks.relays import DefaultLimits, OnCluster
from tests.support import raw, wire
from tests.support.servers import PASSWORD, Redis, program

USERS, RATE, SECONDS = 600, 2000, 5


class _Totals:
    """The CPU seconds of the bridge and of Redis's masters, and their number of publishes."""

    def __init__(self, relay):
        self._relay, self._masters = relay, getattr(relay.redis, "masters", [relay.redis])
        self._before = self._read()

    def _read(self):
        stats = [master.client.info("commandstats") for master in self._masters]
        publishes = sum(v["calls"] for each in stats for k, v in each.items() if "publish" in k)
        masters = [master.process.pid for master in self._masters]
        return cpu_seconds(self._relay.bridge_pids()), cpu_seconds(masters), publishes

    def growth(self):
        return [now - before for now, before in zip(self._read(), self._before, strict=True)]


async def _send_evenly(flows):
    started = time.monotonic()
    for n, (transport, frame) in zip(range(RATE * SECONDS), itertools.cycle(flows)):
        while time.monotonic() < started + n / RATE:
            await asyncio.sleep(0)
        transport.write(frame)


async def costs():
    for name, kind in ("one Redis", DefaultLimits), ("a cluster", OnCluster):
        with kind(instances=2) as relay:
            totals = _Totals(relay)
            await asyncio.sleep(SECONDS)
            idle = bridge, redis, _ = totals.growth()
            shares = f"{bridge / SECONDS / 2:.1%} of a core; Redis {redis / SECONDS / 2:.2%}"
            yield f"An instance without endpoints, on {name}", shares

            crowd, arrived, flows = Crowd(relay, 2 * USERS), [], []
            ports = {member: relay.ports[n // USERS] for n, member in enumerate(crowd.members)}
            await crowd.each(lambda member, ports=ports: member.connect(ports[member]))
            for sender, target in zip(crowd.members[:USERS], crowd.members[USERS:], strict=True):
                target.on_frame = arrived.append
                flows.append((sender.transport, raw.frame(wire.message(target.id))))
            await asyncio.sleep(1)
            totals = _Totals(relay)
            await _send_evenly(flows)
            bridge, redis, publishes = (a - b for a, b in zip(totals.growth(), idle, strict=True))
            await wire.eventually(lambda arrived=arrived: len(arrived) == RATE * SECONDS)
            each = f"{bridge / len(arrived) * 1e6:.0f} µs, {publishes / len(arrived):.2f} publishes"
            result = f"{each}; Redis {redis / publishes * 1e6:.0f} µs for each publish"
            yield f"A message between instances, at {RATE:,} a second, on {name}", result
            await crowd.leave()


async def busy_redis():
    """In a large fleet Redis never idles, and nearly every publish is a read and a write."""
    with ExitStack() as stack:
        with on_server_core():
            redis = stack.enter_context(Redis())
        loop, channels, count = asyncio.get_running_loop(), 64, 200_000
        for number in range(channels):
            transport, _ = await loop.create_connection(asyncio.Protocol, "127.0.0.1", redis.port)
            stack.callback(transport.close)
            transport.write(f"AUTH {PASSWORD}\r\nSUBSCRIBE {number:012}\r\n".encode())
        before = cpu_seconds([redis.process.pid])
        options = f"-q -p {redis.port} -a {PASSWORD} -c {channels} -r {channels} -n {count}"
        command = [program("redis-benchmark"), *options.split(), "PUBLISH", "__rand_int__"]
        await asyncio.to_thread(subprocess.run, [*command, "x" * 500], capture_output=True)
        used = cpu_seconds([redis.process.pid]) - before
        assert redis.client.info("commandstats")["cmdstat_publish"]["calls"] == count
        yield "A publish on a busy Redis, among 64 instances", f"{used / count * 1e6:.0f} µs"
