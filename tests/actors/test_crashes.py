"""What an actor's crash takes down. The fixtures check that its log record quotes nothing."""

import asyncio

import pytest

from tests.support.deployment import BRISK, MARKER
from tests.support.proxy import Proxy
from tests.support.sabotage import BROKEN, COMMAND, POISON
from tests.support.servers import Redis
from tests.support.wire import Endpoint, eventually, http, is_ready, pair, rest


@pytest.fixture
def crashing(private, request):
    """Two instances, of which `a` has an actor that crashes on a certain word."""

    def deploy(kind):
        deployment = private(count=0, crashes_allowed=True)
        deployment.launch(command=(*COMMAND, f"crashing-{kind}"), cwd=request.config.rootpath)
        deployment.add_instance()
        deployment.a.wait_until_started()
        return deployment

    return deploy


async def recovers(deployment, kind, user, desktop, phone):
    await phone.sees(desktop, online=False)
    (record,) = await eventually(lambda: deployment.records("actor.crashed", kind=kind))
    assert record["exception"] == "RuntimeError" and record["trace"]
    await eventually(lambda: is_ready(deployment.a))
    await eventually(lambda: deployment.a.metric("bridge_partitions_down") == 0)
    await (await Endpoint.join(deployment.a, user, desktop.id)).reaches(phone)


async def test_a_connections_crash_closes_that_connection_alone(crashing):
    deployment = crashing("connection")
    desktop, phone = await pair(deployment, user := deployment.login())
    sibling = await Endpoint.join(deployment.a, user)
    await desktop.send(phone, {POISON: MARKER})
    assert await desktop.ending() == (None, 1011)
    await sibling.reaches(phone)
    await recovers(deployment, "connection", user, desktop, phone)


async def test_a_directorys_crash_closes_that_users_connections_here(crashing):
    deployment = crashing("directory")
    desktop, phone = await pair(deployment, user := deployment.login())
    stranger, strangers_phone = await pair(deployment)
    response = await rest(deployment.a, user, "PATCH", f"/{phone.id}", json={"alias": POISON})
    assert response.status_code == 503
    assert await desktop.ending() == (None, 1011)
    await stranger.reaches(strangers_phone)
    await recovers(deployment, "directory", user, desktop, phone)


@pytest.mark.parametrize("kind", ["router", "pubsub"])
async def test_a_crash_in_routing_closes_this_instances_connections(crashing, kind):
    deployment = crashing(kind)
    desktop, phone = await pair(deployment, user := deployment.login())
    stranger, _ = await pair(deployment)
    await desktop.send(phone, {POISON: MARKER})
    # In a cluster, the stranger is probably in another partition.
    for endpoint in [desktop, stranger] if isinstance(deployment.redis, Redis) else [desktop]:
        assert await endpoint.ending() == ("service_unavailable", 1013)
    await recovers(deployment, kind, user, desktop, phone)


async def test_a_task_that_crashes_is_restarted_and_fails_readiness_while_it_persists(
    private, request, tmp_path
):
    command = ("env", f"PYTHONPATH={request.config.rootpath}", *COMMAND, "crashing-task")
    timing = BRISK | {"heartbeat_timeout": 2.4}  # This process may be late with a pong.
    deployment = private(count=1, crashes_allowed=True, command=command, cwd=tmp_path, **timing)
    instance, user = deployment.a, deployment.login()
    desktop, phone = await pair(deployment, user)
    (tmp_path / BROKEN).touch()

    async def readiness():
        return (await http(instance, "GET", "/readyz")).json()["message"]

    async def is_failing():
        return "login_checks" in await readiness()

    await eventually(is_failing)
    assert instance.metric("bridge_task_crashes_total", task="login_checks") >= 3
    facts = {"task": "login_checks", "exception": "RuntimeError"}
    await eventually(lambda: instance.records("task.crashed", **facts))
    await asyncio.sleep(BRISK["lease_ttl"])  # The other tasks go on, and so renew the leases.
    await desktop.reaches(phone)

    (tmp_path / BROKEN).unlink()
    deployment.logout(user)
    assert await phone.ending() == ("unauthorized", 4003)
    await eventually(lambda: is_ready(instance), 30)


async def test_a_request_during_the_routers_restart_does_not_lock_its_user_out(
    private, own, request
):
    redis = own(Redis())
    link, planted = own(Proxy(redis.port)), (*COMMAND, "crashing-router")
    options = {"command": planted, "cwd": request.config.rootpath, "crashes_allowed": True}
    deployment = private(count=1, redis=redis, session_redis_url=redis.url(link.port), **options)
    crasher, user = await Endpoint.join(deployment.a, deployment.login()), deployment.login()
    link.black_hole()
    listing = asyncio.create_task(rest(deployment.a, user))
    await asyncio.sleep(0.2)
    await crasher.send(crasher, {POISON: MARKER})
    await crasher.ending()
    link.heal()
    await listing
    await eventually(lambda: is_ready(deployment.a))
    await Endpoint.join(deployment.a, user)
