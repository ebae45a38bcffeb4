"""What one instance can hold and take. Each part yields what it measured, and the result."""

import asyncio
import re
import time

from benchmarks import agents, fleet, outages, overload
from benchmarks.crowd import Crowd, round_trips
from benchmarks.machine import cpu_seconds, percentile
from benchmarks.relays import BridgeRelay, DefaultLimits
from benchmarks.rolling_restart import rolling_restart
from benchmarks.side_by_side import microseconds_per_message
from benchmarks.workloads import WORKLOADS
from tests.support import raw, wire
from tests.support.abuse import ABUSES, abuse, cap_memory
from tests.support.deployment import Certificate

HEARTBEAT_INTERVAL = 30


class Meter:
    """CPU seconds since it was made: of the bridge's processes, and of the stores."""

    def __init__(self, relay):
        self._relay, self._started = relay, time.monotonic()
        self._before = self._totals()

    def _totals(self):
        bridge = cpu_seconds(self._relay.bridge_pids())
        return bridge, cpu_seconds(self._relay.pids()) - bridge

    def read(self, per=None):
        """For each of `per` things, or else for each second."""
        per = per or time.monotonic() - self._started
        return [(now - then) / per for now, then in zip(self._totals(), self._before, strict=True)]


async def _bystander(relay, instance=0):
    crowd = Crowd(relay, 1, per_user=1)
    await crowd.connect(relay.ports[instance])
    return crowd.members[0]


async def idle():
    with DefaultLimits() as relay:
        instance, bystander = relay.deployment.a, await _bystander(relay)
        crowd, empty = Crowd(relay, 15_000), instance.resident_bytes()

        def kib_each():
            return f"{(instance.resident_bytes() - empty) / len(crowd.members) / 1024:.1f} KiB"

        waits = await round_trips(bystander, asyncio.ensure_future(crowd.connect(instance.port)))
        yield "A bystander's longest round trip while 15,000 connect", f"{max(waits) * 1000:.0f} ms"
        await asyncio.sleep(2)
        meter = Meter(relay)
        await asyncio.sleep(HEARTBEAT_INTERVAL)
        yield (
            "CPU with 15,000 idle endpoints",
            "{:.1%} of a core; stores {:.1%}".format(*meter.read()),
        )
        interval = asyncio.ensure_future(asyncio.sleep(HEARTBEAT_INTERVAL))
        waits = await round_trips(bystander, interval)
        yield "A bystander's longest round trip beside them", f"{max(waits) * 1000:.0f} ms"
        yield "Resident memory for each idle endpoint", kib_each()

        def send_full_frame(member):
            frame = raw.frame(wire.message(member.id, {"data": "x" * (wire.MAX_FRAME - 300)}))
            return member.exchange(frame)

        await crowd.each(send_full_frame, at_once=20)
        yield "The same, after each has sent and received a full-size frame", kib_each()
        assert not crowd.closes, crowd.closes
        await crowd.leave()


class _WithoutPings(DefaultLimits):
    """For sockets that nobody reads, which would be closed for a missed pong."""

    def limits(self):
        return {"heartbeat_interval": 300, "heartbeat_timeout": 200, "lease_ttl": 600}


async def idle_tls():
    with _WithoutPings(tls=Certificate()) as relay:
        empty, count = relay.deployment.a.resident_bytes(), 2000
        users = [relay.new_user() for _ in range(count // 2)]
        links = [relay.join(0, user, wire.new_id()) for user in users * 2]
        each = (relay.deployment.a.resident_bytes() - empty) / len(links) / 1024
        yield "Resident memory for each idle endpoint, with TLS in the bridge", f"{each:.0f} KiB"


async def handshakes():
    with DefaultLimits() as relay:
        crowd = Crowd(relay, 10_000)
        for who in "new", "known":
            meter = Meter(relay)
            seconds = await crowd.connect(relay.ports[0])
            bridge, stores = (cost * 1e6 for cost in meter.read(len(crowd.members)))
            costs = f"{bridge:.0f} µs each; stores {stores:.0f} µs, on the same core"
            yield f"Handshakes of {who} endpoints", f"{10_000 / seconds:,.0f} a second ({costs})"
            await crowd.leave()


async def restart():
    with DefaultLimits(instances=2) as relay:
        crowd, bystanders = Crowd(relay, 10_000), Crowd(relay, 1000)
        await crowd.connect(relay.ports[0])
        await bystanders.connect(relay.ports[1])
        started = time.monotonic()
        relay.deployment.a.process.terminate()
        await asyncio.gather(*(each.move_when_closed(relay.ports[1]) for each in crowd.members))
        seconds, closes = time.monotonic() - started, dict(crowd.closes)
        await asyncio.sleep(10)  # A late pong would have closed its connection by now.
        yield "10,000 endpoints back on the other instance", f"{seconds:.1f} s (closes: {closes})"
        yield "Of 1,000 bystanders there, closed", str(bystanders.closes.total())
        await asyncio.gather(crowd.leave(), bystanders.leave())


async def rest():
    async def list_again_and_again(user, deadline):
        reader, writer = await asyncio.open_connection("127.0.0.1", relay.ports[0])
        request, count = f"GET {wire.API} HTTP/1.1\r\nCookie: {user.headers['Cookie']}\r\n\r\n", 0
        while time.monotonic() < deadline:
            writer.write(request.encode())
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
            assert body.count(b'"online":true') == 20
            count += 1
        writer.close()
        return count

    with BridgeRelay() as relay:
        crowd = Crowd(relay, 1000, per_user=20)
        await crowd.connect(relay.ports[0])
        meter, deadline = Meter(relay), time.monotonic() + 5
        counts = await asyncio.gather(*(list_again_and_again(u, deadline) for u in crowd.users))
        bridge, stores = meter.read(sum(counts))
        rates = f"{1 / bridge:,.0f} a CPU second; {1 / (bridge + stores):,.0f} with the stores"
        yield "REST lists of 20 endpoints, by 50 users", rates
        await crowd.leave()


async def scale():
    """One instance at 1,000 and at 10,000 connections, and a second that none of them is on."""
    with BridgeRelay(instances=2) as relay:
        relay.instances, (busy, spare) = 1, relay.deployment.instances

        async def costs():
            stream = WORKLOADS["stream"]
            messages = [
                await asyncio.to_thread(microseconds_per_message, relay, stream, 1) for _ in "123"
            ]
            visitors, joins = Crowd(relay, 1000), []
            for _ in range(4):
                meter = Meter(relay)
                await visitors.connect(busy.port)
                joins.append(sum(meter.read(1000)) * 1e6)
                await visitors.leave()
            message, join = percentile(messages, 0.5), percentile(joins[1:], 0.5)
            return f"{message:.2f} µs a message, {join:.0f} µs a handshake"

        crowds = Crowd(relay, 1000), Crowd(relay, 9000)
        await crowds[0].connect(busy.port)
        yield "With 1,000 endpoints connected and stored", await costs()
        await crowds[1].connect(busy.port)
        yield "With 10,000", await costs()
        # The router and the pub/sub actor also handle their own probes.
        handled = spare.metric("bridge_actor_processed_total", kind="directory")
        handled += spare.metric("bridge_messages_total")
        yield "Messages and lease changes that reached another instance", f"{handled:.0f}"
        await asyncio.gather(*(crowd.leave() for crowd in crowds))


async def under_abuse():
    with DefaultLimits() as relay:
        instance, bystander = relay.deployment.a, await _bystander(relay)
        cap_memory(instance)
        for name in ABUSES:
            attack = asyncio.ensure_future(abuse(name, instance, relay.new_user(), 7))
            waits = await round_trips(bystander, attack)
            times = (
                f"p99 {percentile(waits, 0.99) * 1000:.0f} ms, longest {max(waits) * 1000:.0f} ms"
            )
            yield f"A bystander under {name}", f"{times}; {instance.resident_bytes() >> 20} MiB"
            await asyncio.sleep(0.5)


PARTS = {
    "idle": idle,
    "idle TLS": idle_tls,
    "handshakes": handshakes,
    "restart": restart,
    "rolling restart": rolling_restart,
    "REST": rest,
    "client": agents.client,
    "commands": agents.commands,
    "scale": scale,
    "fleet": fleet.costs,
    "busy Redis": fleet.busy_redis,
    "abuse": under_abuse,
    "memory": overload.worst_memory,
    "recovery": outages.recovery,
    "frozen instance": outages.frozen_instance,
    "slow link": outages.slow_link,
}
