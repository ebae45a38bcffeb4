"""Redis behind Sentinel and behind TLS, and PostgreSQL behind PgBouncer."""

import asyncio

import pytest

from tests.support.deployment import FREQUENT_HEARTBEAT
from tests.support.process import run_bridge
from tests.support.servers import PASSWORD, PgBouncer, Redis, Sentinel, free_port
from tests.support.traffic import Traffic
from tests.support.wire import Endpoint, eventually, listed, pair, rest


@pytest.mark.parametrize("is_planned", [False, True], ids=["master-dies", "planned"])
async def test_a_sentinel_failover_disconnects_nobody(private, own, is_planned):
    master = own(Redis("--repl-diskless-sync-delay", 0))
    replica = own(Redis("--replicaof", "127.0.0.1", master.port))
    await eventually(lambda: replica.client.info()["master_link_status"] == "up")
    sentinel = own(Sentinel(master))
    hosts = f"127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}"  # The first one is down.
    url = f"redis+sentinel://:{PASSWORD}@{hosts}/main/0?sentinel_password={PASSWORD}-s"
    deployment = private(redis=master, redis_url=url)
    traffic = await Traffic.start(deployment)
    await eventually(lambda: replica.client.keys("lookup:*"))  # The login must outlast the master.

    def has_examined_the_replica():
        known = sentinel.client.sentinel_slaves("main")
        return any(each["master-link-status"] == "ok" for each in known)

    await eventually(has_examined_the_replica)
    if is_planned:
        sentinel.client.execute_command("SENTINEL", "FAILOVER", "main")
    else:
        master.stop()
    await eventually(lambda: replica.client.info()["role"] == "master", 30)
    await eventually(lambda: len(replica.client.pubsub_channels("bridge*")) == 2)
    await traffic.finish()
    await (await Endpoint.join(deployment.a, traffic.user)).reaches(traffic.endpoints[3])


async def test_redis_over_tls_needs_a_trusted_certificate(private, own, certificate):
    port = free_port()
    files = "--tls-cert-file", certificate.cert, "--tls-key-file", certificate.key
    redis = own(Redis("--tls-port", port, "--tls-auth-clients", "no", *files))
    url = f"rediss://:{PASSWORD}@localhost:{port}"
    deployment = private(redis=redis, redis_url=f"{url}?ssl_ca_certs={certificate.ca}")
    desktop, phone = await pair(deployment)
    await desktop.reaches(phone)

    untrusting = deployment.settings | {"redis_url": url, "port": 0, "ops_port": 0}
    (line,) = run_bridge("serve", **untrusting).stderr.splitlines()
    assert "BRIDGE_REDIS_URL" in line and "certificate" in line


async def test_everything_works_behind_pgbouncer_in_transaction_mode(private, own, postgres):
    bouncer, deployment = own(PgBouncer(postgres)), private(count=0, **FREQUENT_HEARTBEAT)
    url = postgres.url(deployment.database, bouncer.port)
    for instance in [deployment.launch(database_url=url) for _ in range(2)]:
        instance.wait_until_started()

    async def use_everything(user):
        desktop, phone = await pair(deployment, user)
        await rest(deployment.a, user, "PATCH", f"/{phone.id}", json={"alias": "Phone"})
        await rest(deployment.a, user, "POST", f"/{phone.id}/revoke")
        await rest(deployment.b, user, "POST", f"/{phone.id}/restore")
        await (await Endpoint.join(deployment.b, user, phone.id)).reaches(desktop)
        assert (await listed(deployment.a, user))[phone.id]["alias"] == "Phone"

    await asyncio.gather(*(use_everything(deployment.login()) for _ in range(8)))
    await asyncio.sleep(1)  # For a heartbeat's statements too.
    assert [each.metric("bridge_store_errors_total") for each in deployment.instances] == [0, 0]
