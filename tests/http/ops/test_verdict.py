"""The verdict of `/actors` names the store or task at fault, and the incidents stay bounded."""

import asyncio
from contextlib import closing

from bridge.actors.incidents import ENDPOINTS_OF_A_KIND, Incidents
from tests.support.deployment import BRISK, Development
from tests.support.redis_cluster import RedisCluster
from tests.support.sabotage import BROKEN, COMMAND
from tests.support.scenes import get
from tests.support.servers import Postgres, Redis
from tests.support.suspension import report
from tests.support.wire import Endpoint, eventually, new_id


def problems(instance):
    return [each["text"] for each in report(instance)["findings"] if each["level"] == "problem"]


async def has_only(instance, *starts):
    def holds():
        found = problems(instance)
        return len(found) == len(starts) and all(map(str.startswith, found, starts))

    await eventually(holds, 30)


async def test_bridge_dev_is_judged_too(own):
    instance = own(closing(Development())).a
    await eventually(lambda: report(instance)["verdict"] == "serving")
    assert report(instance)["findings"] == report(instance)["incidents"] == []


async def test_an_idle_instance_names_the_one_store_that_is_away(private, own):
    postgres, redis, sessions = own(Postgres()), own(Redis()), own(Redis())
    instance = private(postgres=postgres, redis=redis, sessions=sessions, count=1).a
    for begin, end, problem in [
        (postgres.freeze, postgres.thaw, "Hellos and REST calls cannot be served. PostgreSQL"),
        (sessions.stop, sessions.start, "Logins cannot be checked. Redis (BRIDGE_SESSION_REDIS"),
        (redis.stop, redis.start, "Redis cannot be used, so"),
    ]:
        await asyncio.to_thread(begin)
        await has_only(instance, problem)
        assert not report(instance)["verdict"].startswith("serving")
        await asyncio.to_thread(end)
        await has_only(instance)


async def test_partitions_that_are_down_are_counted(private, own):
    cluster = own(RedisCluster())
    instance = private(redis=cluster, sessions=own(Redis()), count=1).a
    (master := cluster.masters[0]).freeze()
    await has_only(instance, "Redis cannot be used for ")
    master.thaw()
    await has_only(instance)


async def test_a_task_that_keeps_crashing_is_named(private, request, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    command = *COMMAND, "crashing-task"
    deployment = private(count=1, crashes_allowed=True, command=command, cwd=tmp_path, **BRISK)
    await Endpoint.join(deployment.a, deployment.login())
    (tmp_path / BROKEN).touch()
    await has_only(deployment.a, "Background work keeps crashing: login_checks")
    assert "actors or tasks crashed" in get(deployment.a, "/actors").text


def test_a_flood_of_one_kind_hides_no_other_and_normal_closes_are_left_out():
    incidents, stalled = Incidents(), new_id()
    incidents.add("connection.closed", 1013, "the endpoint stopped reading", new_id(), stalled)
    for code in 1000, 1001, *range(3000, 4000):
        incidents.add("connection.closed", code, "the endpoint closed it", new_id(), new_id())
    flood, stall = incidents.listed()
    assert (flood.count, len(flood.endpoints), flood.cause) == (1000, ENDPOINTS_OF_A_KIND, "link")
    assert (stall.endpoints[0].machine_id, stall.cause) == (stalled, "client")
