"""Promise 5: what happens to an endpoint while its instance is cut off or frozen."""

import asyncio
from contextlib import suppress

import pytest
from websockets.exceptions import ConnectionClosed

from tests.support.deployment import DEFAULT_TIMING
from tests.support.outages import OUTAGES
from tests.support.proxy import subscribers
from tests.support.wire import (
    Endpoint,
    eventually,
    hello,
    is_ready,
    listed,
    open_socket,
    pair,
    rest,
)

ENDINGS = {"revoke": ("endpoint_revoked", 4002), "replace": (None, 4001)}


async def supersede(deployment, user, old, change):
    if change == "revoke":
        assert (await rest(deployment.b, user, "POST", f"/{old.id}/revoke")).status_code == 200
        return None
    return await Endpoint.join(deployment.b, user, old.id)


async def is_shut_out(old, neighbour, phone):
    """Send to and from the old connection until it is closed. Nothing may pass."""
    while old.is_open:
        for sender, target in (old, neighbour), (old, phone), (neighbour, old):
            with suppress(ConnectionClosed):
                await sender.send(target)
        await asyncio.sleep(0.005)
    await asyncio.sleep(0.2)
    passed = [f for each in (old, neighbour, phone) for f in each.received() if "payload" in f]
    return not passed


@pytest.mark.parametrize("change", ENDINGS)
@pytest.mark.parametrize("then", [None, "restart_empty", "restart_older"])
async def test_a_change_while_cut_off_holds_even_if_redis_then_forgets_it(rig, change, then):
    deployment = rig(**DEFAULT_TIMING)
    old, phone = await pair(deployment, user := deployment.login())
    neighbour = await Endpoint.join(deployment.a, user)
    await old.reaches(phone)
    deployment.redis_link.black_hole()
    if then == "restart_older":  # The snapshot has all that the cut-off instance ever wrote.
        async with OUTAGES[then](deployment.redis, None, None):
            new = await supersede(deployment, user, old, change)
    else:
        new = await supersede(deployment, user, old, change)
    checking = asyncio.create_task(is_shut_out(old, neighbour, phone))
    if then == "restart_empty":
        async with OUTAGES[then](deployment.redis, None, None):
            pass
    await asyncio.sleep(0.3)
    deployment.redis_link.heal()
    assert await old.ending() == ENDINGS[change]
    assert await checking and neighbour.is_open and phone.is_open
    assert new is None or new.is_open


@pytest.mark.parametrize("change", ENDINGS)
@pytest.mark.parametrize("how", ["silent", "unsubscribed", "forgotten"])
async def test_a_change_waits_for_an_instance_that_does_not_know_it_is_cut_off(rig, change, how):
    deployment = rig(**DEFAULT_TIMING)
    old, phone = await pair(deployment, user := deployment.login())
    neighbour = await Endpoint.join(deployment.a, user)
    link = deployment.redis_link
    link.black_hole()
    if how == "unsubscribed":
        (subscriber,) = filter(subscribers, link.links)
        address = subscriber.writers[1].get_extra_info("sockname")
        deployment.redis.client.client_kill("{}:{}".format(*address))
    if how == "forgotten":  # Redis no longer knows that there is an old connection to fence.
        deployment.redis.client.flushall()
        await eventually(lambda: deployment.b.records("subscription.data_in_doubt"))
        await eventually(lambda: is_ready(deployment.b))
    await supersede(deployment, user, old, change)
    checking = asyncio.create_task(is_shut_out(old, neighbour, phone))
    await asyncio.sleep(0.3)
    link.heal()
    assert await old.ending() == ENDINGS[change]
    assert await checking and neighbour.is_open


async def test_after_a_loss_a_later_hello_without_a_lease_closes_with_a_code_that_reconnects(rig):
    deployment = rig(**DEFAULT_TIMING)
    desktop, phone = await pair(deployment, user := deployment.login())
    deployment.postgres_link.lose_reply_to(b'"read_at"', then_cut=True)
    failed = await Endpoint.greet(deployment.a, user, phone.id)
    assert (await failed.ending())[1] == 1013
    await phone.reaches(desktop)
    deployment.redis.client.flushall()
    assert await phone.ending() == ("service_unavailable", 1013)
    await desktop.sees(phone, online=False)


@pytest.mark.parametrize("instance_stops", [False, True])
async def test_older_data_does_not_bring_back_an_endpoint_that_has_left(rig, instance_stops):
    deployment = rig(**DEFAULT_TIMING)
    desktop, phone = await pair(deployment, user := deployment.login())
    async with OUTAGES["restart_older"](deployment.redis, None, None):
        await phone.socket.close()
        await desktop.sees(phone, online=False)
        seen = len(desktop.snapshots)
        if instance_stops:
            await asyncio.to_thread(deployment.b.stop)

    async def is_offline():
        response = await rest(deployment.a, user, "GET", f"/{phone.id}")
        return response.is_success and not response.json()["data"]["online"]

    await eventually(is_offline)
    assert not any(snapshot[phone.id]["online"] for snapshot in desktop.snapshots[seen:])
    assert (await listed(deployment.a, user))[desktop.id]["online"]


async def test_endpoints_that_move_from_a_frozen_instance_do_not_wait_in_turn(private):
    deployment = private()
    user = deployment.login()
    old = [await Endpoint.join(deployment.b, user) for _ in range(6)]
    deployment.b.freeze()
    # In turn they would take 12 s, and a hello is refused after 8 s.
    new = await asyncio.gather(*(Endpoint.join(deployment.a, user, each.id) for each in old))
    deployment.b.thaw()
    assert [await each.ending() for each in old] == [(None, 4001)] * 6
    await new[0].reaches(new[5])


async def test_a_hello_that_failed_in_an_outage_does_not_count_as_a_replacement(rig):
    deployment = rig(**DEFAULT_TIMING)
    old = await Endpoint.join(deployment.a, user := deployment.login())
    rival = Endpoint(await open_socket(deployment.b, user), old.id)
    deployment.redis_link.refuse()
    async with OUTAGES["restart_empty"](deployment.redis, None, None):
        await rival.send_frame(hello(old.id))
        assert (await rival.ending())[1] == 1013
    await eventually(lambda: deployment.redis.client.keys("*leases"))
    deployment.redis_link.heal()
    assert await old.ending() == ("service_unavailable", 1013)
