"""`/actors`, and who may read the operations port."""

import asyncio

import pytest

from bridge.server.process import raise_file_limit
from tests.support.deployment import COOKIE_MARKER, MARKER
from tests.support.raw import RawClient
from tests.support.scenes import PATIENT, actors, frozen_phone, get
from tests.support.servers import Postgres
from tests.support.wire import Endpoint, eventually, http


@pytest.fixture
def bridge(shared):
    return shared(**PATIENT)


async def test_the_first_row_names_the_stuck_endpoint_and_its_user(bridge):
    await Endpoint.join(bridge.a, bridge.login())
    user, phone = await frozen_phone(bridge)
    for sort in "depth", "bytes", "oldest_age", "high_water", "refused":
        rows = actors(bridge.a, sort=sort, kind="connection")
        assert (rows[0]["user"], rows[0]["machine_id"]) == (user.id, phone.id)
        assert [row[sort] for row in rows] == sorted((row[sort] for row in rows), reverse=True)

    (row,) = actors(bridge.a, limit=1)
    assert (row["kind"], row["machine_id"]) == ("connection", phone.id)
    assert row["processed"] >= row["high_water"] >= row["depth"] > 10
    assert row["bytes"] > 100_000 * (row["depth"] - 1)
    for path in "/actors", "/metrics", "/":
        assert MARKER not in (text := get(bridge.a, path).text) and COOKIE_MARKER not in text


async def test_a_directory_that_waits_for_postgresql_shows_with_its_user(private, own):
    postgres = own(Postgres())
    deployment = private(postgres=postgres, count=1)
    user = deployment.login()
    postgres.freeze()

    async def is_seen_waiting():
        await Endpoint.greet(deployment.a, user)
        await asyncio.sleep(0.2)
        return [row for row in actors(deployment.a, kind="directory") if row["depth"]]

    (row,) = await eventually(is_seen_waiting)
    assert (row["user"], row["machine_id"]) == (user.id, None)


async def test_filters_take_input_as_people_write_it(bridge):
    user = bridge.login()
    await Endpoint.join(bridge.a, user)
    await Endpoint.join(bridge.a, bridge.login())
    for written in user.id, f" {user.id.upper()} ", user.id[:8]:
        rows = actors(bridge.a, user=written, sort="High water", kind="", limit=" 9 ")
        assert sorted(row["kind"] for row in rows) == ["connection", "directory"]
        assert {row["user"] for row in rows} == {user.id}
    assert {row["kind"] for row in actors(bridge.a, Kind="Router")} == {"router"}


async def test_no_actor_is_missed_among_many(bridge):
    user = bridge.login()
    desktop = await Endpoint.join(bridge.b, user)
    await desktop.reaches(desktop)
    idle = bridge.login()
    raise_file_limit()
    for _ in range(510):  # More than the instance looks at in one go.
        await RawClient.open(bridge.b, idle)
    report = get(bridge.b, "/actors", params={"user": idle.id, "limit": 3}).json()
    assert (report["matched"], len(report["actors"])) == (510, 3)
    busiest = actors(bridge.b, kind="connection", sort="processed", limit=1)
    assert busiest[0]["machine_id"] == desktop.id


@pytest.mark.parametrize(
    "query",
    [
        *("sort=<b>", "limit=0", "limit=-1", "limit=1001", "limit=²"),
        *("kind=<b>", "user=<b>", "id=<b>", "<b>=1"),
    ],
)
def test_a_bad_query_is_told_the_rule_and_is_not_quoted(bridge, query):
    response = get(bridge.a, f"/actors?{query}")
    assert response.status_code == 400
    assert query.partition("=")[0].replace("<b>", "parameters") in response.json()["error"]
    assert "<b>" not in response.text


@pytest.mark.parametrize("path", ["/", "/metrics", "/actors"])
async def test_the_main_port_serves_none_of_this(bridge, path):
    assert (await http(bridge.a, "GET", path, headers=bridge.login().headers)).status_code == 404


def test_the_port_is_on_loopback_and_closed_to_rebound_names(bridge):
    assert bridge.a.ops_url.startswith("http://127.0.0.1:")
    for host in "rebound.example:9464", "localhost.rebound.example", "127.0.0.1.example", "[", "":
        for path in "/", "/metrics", "/actors":
            assert get(bridge.a, path, headers={"Host": host}).status_code == 403
    for host in "LocalHost:8000", "127.0.0.1", "[::1]:9464":
        response = get(bridge.a, "/actors", headers={"Host": host, "Origin": "https://a.example"})
        assert response.status_code == 200
        assert "access-control-allow-origin" not in response.headers
