"""Promises 1, 3 and 6 while Redis, or the way to it, fails: nobody is closed within the grace."""

import asyncio
import time

import msgspec
import pytest

from tests.support.deployment import DEFAULT_TIMING, FREQUENT_HEARTBEAT
from tests.support.outages import LOSING_DATA, OUTAGES, TOTAL
from tests.support.proxy import Proxy, subscribers
from tests.support.servers import Postgres
from tests.support.traffic import Traffic
from tests.support.wire import (
    Endpoint,
    eventually,
    http,
    is_ready,
    listed,
    open_link,
    pair,
    rejoin,
    rest,
    upgrade,
)

TOLD_TO_RETRY = ("service_unavailable", 1013)


def outage(deployment, name):
    return OUTAGES[name](deployment.redis, deployment.redis_link, deployment.a)


@pytest.mark.parametrize("name", OUTAGES)
async def test_every_connection_stays_and_every_message_is_accounted_for(rig, name):
    deployment = rig(**DEFAULT_TIMING)
    traffic = await Traffic.start(deployment)
    async with outage(deployment, name):
        await asyncio.sleep(2.1)
        if name in TOTAL:
            local = await Endpoint.send(*traffic.endpoints[:2])
            assert not await is_ready(deployment.a)
            refusal = await upgrade(deployment.a, traffic.user)
            assert (refusal.status_code, "Retry-After" in refusal.headers) == (503, True)
            assert (await rest(deployment.a, traffic.user)).json()["code"] == 503
            assert (await http(deployment.a, "GET", "/healthz")).status_code == 200
            await eventually(lambda: deployment.a.metric("bridge_suspended_users") == 1)
    await asyncio.sleep(0.5)
    await eventually(lambda: deployment.a.metric("bridge_subscription_losses_total") >= 1)
    for each in deployment.instances if name in LOSING_DATA else ():
        await eventually(lambda each=each: each.records("subscription.data_in_doubt"))
    await traffic.finish()
    assert not traffic.was_shown_offline()
    assert name not in TOTAL or (local, "service_unavailable") in traffic.refused
    assert all(view["online"] for view in (await listed(deployment.b, traffic.user)).values())


async def test_leases_that_expire_during_an_outage_are_taken_again(rig):
    deployment = rig(heartbeat_timeout=2.4, lease_ttl=3)
    traffic = await Traffic.start(deployment)
    async with outage(deployment, "redis_refuses"):
        await traffic.endpoints[2].sees(traffic.endpoints[0], online=False)
    await traffic.finish()


async def test_an_evicted_lease_is_taken_again(rig):
    deployment = rig()
    traffic = await Traffic.start(deployment)
    deployment.redis.client.delete(*deployment.redis.client.keys("*leases"))
    await asyncio.sleep(1)
    await traffic.finish()
    assert not traffic.was_shown_offline()


async def test_a_redis_that_kept_its_data_is_enough_but_one_that_lost_it_is_not(rig, own):
    deployment = rig(postgres=(postgres := own(Postgres())), **DEFAULT_TIMING)
    traffic = await Traffic.start(deployment)
    await asyncio.to_thread(postgres.stop)
    async with outage(deployment, "redis_pauses"):
        await asyncio.sleep(2)
    await traffic.flows()

    deployment.redis.client.flushall()
    await eventually(lambda: deployment.a.metric("bridge_redis_data_losses_total"))
    await asyncio.sleep(1)
    sent = await Endpoint.send(*traffic.endpoints[:2])
    await asyncio.to_thread(postgres.start)
    await traffic.finish()
    assert (sent, "service_unavailable") in traffic.refused


async def test_past_the_grace_connections_close_a_few_at_a_time(rig):
    deployment = rig(outage_grace=1, **DEFAULT_TIMING)
    desktop, phone = await pair(deployment, user := deployment.login())
    crowd = [desktop] + [await Endpoint.join(deployment.a, deployment.login()) for _ in range(40)]

    async def closed_after(endpoint):
        assert await endpoint.ending() == TOLD_TO_RETRY
        return time.monotonic() - started

    started = time.monotonic()
    async with outage(deployment, "redis_refuses"):
        times = await asyncio.gather(*map(closed_after, crowd))
    assert min(times) > 1 and max(times) - min(times) > 2
    await phone.sees(desktop, online=False)
    await rejoin(deployment, user, desktop, phone)


async def test_a_message_that_is_still_unsettled_after_the_grace_closes_its_sender_alone(private):
    deployment = private(outage_grace=1)
    desktop, phone = await pair(deployment, user := deployment.login())
    laptop, tablet = await pair(deployment, user)
    await open_link(deployment.a, user, phone)
    deployment.b.freeze()
    await desktop.send(phone)
    await laptop.send(tablet)
    await Endpoint.join(deployment.a, user, tablet.id)  # So the laptop's target has ended.
    assert await desktop.ending() == TOLD_TO_RETRY
    assert not [frame for frame in desktop.received() if "reply_to" in frame]
    await laptop.reaches(laptop)
    await eventually(lambda: deployment.a.metric("bridge_messages_total", result="unknown") >= 2)


async def test_what_an_instance_cannot_read_on_its_channel_is_counted_and_closes_nobody(rig):
    deployment = rig()
    traffic = await Traffic.start(deployment)
    old_format = [[0, traffic.user.id, "a", 1, "b", 0.0, [b"{}"], 1, "old"], [4, 0.0]]
    items = [old_format, [1, "later", [[99, "a new record"]]], [2, "later", []], [1, "x", [[3]]], 7]
    junk = [*map(msgspec.msgpack.encode, items), b"", b"{", b'{"user":1}', b"\xc1", b"\x91" * 5000]
    for channel in deployment.redis.client.pubsub_channels():
        for data in junk:
            deployment.redis.client.publish(channel, data)
    await traffic.finish()
    assert not traffic.refused
    assert deployment.a.metric("bridge_bus_unreadable_total") == len(junk)


async def test_a_long_quiet_spell_changes_nothing(rig):
    deployment = rig("--timeout", "1", **DEFAULT_TIMING)
    desktop, phone = await pair(deployment, user := deployment.login())
    await phone.reaches(desktop)
    await asyncio.sleep(7)  # Past Redis's idle timeout, and redis-py's default one for reads.
    deployment.redis.client.script_flush()
    await phone.reaches(desktop)
    await desktop.reaches(await Endpoint.join(deployment.b, user))
    assert deployment.redis_link.subscriptions == 1


async def test_without_the_session_redis_nobody_is_logged_out(private, own, redis):
    link = own(Proxy(redis.port))
    deployment = private(session_redis_url=redis.url(link.port), **FREQUENT_HEARTBEAT)
    desktop, phone = await pair(deployment, user := deployment.login())
    link.refuse()
    assert (await upgrade(deployment.a, user)).status_code == 503
    assert not await is_ready(deployment.a)
    await asyncio.sleep(1)
    await desktop.reaches(phone)
    link.heal()
    await rejoin(deployment, user, desktop, phone)


async def test_a_message_for_a_connection_that_was_replaced_on_the_way_is_stale(rig):
    deployment = rig()
    desktop, phone = await pair(deployment, user := deployment.login())
    await desktop.reaches(phone)
    deployment.redis_link.black_hole(subscribers)  # So `a` goes on using the old generation.
    new_phone = await Endpoint.join(deployment.b, user, phone.id)
    sent = await desktop.send(phone)
    await desktop.reaches(desktop)  # So `a` has routed the message before it.
    deployment.redis_link.heal()
    error = await desktop.error(sent)
    assert (error["code"], error["retryable"]) == ("stale_route", True)
    await desktop.reaches(new_phone)
