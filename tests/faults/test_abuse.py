"""Promise 8. How long a bystander waits under each abuse is measured in the benchmarks."""

import asyncio
import time
from contextlib import aclosing

import pytest

from tests.support import raw
from tests.support.abuse import ABUSES, abuse, cap_memory, writing
from tests.support.deployment import NO_PONG_DEADLINE, UNLIMITED, User
from tests.support.process import BRIDGE
from tests.support.raw import RawClient, frame
from tests.support.wire import Endpoint, eventually, message, pair, rest

# What docs/guarantees.md says that each abuse is told, in order.
REFUSALS = {
    "messages": ["rate_limited", 1008],
    "large messages": ["rate_limited", 1008],
    "invalid messages": ["invalid_message", "rate_limited", 1008],
    "pings": ["rate_limited", 1008],
    "empty fragments": ["rate_limited", 1008],
    "one-byte fragments": ["invalid_message"],
    "a huge frame's header": [1009],
    "100,000 nested arrays": ["invalid_message"],
    "unfinished requests and hellos": [1008, "dropped"],
    "an endless cookie": [431],
    "an endless body": [413],
    "endless tiny chunks": [413],
    "pipelined requests": [429],
    "failed logins": [401],
}


@pytest.fixture
def capped(shared):
    # No other tests use these settings, so the cap stays with these.
    deployment = shared(tls=False, count=1, log_level="info", **NO_PONG_DEADLINE)
    cap_memory(deployment.a)
    return deployment


@pytest.mark.parametrize("name", ABUSES)
async def test_a_bystander_keeps_talking_during_abuse_and_memory_stays_bounded(capped, name):
    desktop, phone = await pair(capped)
    before = capped.a.resident_bytes()
    abusing = asyncio.create_task(abuse(name, capped.a, capped.login(), 30))
    try:
        # These take at least 1.5 s, and the abuse goes on until the last has come back.
        for _ in range(75):
            await desktop.reaches(phone)
            await phone.reaches(desktop)
            assert capped.a.resident_bytes() - before < 40 << 20
            assert not abusing.done(), abusing.exception() or "the bystander made no progress"
            await asyncio.sleep(0.02)
    finally:
        abusing.cancel()
        await asyncio.wait([abusing])


@pytest.mark.parametrize("name", ABUSES)
async def test_each_abuse_gets_its_documented_refusal(capped, name):
    told = []
    replies = ABUSES[name].answers(capped.a, capped.login())
    async with asyncio.timeout(30), aclosing(replies):
        async for reply in replies:
            if reply not in told:
                told.append(reply)
            if len(told) == len(REFUSALS[name]):
                break
    assert told == REFUSALS[name]


async def test_a_flooder_that_does_not_read_its_errors_is_closed_with_1013(private):
    # Nothing else may close it first, however slow the machine is.
    deployment = private(
        count=1, **UNLIMITED | NO_PONG_DEADLINE, stall_timeout=600, log_level="info"
    )
    client = await RawClient.join(deployment.a, deployment.login())
    with writing(client, frame(b"{") * 50_000, pause=0):
        (closed,) = await eventually(lambda: deployment.records("connection.closed"), 60)
    assert closed["code"] == 1013 and "errors unread" in closed["reason"]


async def test_unfinished_requests_are_dropped_and_cannot_use_up_the_files(private):
    limited = ("sh", "-c", 'ulimit -n 200 && exec "$@"', "-", *BRIDGE)
    deployment = private(count=1, command=limited)
    for _ in range(400):
        client = await RawClient.dial(deployment.a)
        client.write(b"GET /healthz HTTP/1.1\r\nX-Slow: ")
    desktop, phone = await pair(deployment)
    await desktop.reaches(phone)
    async with asyncio.timeout(20):
        assert await client.reader.read() == b""


async def test_oversized_cookies_and_bodies_are_answered(cluster):
    user = cluster.login()
    assert (await rest(cluster.a, User("", "x" * 10_000))).status_code == 401
    assert (await rest(cluster.a, User("", "x" * 60_000))).json()["code"] == 431
    response = await rest(cluster.a, user, "PATCH", f"/{user.id}", content=b" " * 2_000_000)
    assert (response.status_code, response.json()["code"]) == (413, 413)


async def test_a_flood_of_failed_logins_is_audited_as_a_count(private):
    deployment = private(count=1)
    for _ in range(300):
        client = await RawClient.dial(deployment.a)
        client.write(raw.upgrade_request(User.new().cookie))
        assert await client.status() == 401

    def records():
        return deployment.records("endpoint.authentication_failed", security_audit=True)

    await eventually(lambda: sum(record["count"] for record in records()) == 300)
    assert len(records()) < 50


async def test_a_user_spread_over_two_instances_gets_one_limit(shared):
    rate = 200
    cluster = shared(user_message_rate=rate, log_level="info")
    user = cluster.login()
    endpoints = [await Endpoint.join(instance, user) for instance in cluster.instances * 2]
    due = started = time.monotonic()
    while time.monotonic() - started < 4.8:
        for endpoint in endpoints:
            for _ in range(4):
                await endpoint.send_frame(message(endpoint.id))
        due += 0.02  # By the clock, so that a slow machine still sends over the limit.
        await asyncio.sleep(due - time.monotonic())
    for endpoint in endpoints:
        await endpoint.socket.close()
    lasted = time.monotonic() - started
    frames = [frame for endpoint in endpoints for frame in endpoint.received()]
    passed = sum("payload" in frame for frame in frames)
    assert 4 * rate <= passed <= 1.25 * rate * (lasted + 2)
    assert any(frame["type"] == "error" for frame in frames)
