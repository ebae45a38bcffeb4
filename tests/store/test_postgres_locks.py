"""A locked table must not make the bridge use up the connections that MonkeyCode needs too."""

import asyncio
from contextlib import asynccontextmanager

import asyncpg
import pytest

from tests.support.process import run_bridge
from tests.support.proxy import Proxy
from tests.support.servers import PgBouncer
from tests.support.wire import Endpoint, eventually, rest


@asynccontextmanager
async def locked(deployment, table):
    """Holds a lock on the table. Gives a function that counts the backends that wait for one."""
    holder = await asyncpg.connect(deployment.postgres.url(deployment.database))

    async def waiting():
        await holder.execute("SELECT pg_stat_clear_snapshot()")
        return await holder.fetchval(
            "SELECT count(*) FROM pg_stat_activity "
            "WHERE datname = current_database() AND wait_event_type = 'Lock'"
        )

    try:
        await holder.execute(f"BEGIN; LOCK TABLE {table}")
        yield waiting
    finally:
        await holder.close()


async def until_none(waiting):
    async def none_waits():
        return await waiting() == 0

    await eventually(none_waits)


@pytest.fixture(params=["direct", "pgbouncer"])
def stack(request, private, postgres, own):
    """A deployment with no instance yet, which reaches PostgreSQL directly or through PgBouncer."""
    deployment = private(count=0)
    if request.param == "pgbouncer":
        port = own(PgBouncer(postgres, pool_size=50)).port
        deployment.settings["database_url"] = postgres.url(deployment.database, port)
    return deployment


async def test_statements_that_time_out_leave_no_backend_waiting(stack):
    instance = stack.add_instance()
    async with locked(stack, "bridge.endpoints") as waiting:
        for _ in range(3):
            hello = await Endpoint.greet(instance, stack.login())
            assert (await rest(instance, stack.login())).status_code == 503
            assert await hello.ending() == ("service_unavailable", 1013)
            assert await waiting() <= 5
        await until_none(waiting)
    assert "BRIDGE_DATABASE_URL" in instance.records("store.failed")[0]["reason"]
    await Endpoint.join(instance, stack.login())


async def test_an_instance_that_stops_leaves_no_backend_waiting(stack):
    instance = stack.add_instance()
    async with locked(stack, "bridge.endpoints") as waiting:
        await Endpoint.greet(instance, stack.login())
        await eventually(waiting)
        assert await asyncio.to_thread(instance.stop) == 0
        await until_none(waiting)


async def test_a_link_that_breaks_leaves_no_backend_waiting(private, postgres, own):
    deployment, link = private(count=0), own(Proxy(postgres.port))
    instance = deployment.add_instance(database_url=postgres.url(deployment.database, link.port))
    async with locked(deployment, "bridge.endpoints") as waiting:
        await Endpoint.greet(instance, deployment.login())
        await eventually(waiting)
        link.refuse()
        await until_none(waiting)


async def test_start_up_and_check_name_the_lock_and_leave_no_backend_waiting(stack):
    assert run_bridge("migrate", **stack.settings).returncode == 0
    async with locked(stack, "bridge.migrations") as waiting:
        instance, impatient = stack.launch(), stack.launch()
        check = await asyncio.to_thread(run_bridge, "check", **stack.settings)
        assert check.returncode == 1 and "holds a lock" in check.stdout
        await eventually(lambda: "holds a lock" in str(instance.records("store.waiting")))
        impatient.kill()
        assert await asyncio.to_thread(instance.stop) == 0
        await until_none(waiting)
