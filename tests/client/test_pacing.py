"""An honest program is never refused for rate, however fast it tries to send."""

import asyncio
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge.client._internal.pacing import Pacer
from bridge.protocol.frames import Limits
from tests.client.harness import PEER, sees
from tests.support.wire import MAX_FRAME, eventually


@given(
    message_rate=st.floats(1, 1000),
    byte_rate=st.floats(MAX_FRAME, 1e7),
    sends=st.lists(st.tuples(st.floats(0, 0.1), st.integers(1, MAX_FRAME)), max_size=60),
)
def test_no_run_of_frames_exceeds_a_burst_plus_its_time(message_rate, byte_rate, sends):
    pacer, now, written = Pacer(), 0.0, []
    pacer.set_limits(Limits(MAX_FRAME, 20, message_rate, 2 * byte_rate, 1e4, byte_rate, 2))
    for pause, size in sends:
        now += pause
        if wait := pacer.take(size, now):
            now += wait + 1e-9
            assert pacer.take(size, now) == 0
        written.append((now, size))
        for first, (began, _) in enumerate(written):
            run, seconds = written[first:], 2 + now - began
            assert len(run) <= message_rate * seconds
            assert sum(size for _, size in run) <= byte_rate * seconds


def test_a_frame_larger_than_a_burst_passes_and_is_paid_for():
    pacer = Pacer()
    pacer.set_limits(Limits(MAX_FRAME, 20, endpoint_byte_rate=1000))
    assert pacer.take(10_000, 0) == 0
    assert 10 < pacer.take(10_000, 0) < 11


async def test_sending_pauses_when_the_bridge_says_so_even_across_a_reconnect(scripted, wired):
    agent, line = wired
    began = time.monotonic()
    await line.refuse(None, "rate_limited", retry_after_ms=400)
    await line.socket.close(1012)
    await agent.wait_for(lambda: agent.connections == 2)
    await agent.send(PEER, "note")
    assert time.monotonic() - began >= 0.4


async def test_a_bridge_that_does_not_read_makes_the_sender_wait(wired):
    agent, line = wired
    line.socket.transport.pause_reading()
    sent = 0
    try:
        while sent < 400:
            await asyncio.wait_for(agent.send(PEER, "bulk", {"a": "x" * 250_000}), 0.2)
            sent += 1
    except TimeoutError:
        line.socket.transport.resume_reading()
    assert sent < 400
    await agent.send(PEER, "last")
    while (await line.receive())["method"] != "last":
        sent -= 1
    assert sent <= 0


async def test_a_flood_beyond_both_bursts_arrives_whole_and_in_order(cluster, join):
    user, seen = cluster.login(), []
    desktop, phone = await join(cluster.a, user, "desktop"), await join(cluster.b, user, "phone")
    await sees(desktop, phone)

    @phone.on_event("note")
    async def note(event):
        seen.append(event.payload["n"])

    for n in range(1400):  # Past 1,000 messages and past 16 MiB.
        await desktop.send("phone", "note", {"n": n, "pad": "x" * 14_000})
        if n == 500:  # So that not even a bridge which froze gets a whole burst at once.
            await eventually(lambda: len(seen) > 500)
    await eventually(lambda: len(seen) == 1400 or desktop.discarded)
    assert seen == list(range(1400)) and not desktop.discarded


async def test_endpoints_that_together_exceed_the_users_limit_are_never_closed(shared, join):
    deployment = shared("dev", endpoint_message_rate=50, user_message_rate=50)
    user = deployment.login()
    agents = [await join(deployment.a, user, f"agent-{n}") for n in range(3)]
    deadline = time.monotonic() + 6  # Longer than the bridge puts up with refusals.

    refusals = []

    async def flood(agent):
        agent.on_refused(refusals.append)
        while time.monotonic() < deadline:
            await agent.send(agent.machine_id, "note")

    await asyncio.gather(*map(flood, agents))
    assert refusals
    assert [(agent.state, agent.connections) for agent in agents] == [("online", 1)] * 3


@pytest.mark.parametrize(("rate", "count"), [(2, 3), (50, 20)])
async def test_the_pings_within_large_frames_are_paced_too(shared, join, rate, count):
    deployment, seen = shared("dev", endpoint_message_rate=rate), []
    agent = await join(deployment.a, deployment.login(), "desktop")

    @agent.on_event("bulk")
    async def bulk(event):
        seen.append(event.payload["n"])

    for n in range(count):
        await agent.send(agent.machine_id, "bulk", {"n": n, "pad": "x" * 250_000})
    await eventually(lambda: len(seen) == count or agent.discarded)
    assert seen == list(range(count)) and not agent.discarded
