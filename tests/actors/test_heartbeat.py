"""Pings, the login re-check and leases, with short intervals."""

import asyncio
import time
from itertools import dropwhile

import pytest

from tests.support.deployment import BRISK
from tests.support.raw import PING, PONG, RawClient, frame
from tests.support.wire import Endpoint, eventually, message, new_id, pair

# The longest time for a pong that this lease allows, since the test's own process may be late.
TIMING = BRISK | {"heartbeat_timeout": 2.4}


async def test_native_pings_keep_coming_and_keep_the_lease_alive(deploy):
    deployment = deploy(**TIMING)
    user = deployment.login()
    desktop = await Endpoint.join(deployment.a, user)
    started = time.monotonic()
    client = await RawClient.join(deployment.b, user)
    for _ in range(9):  # Longer than a lease.
        opcode, payload = await client.read_frame()
        assert opcode == PING
        client.write(frame(payload, PONG))
    assert time.monotonic() - started > 7 * TIMING["heartbeat_interval"]
    # Between its registration and its lease, an endpoint may show as offline.
    shown = [seen[client.id]["online"] for seen in desktop.snapshots if client.id in seen]
    assert list(dropwhile(lambda is_online: not is_online, shown)) == [True]
    assert await desktop.send(client.id) == (await client.read_json())["message_id"]


async def test_a_missing_or_wrong_pong_closes_with_a_code_that_reconnects(deploy):
    deployment = deploy(**TIMING)
    user = deployment.login()
    desktop = await Endpoint.join(deployment.a, user)
    silent, wrong = [await RawClient.join(deployment.b, user) for _ in range(2)]
    while (await wrong.read_frame())[0] != PING:
        pass
    wrong.write(frame(b"something else", PONG))
    assert [await silent.close_code(), await wrong.close_code()] == [1011, 1011]
    await desktop.sees(silent.id, online=False)


async def test_a_logout_closes_that_sessions_connections_alone(deploy):
    deployment = deploy(**TIMING)
    user = deployment.login()
    _, phone = await pair(deployment, user)
    laptop = await Endpoint.join(deployment.a, deployment.login(user.id))
    deployment.logout(user)
    assert await phone.ending() == ("unauthorized", 4003)
    assert phone.received()[0]["error"]["retryable"] is False
    await laptop.sees(phone, online=False)
    await laptop.reaches(laptop)
    await eventually(lambda: deployment.records("endpoint.session_expired", machine_id=phone.id))


async def test_an_unreadable_session_is_not_a_logout_and_hides_no_other(shared):
    cluster = shared(**TIMING)
    unknown, blocked = cluster.login(), cluster.login()
    stays, goes = await Endpoint.join(cluster.a, unknown), await Endpoint.join(cluster.a, blocked)
    cluster.sessions.client.set(f"monkeycode_ai_session:{unknown.id}", "not a hash")
    session = '{"is_blocked":true}'
    cluster.sessions.client.hset(f"monkeycode_ai_session:{blocked.id}", blocked.cookie, session)
    assert await goes.ending() == ("unauthorized", 4003)
    await asyncio.sleep(2 * TIMING["heartbeat_interval"])
    await stays.reaches(stays)


@pytest.mark.parametrize("size", [500, 200_000], ids=["small messages", "large messages"])
async def test_a_pong_may_wait_behind_a_slow_upload(shared, size):
    cluster = shared(**TIMING)
    desktop = await Endpoint.join(cluster.a, user := cluster.login())
    phone = await RawClient.join(cluster.b, user)
    sent = [message(desktop.id, {"pad": "x" * size}) for _ in range(200_000 // size)]
    data = b"".join(map(frame, sent))
    for start in range(0, len(data), 2500):  # At 50 kB/s.
        phone.write(data[start : start + 2500])
        await asyncio.sleep(0.05)
    # The pings did not stop while the first was unanswered.
    assert [(await phone.read_frame())[0] for _ in range(5)] == [PING] * 5
    assert await desktop.send(phone.id) == (await phone.read_json())["message_id"]
    for each in sent:
        assert (await desktop.receive())["message_id"] == each["message_id"]


async def test_an_endpoint_that_never_pongs_is_closed_however_much_it_sends(shared):
    cluster = shared(heartbeat_interval=0.1, heartbeat_timeout=0.3)

    async def lasts(pad, pause):
        client = await RawClient.join(cluster.a, cluster.login())
        closing, count = asyncio.create_task(client.close_code()), 0
        while not closing.done():
            client.write(frame(message(new_id(), {"pad": pad})))
            count += 1
            await asyncio.sleep(pause)
        assert await closing == 1011
        return count * pause

    chatty, uploading = await asyncio.gather(lasts("", 0.1), lasts("x" * 5000, 0.02))
    assert chatty < 3 and uploading < 18 * 0.3 + 3
