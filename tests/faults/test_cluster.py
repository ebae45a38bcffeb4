"""Redis Cluster with its default settings, holding the logins too."""

import asyncio
import time

import httpx
import pytest

from tests.support.deployment import FREQUENT_HEARTBEAT, User, log_in
from tests.support.process import run_bridge
from tests.support.redis_cluster import RedisCluster
from tests.support.servers import PASSWORD, Redis, free_port
from tests.support.traffic import Traffic
from tests.support.wire import Endpoint, eventually, is_ready, pair, rest


@pytest.fixture(scope="module")
def redis():
    with RedisCluster() as cluster:
        yield cluster


async def traffic_by_master(deployment):
    """One user's traffic on each master."""
    cluster, found = deployment.redis, {}
    while len(found) < 3:
        traffic = await Traffic.start(deployment)
        if found.setdefault(cluster.master_of(cluster.slot_of(traffic.user)), traffic) != traffic:
            await traffic.finish()
    return found


async def is_served(instance, user):
    return (await rest(instance, user)).status_code == 200


async def finish_without_errors(traffics):
    for traffic in traffics:
        await traffic.finish()
        assert traffic.refused == [] and not traffic.was_shown_offline()


@pytest.mark.parametrize("fault", ["killed", "frozen"])
async def test_losing_a_master_disconnects_nobody_and_spares_the_others(private, redis, fault):
    deployment = private(redis=redis, heartbeat_interval=1, log_level="info")
    others = await traffic_by_master(deployment)
    master, affected = others.popitem()
    # A third of them, unless another test has moved a slot.
    partitions = [redis.master_of(slot) for slot in redis.used_slots()].count(master)
    others_replicas = [node for node in redis.nodes if not node.is_master]

    master.stop() if fault == "killed" else master.freeze()
    try:
        await eventually(lambda: deployment.a.metric("bridge_partitions_down") == partitions)
        assert await is_ready(deployment.a)
        await eventually(lambda: any(node.is_master for node in others_replicas), 30)
        await affected.finish()
        assert affected.refused
        await finish_without_errors(others.values())
        await eventually(lambda: is_served(deployment.a, affected.user))
        await (await Endpoint.join(deployment.a, affected.user)).reaches(affected.endpoints[3])
    finally:
        master.start() if fault == "killed" else master.thaw()
        redis.wait_until_whole()


async def test_a_slot_that_moves_is_a_gap_for_its_own_users_alone(private, redis):
    deployment = private(redis=redis, log_level="info")
    others = await traffic_by_master(deployment)
    _, affected = others.popitem()
    slot = redis.slot_of(affected.user)
    for _ in range(2):
        await asyncio.to_thread(redis.move_slot, slot, lambda: time.sleep(0.05))
        await affected.flows()
    await affected.finish()
    await finish_without_errors(others.values())

    desktop = affected.endpoints[0]
    await rest(deployment.b, affected.user, "POST", f"/{desktop.id}/revoke")
    await eventually(lambda: desktop.socket.close_code == 4002)


async def test_a_login_is_found_while_its_slot_moves(private, redis):
    deployment, user = private(redis=redis, count=1, **FREQUENT_HEARTBEAT), User.new()
    key = f"lookup:monkeycode_ai_session:{log_in(redis.client, user).cookie}"
    endpoint = await Endpoint.join(deployment.a, user)

    def list_endpoints():
        url = f"{deployment.a.url}/api/v1/endpoints"
        assert httpx.get(url, headers=user.headers, trust_env=False).status_code == 200

    await asyncio.to_thread(redis.move_slot, redis.client.keyslot(key), list_endpoints)
    await asyncio.to_thread(list_endpoints)
    await endpoint.reaches(endpoint)


async def test_masters_share_the_work_and_messages_stay_in_their_shard(private, own):
    cluster = own(RedisCluster())
    deployment = private(redis=cluster, log_level="info")

    def connections():
        return sum(node.client.info("clients")["connected_clients"] for node in cluster.nodes)

    pairs = [await pair(deployment) for _ in range(20)]
    before = connections()
    pairs += [await pair(deployment) for _ in range(180)]
    assert connections() <= min(before + 2 * 3, 2 * (2 * 12 + 2 * 3) + 6 + 3 * 2)

    for node in cluster.nodes:
        node.client.config_resetstat()
    for desktop, phone in pairs:
        await desktop.reaches(phone)
    stats = [node.client.info("commandstats") for node in cluster.masters]
    published = [each["cmdstat_spublish"]["calls"] for each in stats]
    assert all(0.2 < count / sum(published) < 0.47 for count in published)
    for node in cluster.nodes:
        bus = node.cluster_info()
        assert "cluster_stats_messages_publish_sent" not in bus
        assert ("cluster_stats_messages_publishshard_received" in bus) != node.is_master


def test_check_passes_and_a_url_of_the_wrong_form_gets_the_right_one(private, redis, own):
    deployment = private(redis=redis, count=1)
    deployment.login()
    settings = deployment.settings | {"port": 0, "ops_port": 0}
    seeds = f" 127.0.0.1:{free_port()}, localhost:{redis.nodes[4].port}"  # The first one is down.
    checked = run_bridge(
        "check", **settings | {"redis_url": f"Redis+Cluster://:{PASSWORD}@{seeds}"}
    )
    assert checked.returncode == 0 and "login sessions are here" in checked.stdout

    not_a_cluster = own(Redis()).url().replace("redis:", "redis+cluster:")
    for setting, url, advice in [
        *(("redis_url", node.url(), "must be redis+cluster://") for node in redis.masters),
        ("session_redis_url", redis.nodes[0].url(), "must be redis+cluster://"),
        ("redis_url", not_a_cluster, "must begin redis://"),
        ("redis_url", f"{redis.url()}1", "only database 0"),
    ]:
        (line,) = run_bridge("serve", **settings | {setting: url}).stderr.splitlines()
        assert advice in line and setting.upper() in line
