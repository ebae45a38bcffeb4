"""How soon service returns after a fault, and what bulk on a slow link costs other users."""

import asyncio
import signal
import time

from benchmarks.crowd import Crowd, Member
from benchmarks.relays import DefaultLimits
from tests.support import raw, wire
from tests.support.outages import OUTAGES
from tests.support.proxy import Proxy


async def _gets_through(sender, target):
    """Send until one arrives. A refusal comes back to the sender."""
    arrived = asyncio.Event()
    target.on_frame = lambda frame: b'"routed_at"' in frame and arrived.set()
    while not arrived.is_set():
        sender.transport.write(raw.frame(wire.message(target.id)))
        await asyncio.sleep(0.05)


async def recovery():
    for instances, per_user in (1, 1), (2, 2):
        with DefaultLimits(instances) as relay:
            crowd = Crowd(relay, 10_000, per_user)
            ports = {
                member: relay.ports[n * instances // 10_000]
                for n, member in enumerate(crowd.members)
            }
            await crowd.each(lambda member, ports=ports: member.connect(ports[member]))
            # Users recover in the order in which they came, so the last ones are included.
            users = len(crowd.users)
            sample = [crowd.members[n::users] for n in range(users - 1, 0, -users // 20)]
            for name in "redis_pauses", "restart_empty":
                async with OUTAGES[name](relay.redis, None, None):
                    await asyncio.sleep(4)
                ended = time.monotonic()
                await asyncio.gather(*(_gets_through(own[0], own[-1]) for own in sample))
                result = f"{time.monotonic() - ended:.2f} s; {crowd.closes.total()} closed"
                yield f"Sends work again after {name}, {users:,} users on {instances}", result
                await asyncio.sleep(3)
            await crowd.leave()


async def frozen_instance():
    with DefaultLimits(instances=2) as relay:
        crowd = Crowd(relay, 6, per_user=6)
        await crowd.connect(relay.ports[1])
        relay.deployment.b.process.send_signal(signal.SIGSTOP)
        moved = Crowd(relay, 0)
        for old in crowd.members:
            moved.members.append(Member(moved, old.user, old.id))
        seconds = await moved.connect(relay.ports[0])
        yield "Six endpoints that move from a frozen instance are welcomed", f"{seconds:.2f} s"


async def slow_link():
    with DefaultLimits(instances=0) as relay:
        deployment = relay.deployment
        for _ in "ab":
            link = relay.enter_context(Proxy(relay.redis.port, rate=6_000_000))
            deployment.add_instance(redis_url=relay.redis.url(link.port))
        (desktop, phone), (sender, target) = [await wire.pair(deployment) for _ in "12"]

        async def transfer():
            for _ in range(60):
                await sender.send(target, {"data": "A" * 250_000})
            for _ in range(60):
                assert (await target.receive())["type"] == "event"

        started, waits = time.monotonic(), []
        transferring = asyncio.create_task(transfer())
        while not transferring.done():
            sent_at = time.monotonic()
            await desktop.reaches(phone)
            waits.append(time.monotonic() - sent_at)
        await transferring
        result = (
            f"{time.monotonic() - started:.1f} s; another user waited {max(waits):.2f} s at most"
        )
        yield "15 MB over a Redis link of 6 MB/s", result
