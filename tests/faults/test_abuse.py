"""Promise 8. How long a bystander waits under each abuse is measured in the benchmarks."""

import asyncio
import time

import pytest

from tests.support import raw
from tests.support.abuse import ABUSES, abuse, cap_memory
from tests.support.deployment import User
from tests.support.process import BRIDGE
from tests.support.raw import CONTINUATION, PING, RawClient, frame
from tests.support.wire import Endpoint, eventually, message, pair, rest


@pytest.mark.parametrize("name", ABUSES)
async def test_abuse_stays_in_bounds_and_a_bystander_loses_nothing(shared, name):
    deployment = shared(tls=False, count=1, log_level="info")
    cap_memory(deployment.a)
    desktop, phone = await pair(deployment)
    before = deployment.a.resident_bytes()
    abusing = asyncio.create_task(abuse(name, deployment.a, deployment.login(), 1.5))
    while not abusing.done():
        await desktop.reaches(phone)
        await phone.reaches(desktop)
        assert deployment.a.resident_bytes() - before < 40 << 20
        await asyncio.sleep(0.01)
    await abusing


async def test_frames_that_carry_nothing_count_as_abuse_too(cluster):
    async def keep_sending(opening, noise):
        client = await RawClient.join(cluster.a, cluster.login())
        client.write(opening)
        closing = asyncio.create_task(client.close_code())
        while not closing.done():
            client.write(noise * 200)
            await asyncio.sleep(0.05)
        return await closing

    async with asyncio.timeout(30):
        codes = await asyncio.gather(
            keep_sending(b"", frame(b"", PING)),
            keep_sending(frame(b"", fin=False), frame(b"", CONTINUATION, fin=False)),
        )
    assert codes == [1008, 1008]


async def test_dawdling_sockets_are_dropped_and_cannot_use_up_the_files(private):
    limited = ("sh", "-c", 'ulimit -n 200 && exec "$@"', "-", *BRIDGE)
    deployment = private(count=1, command=limited)
    dawdlers = []
    for _ in range(400):
        dawdlers.append(await RawClient.dial(deployment.a))
        dawdlers[-1].write(b"GET /healthz HTTP/1.1\r\nX-Slow: ")
    desktop, phone = await pair(deployment)
    await desktop.reaches(phone)
    async with asyncio.timeout(20):
        assert await dawdlers[-1].reader.read() == b""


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
    started = time.monotonic()
    while time.monotonic() - started < 4.8:
        for endpoint in endpoints:
            for _ in range(4):
                await endpoint.send_frame(message(endpoint.id))
        await asyncio.sleep(0.02)
    for endpoint in endpoints:
        await endpoint.socket.close()
    lasted = time.monotonic() - started
    frames = [frame for endpoint in endpoints for frame in endpoint.received()]
    passed = sum("payload" in frame for frame in frames)
    assert 4 * rate <= passed <= 1.25 * rate * (lasted + 2)
    assert any(frame["type"] == "error" for frame in frames)
