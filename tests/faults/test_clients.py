"""Clients that vanish, stall, crawl, or sit behind a slow link."""

import asyncio
import random
from contextlib import suppress

import pytest
from websockets.exceptions import ConnectionClosed

from tests.support import raw
from tests.support.deployment import BRISK, DEFAULT_TIMING, UNLIMITED
from tests.support.proxy import Proxy
from tests.support.raw import RawClient, fill, frame, stalled_pair
from tests.support.wire import API, Endpoint, eventually, hello, listed, new_id, pair, rest

MIB = 1 << 20


async def test_clients_that_vanish_during_store_calls_leak_no_lease_and_cross_no_answer(rig):
    deployment = rig(**DEFAULT_TIMING)
    deployment.redis_link.delay = deployment.postgres_link.delay = 0.01
    users, dice = [deployment.login() for _ in range(6)], random.Random(7)

    async def vanish(user, machine_id):
        client = await RawClient.dial(deployment.a)
        if dice.random() < 0.3:
            client.write(f"GET {API} HTTP/1.1\r\nCookie: {user.headers['Cookie']}\r\n\r\n".encode())
        else:
            client.write(raw.upgrade_request(user.cookie))
            if dice.random() < 0.8:
                assert await client.status() == 101
                client.write(frame(hello(machine_id, device_name=user.id)))
                if dice.random() < 0.2:  # On a slow machine no other would get this far.
                    await client.read_frame()
        await asyncio.sleep(dice.uniform(0, 0.12) * dice.choice([1, 1, 4]))
        client.transport.abort()

    async def churn(user):
        machine_ids = [new_id() for _ in range(3)]
        for _ in range(8):
            *_, views = await asyncio.gather(
                *(vanish(user, each) for each in machine_ids), listed(deployment.a, user)
            )
            assert {view["device_name"] for view in views.values()} <= {user.id}

        async def all_offline():
            views = await listed(deployment.b, user)
            return not any(view["online"] for view in views.values())

        await eventually(all_offline)

    await asyncio.gather(*map(churn, users))
    await eventually(lambda: deployment.a.metric("bridge_actors") == 2)
    assert deployment.records("endpoint.registered")
    assert deployment.a.metric("bridge_handshakes_total", outcome="abandoned") > 0


async def test_a_target_that_stops_reading_is_refused_for_and_then_closed(private):
    deployment = private(**UNLIMITED | BRISK, stall_timeout=4, log_level="info")
    neighbour = await Endpoint.join(deployment.b, user := deployment.login())
    sender, stalled = await stalled_pair(deployment, user)  # Its wait for a pong begins now.
    before = deployment.b.resident_bytes()
    await fill(sender, stalled.id, 200_000)
    assert (await sender.receive())["error"]["code"] == "target_busy"
    for _ in range(300):
        if not sender.directory[stalled.id]["online"]:
            break
        await sender.send(stalled.id, {"pad": "x" * 200_000})
        await asyncio.sleep(0.002)
    assert deployment.b.resident_bytes() - before < 48 * MIB
    await sender.reaches(neighbour)

    await sender.sees(stalled.id, online=False)
    assert await stalled.close_code() == 1013
    assert deployment.b.metric("bridge_mailbox_bytes") < MIB


@pytest.mark.parametrize("buffered", [False, True], ids=["direct", "behind-a-buffer"])
async def test_a_slow_target_that_keeps_reading_is_not_closed_for_a_late_pong(shared, buffered):
    deployment = shared(**UNLIMITED | BRISK, stall_timeout=2, log_level="info")
    sender, slow = await stalled_pair(deployment, deployment.login())
    if buffered:  # Like a proxy that takes everything at once: only pongs can show progress.
        slow.reader._limit = 100 * MIB

    async def send_all():
        return [await sender.send(slow.id, {"pad": "x" * 64_000}) for _ in range(100)]

    sending, arrived = asyncio.create_task(send_all()), []
    for _ in range(100):  # Five seconds: over three times the wait for a pong.
        arrived.append((await slow.read_json())["message_id"])
        await asyncio.sleep(0.05)
    assert arrived == await sending
    assert await sender.send(slow.id) == (await slow.read_json())["message_id"]


@pytest.mark.parametrize(("ousting", "code"), [("revoke", 4002), ("replace", 4001)])
@pytest.mark.parametrize("tls", [True, False], ids=["wss", "ws"])
async def test_the_close_code_survives_a_transfer_over_a_slow_link(shared, own, tls, ousting, code):
    deployment = shared(tls=tls, **UNLIMITED, log_level="info", queue_messages=10_000)
    user, link = deployment.login(), own(Proxy(deployment.b.port, delay=0.05))
    desktop = await Endpoint.join(deployment.a, user)
    phone = await Endpoint.join(deployment.b, user, port=link.port)

    async def upload():
        with suppress(ConnectionClosed):
            for _ in range(100):
                await phone.send(desktop, {"pad": "x" * 200_000})

    uploading = asyncio.create_task(upload())
    await desktop.receive()
    for _ in range(30):
        await desktop.send(phone, {"pad": "x" * 200_000})
    await phone.receive()
    if ousting == "revoke":
        await rest(deployment.a, user, "POST", f"/{phone.id}/revoke")
    else:
        await Endpoint.join(deployment.a, user, phone.id)
    assert (await phone.ending())[1] == code
    await uploading


@pytest.mark.timeout(300)
async def test_ten_thousand_connections_that_abort_leave_nothing_behind(rig):
    deployment = rig(heartbeat_timeout=5, lease_ttl=6)
    instance, keys = deployment.b, deployment.redis.client.keys
    desktop, phone = await pair(deployment)
    baseline = instance.metric("bridge_actors"), len(keys("*leases"))

    async def cycle(user, count):
        machine_id = new_id()
        for n in range(count):
            client = await RawClient.open(instance, user)
            if n % 4:
                client.write(frame(hello(machine_id)))
            if n % 4 > 1:
                await client.read_frame()
            client.transport.abort()

    async def churn(count):
        cycles = asyncio.gather(*(cycle(deployment.login(), count // 20) for _ in range(20)))
        while not cycles.done():
            await desktop.reaches(phone)
            await asyncio.sleep(0.01)
        await cycles
        await eventually(lambda: instance.metric("bridge_actors") == baseline[0])
        return instance.resident_bytes()

    warm = await churn(1000)
    assert await churn(10_000) - warm < 8 * MIB
    await eventually(lambda: len(keys("*leases")) == baseline[1] and not keys("*usage"))


async def test_made_up_pongs_do_not_keep_a_closed_socket(shared):
    deployment = shared(tls=False, **UNLIMITED, log_level="info", queue_messages=10_000)
    sender, ghost = await stalled_pair(deployment, user := deployment.login())
    for _ in range(4):
        assert await sender.send(ghost.id, {"pad": "x" * 200_000})
        await ghost.read_json()
    await Endpoint.join(deployment.a, user, ghost.id)
    assert await ghost.close_code() == 4001
    for offset in range(700_000, 700_100):
        if ghost.reader.at_eof() or ghost.transport.is_closing():
            return
        ghost.write(frame(b"%d" % offset, raw.PONG) + frame(b"%d.0" % offset, raw.PONG))
        await asyncio.sleep(0.15)
    pytest.fail("the socket is still open")


async def test_a_flooder_that_is_closed_is_still_read_to_the_end(shared):
    deployment = shared(tls=False, **UNLIMITED, log_level="info", queue_messages=10_000)
    client = await RawClient.join(deployment.a, user := deployment.login())
    closing = asyncio.create_task(client.close_code())
    client.write(frame(b"{" + b" " * 100) * 100_000)
    await rest(deployment.a, user, "POST", f"/{client.id}/revoke")
    assert await closing in (4002, 1013)  # On a busy machine its unread errors close it first.
    await client.writer.drain()
    client.write(frame((1000).to_bytes(2), raw.CLOSE))
    assert await client.reader.read() == b""  # An abort would be a reset.
