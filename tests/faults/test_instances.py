"""Instances that die, freeze and restart."""

import asyncio
import sys
import time

from tests.support.deployment import DEFAULT_TIMING, FREQUENT_HEARTBEAT
from tests.support.raw import fill, stalled_pair
from tests.support.servers import Redis
from tests.support.wire import Endpoint, http, listed, open_link, pair, rejoin, rest, upgrade


async def test_a_killed_instances_endpoints_are_refused_for_and_go_offline_with_their_lease(
    private,
):
    # The next heartbeat is far off, so only a timer for the lease itself can be in time.
    deployment = private(heartbeat_interval=4, heartbeat_timeout=0.9, lease_ttl=5)
    desktop, phone = await pair(deployment, user := deployment.login())
    deployment.b.kill()
    killed_at = time.time()
    await asyncio.sleep(0.1)
    error = await desktop.error(await desktop.send(phone))
    assert (error["code"], error["retryable"]) == ("target_unavailable", True)

    await desktop.sees(phone, online=False)
    assert time.time() < killed_at + 5 + 2
    assert desktop.directory[phone.id]["last_seen_at"] <= killed_at * 1000
    assert (await desktop.error(await desktop.send(phone)))["code"] == "target_offline"
    assert (await listed(deployment.a, user))[phone.id]["online"] is False


async def test_an_instance_that_wakes_from_a_freeze_leaves_a_newer_lease_alone(private):
    deployment = private(**FREQUENT_HEARTBEAT)
    desktop, phone = await pair(deployment, user := deployment.login())
    deployment.b.freeze()
    new_phone = await Endpoint.join(deployment.a, user, phone.id)
    await phone.send(desktop)
    deployment.b.thaw()
    assert await phone.ending() == (None, 4001)
    await asyncio.sleep(1)  # Its late clean-up must leave the new lease alone.
    await new_phone.reaches(desktop)
    await desktop.reaches(new_phone)
    await rejoin(deployment, user, desktop, new_phone)


async def test_a_stopping_instance_says_1012_and_releases_only_its_own_leases(private):
    deployment = private()
    desktop, phone = await pair(deployment, user := deployment.login())
    assert await asyncio.to_thread(deployment.b.stop) == 0
    assert await phone.ending() == (None, 1012)
    await desktop.sees(phone, online=False)  # Long before the lease would have run out.
    await desktop.reaches(desktop)
    assert (await listed(deployment.a, user))[desktop.id]["online"] is True


async def test_a_stalled_client_and_a_frozen_redis_do_not_hold_up_a_shutdown(rig):
    deployment = rig(**DEFAULT_TIMING)
    sender, stalled = await stalled_pair(deployment, user := deployment.login())
    await fill(sender, stalled.id, 200_000)
    others = [await Endpoint.join(deployment.b, deployment.login()) for _ in range(3)]

    deployment.redis.freeze()
    deployment.b.process.terminate()
    exiting = asyncio.create_task(asyncio.to_thread(deployment.b.process.wait, 10))
    assert [await endpoint.ending() for endpoint in others] == [(None, 1012)] * 3
    refusal = await upgrade(deployment.b, user)
    assert (refusal.status_code, "Retry-After" in refusal.headers) == (503, True)
    assert "stopping" in (await http(deployment.b, "GET", "/readyz")).json()["message"]
    assert await exiting == 0
    assert sender.is_open


async def test_a_pattern_subscriber_does_not_hide_a_dead_instance(private, own):
    deployment = private(redis=own(Redis()))
    desktop, phone = await pair(deployment, user := deployment.login())
    await open_link(deployment.a, user, phone)
    own(deployment.redis.client.pubsub()).psubscribe("*")
    deployment.b.kill()
    await asyncio.sleep(2)
    for _ in range(3):
        error = await desktop.error(await desktop.send(phone))
        assert (error["code"], error["retryable"]) == ("target_unavailable", True)
    assert deployment.a.metric("bridge_silent_links") == 1


AN_HOUR_AHEAD = """
import sys, time, time_machine
from bridge.cli import main
with time_machine.travel(time.time() + 3600):
    sys.exit(main())
"""


async def test_an_instance_with_a_wrong_clock_stores_true_times(private):
    deployment = private(count=1, heartbeat_interval=0.05)
    wrong = deployment.add_instance(command=(sys.executable, "-c", AN_HOUR_AHEAD))
    user, started = deployment.login(), time.time() * 1000
    phone = await Endpoint.join(wrong, user)
    assert phone.welcome["server_time"] > started + 3_500_000
    await asyncio.sleep(1)  # Long enough for a heartbeat to store `last_seen_at`.
    await rest(wrong, user, "PATCH", f"/{phone.id}", json={"alias": "Phone"})
    await asyncio.to_thread(wrong.stop)

    # A revision that an earlier release took from a wrong clock is not passed on as a time.
    ahead = "UPDATE bridge.directories SET revision = revision + 3600000"
    deployment.postgres.sql(ahead, deployment.database)
    await Endpoint.join(deployment.a, user)
    for view in (await listed(deployment.a, user)).values():
        for name in "created_at", "updated_at", "last_seen_at":
            assert started - 1000 < view[name] < time.time() * 1000 + 1000, name
