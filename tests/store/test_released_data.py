"""What release 0.1.0 stored opens whole. `released/` holds dumps of data that it wrote."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

from tests.support.deployment import User
from tests.support.process import Bridge
from tests.support.wire import Endpoint, listed, rest

RELEASED = Path(__file__).parent / "released"


async def assert_opens_whole(instance, user, expected):
    views = await listed(instance, user)
    for view in expected:
        if view["device_name"] != "echo":  # `bridge dev` has connected that one again.
            assert views[view["machine_id"]] == view
    assert list(views) == [view["machine_id"] for view in expected]

    *_, renamed, revoked = expected
    desktop = await Endpoint.join(instance, user, renamed["machine_id"])
    assert desktop.directory[desktop.id]["alias"] == renamed["alias"] is not None
    refused = await Endpoint.greet(instance, user, revoked["machine_id"])
    assert await refused.ending() == ("endpoint_revoked", 4002)
    await rest(instance, user, "POST", f"/{refused.id}/restore")
    await desktop.reaches(await Endpoint.join(instance, user, refused.id))


async def test_postgresql(private, postgres):
    recorded = json.loads((RELEASED / "postgres.json").read_text())
    deployment = private(count=0)
    postgres.sql((RELEASED / "postgres.sql").read_text(), deployment.database)
    instance = deployment.add_instance()
    await assert_opens_whole(instance, deployment.login(recorded["user"]), recorded["endpoints"])


async def test_the_file_of_bridge_dev(own, tmp_path):
    recorded = json.loads((RELEASED / "dev.json").read_text())
    with closing(sqlite3.connect(tmp_path / "bridge.sqlite3")) as database:
        database.executescript((RELEASED / "dev.sql").read_text())
    (tmp_path / "echo.machine-id").write_text(recorded["endpoints"][0]["machine_id"] + "\n")
    dev = own(Bridge("dev", "--data-dir", tmp_path))
    assert dev.exports()["BRIDGE_COOKIE"] == recorded["cookie"]
    await assert_opens_whole(dev, User("", recorded["cookie"]), recorded["endpoints"])
