"""Promises 1, 3 and 6 while Redis, or the way to it, fails."""

import asyncio
import time
from contextlib import suppress

import pytest
from websockets.exceptions import ConnectionClosed

from tests.support.deployment import MARKER
from tests.support.proxy import Proxy, subscribers
from tests.support.servers import free_port
from tests.support.wire import (
    Endpoint,
    eventually,
    http,
    is_ready,
    listed,
    pair,
    rejoin,
    rest,
    upgrade,
)

TOLD_TO_RETRY = ("service_unavailable", 1013)

OUTAGES = {
    "refused": (lambda d: d.redis_link.refuse(), lambda d: d.redis_link.heal()),
    "black-holed": (lambda d: d.redis_link.black_hole(), lambda d: d.redis_link.heal()),
    "frozen": (lambda d: d.redis.freeze(), lambda d: d.redis.thaw()),
    "read-only": (
        lambda d: d.redis.client.replicaof("127.0.0.1", free_port()),
        lambda d: d.redis.client.replicaof("NO", "ONE"),
    ),
    "out of memory": (
        lambda d: d.redis.client.config_set("maxmemory", 1),
        lambda d: d.redis.client.config_set("maxmemory", 0),
    ),
}


async def test_every_outage_fails_closed_within_two_seconds_and_heals_by_itself(rig):
    deployment = rig()
    desktop, phone = await pair(deployment, user := deployment.login())
    for outage, (begin, end) in OUTAGES.items():
        begin(deployment)
        await asyncio.sleep(2)
        with suppress(ConnectionClosed):
            await desktop.send(desktop)
        assert not await is_ready(deployment.a), outage
        assert await desktop.ending() == TOLD_TO_RETRY, outage
        assert not [frame for frame in desktop.received() if "payload" in frame], outage

        refusal = await upgrade(deployment.a, user)
        assert (refusal.status_code, "Retry-After" in refusal.headers) == (503, True)
        assert (await rest(deployment.a, user)).json()["code"] == 503
        assert (await http(deployment.a, "GET", "/healthz")).status_code == 200
        end(deployment)
        desktop, phone = await rejoin(deployment, user, desktop, phone)


async def test_after_redis_loses_its_data_and_scripts_everyone_comes_back(rig):
    deployment = rig(heartbeat_interval=30, lease_ttl=60)
    desktop, phone = await pair(deployment, user := deployment.login())
    redis = deployment.redis
    for lose_data in lambda: (redis.stop(), redis.start()), lambda: redis.client.flushall():
        lose_data()
        assert [await desktop.ending(), await phone.ending()] == [TOLD_TO_RETRY] * 2
        desktop, phone = await rejoin(deployment, user, desktop, phone)

    redis.client.script_flush()
    await (await Endpoint.join(deployment.a, user)).reaches(phone)


async def test_a_silent_subscription_closes_that_instances_connections_alone(rig):
    deployment = rig()
    desktop, phone = await pair(deployment, user := deployment.login())
    deployment.redis_link.black_hole(subscribers)
    await phone.send(desktop)
    assert await desktop.ending() == TOLD_TO_RETRY
    await phone.sees(desktop, online=False)
    assert phone.is_open

    desktop, phone = await rejoin(deployment, user, desktop, phone)
    deployment.redis_link.heal()  # What the old subscription held back must not come late.
    await asyncio.sleep(0.2)
    await phone.reaches(desktop)


@pytest.mark.parametrize("then_cut", [True, False], ids=["cut", "silent"])
async def test_a_publish_whose_reply_is_lost_is_neither_repeated_nor_denied(rig, then_cut):
    deployment = rig()
    desktop, phone = await pair(deployment)
    deployment.redis_link.lose_reply_to(MARKER.encode(), then_cut=then_cut)
    sent = await desktop.send(phone)
    assert await desktop.ending() == TOLD_TO_RETRY
    assert not [frame for frame in desktop.received() if "reply_to" in frame]

    await eventually(lambda: is_ready(deployment.a))
    await phone.sees(desktop, online=False)
    assert [frame["message_id"] for frame in phone.received()] == [sent]


async def test_a_subscriber_dropped_for_its_output_buffer_notices_it(rig):
    deployment = rig("--client-output-buffer-limit", "pubsub 2mb 0 0")
    desktop, phone = await pair(deployment, user := deployment.login())
    deployment.redis_link.black_hole(subscribers)
    for _ in range(60):
        await phone.send(desktop, {"pad": "x" * 250_000})
    log = deployment.redis.folder / "server.log"
    await eventually(lambda: "output buffer limits" in log.read_text())
    deployment.redis_link.heal()
    assert await desktop.ending() == TOLD_TO_RETRY
    await rejoin(deployment, user, desktop, phone)


async def test_a_long_quiet_spell_changes_nothing(rig):
    deployment = rig("--timeout", "1", heartbeat_interval=30, lease_ttl=60)
    desktop, phone = await pair(deployment, user := deployment.login())
    await asyncio.sleep(7)  # Past Redis's idle timeout, and redis-py's default one for reads.
    await phone.reaches(desktop)
    await desktop.reaches(phone)
    assert len(await listed(deployment.a, user)) == 2
    assert deployment.redis_link.subscriptions == 1


async def test_without_the_session_redis_nobody_is_logged_out(private, own, redis):
    link = own(Proxy(redis.port))
    deployment = private(session_redis_url=redis.url(link.port), heartbeat_interval=0.25)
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
    deployment.redis_link.black_hole(subscribers)  # So `a` goes on using the old generation.
    new_phone = await Endpoint.join(deployment.b, user, phone.id)
    sent = await desktop.send(phone)
    await asyncio.sleep(0.1)
    deployment.redis_link.heal()
    error = await desktop.error(sent)
    assert (error["code"], error["retryable"]) == ("stale_route", True)
    await desktop.reaches(new_phone)


@pytest.mark.parametrize("change", ["revoke", "replace"])
async def test_a_revoke_or_replacement_waits_for_an_instance_that_cannot_hear_it(rig, change):
    deployment = rig()
    old, phone = await pair(deployment, user := deployment.login())
    neighbour = await Endpoint.join(deployment.a, user)
    deployment.redis_link.black_hole(subscribers)
    started = time.monotonic()
    if change == "revoke":
        assert (await rest(deployment.b, user, "POST", f"/{old.id}/revoke")).status_code == 200
    else:
        await Endpoint.join(deployment.b, user, old.id)
    assert time.monotonic() - started > 1
    for sender, target in (old, neighbour), (old, phone), (neighbour, old):
        with suppress(ConnectionClosed):
            await sender.send(target)
    assert [await old.ending(), await neighbour.ending()] == [TOLD_TO_RETRY] * 2
    await phone.reaches(phone)
    assert not [frame for frame in old.received() + neighbour.received() if "payload" in frame]


async def test_a_revoke_waits_for_an_instance_that_does_not_know_it_was_unsubscribed(rig):
    deployment = rig()
    old, _ = await pair(deployment, user := deployment.login())
    neighbour = await Endpoint.join(deployment.a, user)
    deployment.redis_link.black_hole(subscribers)
    name = deployment.a.records("subscription.ready")[0]["instance"]
    (link,) = filter(subscribers, deployment.redis_link.links)
    deployment.redis.client.client_kill("{}:{}".format(*link.writers[1].get_extra_info("sockname")))
    assert not deployment.redis.client.pubsub_channels(f"*{name}")

    assert (await rest(deployment.b, user, "POST", f"/{old.id}/revoke")).status_code == 200
    with suppress(ConnectionClosed):
        await old.send(neighbour)
    await neighbour.ending()
    assert not [frame for frame in neighbour.received() if "payload" in frame]
