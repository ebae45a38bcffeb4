"""SIGUSR1 closes an instance's connections one by one, and loses no message that it accepted."""

import asyncio
import json
import signal
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.rolling_restart import RollingRestart
from bridge.actors.drain import Drain
from tests.support.deployment import FREQUENT_HEARTBEAT, NO_PONG_DEADLINE, UNLIMITED, Development
from tests.support.raw import CLOSE, TEXT, fill, stalled_pair
from tests.support.servers import Redis
from tests.support.wire import (
    Endpoint,
    eventually,
    http,
    is_ready,
    listed,
    open_link,
    pair,
    upgrade,
)

BOTH_SIGNALS = pytest.mark.parametrize(
    "number", [signal.SIGUSR1, signal.SIGTERM], ids=["drain", "stop"]
)


async def drain(instance):
    instance.process.send_signal(signal.SIGUSR1)
    await eventually(lambda: instance.records("bridge.draining"))


async def state_of(instance):
    report = await http(SimpleNamespace(url=instance.ops_url, tls=None), "GET", "/actors")
    gauges = instance.metric("bridge_draining"), instance.metric("bridge_stopping")
    return report.json()["state"], *gauges


async def test_a_draining_instance_takes_nobody_new_but_routes_until_sigterm(private):
    deployment = private(drain_seconds=3600, **NO_PONG_DEADLINE)
    desktop, phone = await pair(deployment, user := deployment.login())
    _, _stalled = await stalled_pair(deployment, user)  # It keeps the shutdown open to be seen.
    assert await state_of(deployment.b) == ("serving", 0, 0)
    for _ in "12":
        await drain(deployment.b)
        readiness = await http(deployment.b, "GET", "/readyz")
        assert (readiness.status_code, "draining" in readiness.json()["message"]) == (503, True)
    refusal = await upgrade(deployment.b, user)
    assert (refusal.status_code, "Retry-After" in refusal.headers) == (503, True)
    assert (await http(deployment.b, "GET", "/healthz")).status_code == 200
    assert (await listed(deployment.b, user))[phone.id]["online"]
    assert await state_of(deployment.b) == ("draining", 1, 0)
    await desktop.reaches(phone)
    await phone.reaches(desktop)

    deployment.b.process.terminate()
    assert await phone.ending() == (None, 1012)
    deployment.b.process.send_signal(signal.SIGUSR1)
    assert await state_of(deployment.b) == ("stopping", 0, 1)
    assert await asyncio.to_thread(deployment.b.process.wait, 10) == 0
    assert len(deployment.b.records("bridge.draining")) == 1


async def test_closes_are_paced_and_take_whoever_has_been_silent_longest_by_then(private):
    # The heartbeat is frequent, and every close brings a snapshot. Neither counts as a message.
    deployment = private(drain_seconds=6, **FREQUENT_HEARTBEAT)
    instance, user = deployment.a, deployment.login()
    other = await Endpoint.join(deployment.b, user)
    receiver, sender, silent, first = [await Endpoint.join(instance, user) for _ in range(4)]
    await other.sees(first)
    for each in receiver, sender, silent:
        await other.reaches(each)

    async def closed_at(endpoint):
        assert await endpoint.ending() == (None, 1012)
        return time.monotonic()

    closes = asyncio.gather(*map(closed_at, (first, silent, sender, receiver)))
    started = time.monotonic()
    await drain(instance)
    await sender.reaches(other)
    await other.reaches(receiver)
    times = await closes
    assert times == sorted(times)
    assert all(at - started >= 1.5 * place for place, at in enumerate(times, 1))
    await other.sees(receiver, online=False)
    await eventually(lambda: instance.records("bridge.drained", closed=4))
    await eventually(lambda: instance.metric("bridge_connections") == 0)
    assert instance.metric("bridge_closes_total", code="1012") == 4
    assert not await is_ready(instance)


@given(st.lists(st.tuples(st.sampled_from(["message", "leave", "close"]), st.integers(0, 7))))
def test_the_choice_is_always_the_longest_silent_of_those_left(steps):
    everyone = [SimpleNamespace(is_stopped=False, last_message_at=-n) for n in range(8)]
    order = Drain(everyone, 1)
    for now, (step, number) in enumerate(steps, 1):
        if step == "message":
            everyone[number].last_message_at = now
        elif step == "leave":
            everyone[number].is_stopped = True
        else:
            left = [each for each in everyone if not each.is_stopped]
            expected = min(left, key=lambda each: each.last_message_at, default=None)
            assert order.take_longest_silent() is expected
            if expected:
                expected.is_stopped = True


@BOTH_SIGNALS
async def test_a_full_send_queue_is_delivered_before_the_close(private, number):
    deployment = private(drain_seconds=0.01, **UNLIMITED)
    sender, slow = await stalled_pair(deployment, deployment.login())
    sent = await fill(sender, slow.id, 200_000)
    deployment.b.process.send_signal(number)
    await sender.sees(slow.id, online=False)
    arrived = []
    while (found := await slow.read_frame())[0] != CLOSE:
        if found[0] == TEXT and (frame := json.loads(found[1]))["type"] == "event":
            arrived.append(frame["message_id"])
    assert int.from_bytes(found[1]) == 1012
    refused = [(await sender.receive())["reply_to"] for _ in range(len(sent) - len(arrived))]
    assert arrived == [each for each in sent if each not in refused]
    if number == signal.SIGUSR1:
        slow.transport.abort()
        await eventually(lambda: deployment.b.metric("bridge_send_queue_bytes") == 0)


@BOTH_SIGNALS
async def test_the_close_waits_for_earlier_messages_and_later_ones_are_refused(private, number):
    deployment = private(drain_seconds=0.01)
    desktop, phone = await pair(deployment, user := deployment.login())
    await open_link(deployment.a, user, phone)
    deployment.b.freeze()
    earlier = await desktop.send(phone)
    await desktop.reaches(desktop)
    deployment.a.process.send_signal(number)
    await eventually(lambda: deployment.a.metric("bridge_closes_total", code="1012") == 1)
    later = await desktop.send(phone)
    assert (await desktop.error(later))["code"] == "service_unavailable"
    deployment.b.thaw()
    assert await desktop.ending() == (None, 1012)
    if earlier not in [frame.get("reply_to") for frame in desktop.received()]:
        assert (await phone.receive())["message_id"] == earlier
    assert later not in "".join(phone.texts)


async def test_every_message_to_endpoints_being_drained_arrives_or_is_refused(private):
    deployment = private(drain_seconds=1, log_level="info", **UNLIMITED)
    user = deployment.login()
    sender = await Endpoint.join(deployment.b, user)
    targets = [await Endpoint.join(deployment.a, user) for _ in range(8)]
    await sender.sees(targets[-1])
    await drain(deployment.a)
    sent = []
    while any(target.is_open for target in targets):
        sent += [await sender.send(target) for target in targets]
        await asyncio.sleep(0.002)
    arrived = [f["message_id"] for t in targets for f in t.received() if f["type"] == "event"]
    refused = [(await sender.receive())["reply_to"] for _ in range(len(sent) - len(arrived))]
    assert sorted(arrived + refused) == sorted(sent)


async def test_sigusr1_during_start_up_is_ignored(private, own):
    deployment = private(redis=(redis := own(Redis())), count=0)
    redis.stop()
    instance = deployment.launch()
    await eventually(lambda: instance.records("store.waiting"))
    instance.process.send_signal(signal.SIGUSR1)
    redis.start()
    assert await is_ready(instance.wait_until_started())


async def test_bridge_dev_drains_too(own):
    deployment = Development(drain_seconds=0.1)
    instance = own(deployment.a)
    endpoint = await Endpoint.join(instance, deployment.login())
    await drain(instance)
    assert await endpoint.ending() == (None, 1012)
    assert await asyncio.to_thread(instance.stop) == 0
    deployment.check_output()


async def test_a_rolling_restart_cuts_far_fewer_requests_with_a_drain(private):
    async def unknown_outcomes(drain_seconds):
        deployment = private(drain_seconds=3, log_level="info")
        scene = RollingRestart(deployment, 400, seconds_between_requests=3, request_seconds=0.3)
        outcomes = await scene.run(drain_seconds)
        assert outcomes["answered"] and scene.crowd.closes[1012] >= 400
        return outcomes["outcome_unknown"]

    assert 2 * await unknown_outcomes(3) < await unknown_outcomes(0)
