"""Snapshots, replacement, revocation and restoration."""

import asyncio

import pytest

from tests.support.wire import Endpoint, eventually, hello, listed, new_id, open_socket, pair, rest


async def is_logged_once(deployment, event, **facts):
    assert len(await eventually(lambda: deployment.records(event, **facts))) == 1


async def test_every_change_brings_a_full_snapshot_oldest_first(deployment):
    user = deployment.login()
    desktop, phone = await pair(deployment, user)
    assert list(desktop.directory) == list(phone.directory) == [desktop.id, phone.id]

    joined_at = desktop.directory[phone.id]["last_seen_at"]
    await asyncio.sleep(0.01)
    await phone.socket.close()
    await desktop.sees(phone, online=False)
    assert desktop.directory[phone.id]["last_seen_at"] > joined_at

    await rest(deployment.b, user, "PATCH", f"/{phone.id}", json={"alias": "我的手机"})
    await desktop.sees(phone, display_name="我的手机", online=False)

    profile = {"device_name": "iPhone", "client_version": "2"}
    phone = await Endpoint.join(deployment.b, user, phone.id, profile=profile)
    await desktop.sees(phone, online=True, alias="我的手机", display_name="我的手机", **profile)

    await rest(deployment.b, user, "POST", f"/{phone.id}/revoke")
    await eventually(lambda: list(desktop.directory) == [desktop.id])

    await rest(deployment.b, user, "POST", f"/{phone.id}/restore")
    await desktop.sees(phone, online=False, alias="我的手机")
    assert list(desktop.directory) == [desktop.id, phone.id]


async def test_a_dropped_link_goes_offline(deployment):
    desktop, phone = await pair(deployment)
    phone.abort()
    await desktop.sees(phone, online=False)


async def test_snapshots_never_go_back_and_bursts_coalesce(deployment):
    user = deployment.login()
    desktop, phone = await pair(deployment, user)
    for n in range(20):
        instance = deployment.instances[n % len(deployment.instances)]
        await rest(instance, user, "PATCH", f"/{phone.id}", json={"alias": f"{n:02}"})
    crowd = [Endpoint(await open_socket(deployment.a, user), new_id()) for _ in range(18)]
    for endpoint in crowd:
        await endpoint.send_frame(hello(endpoint.id))
    for endpoint in crowd:
        await phone.sees(endpoint)
    await eventually(lambda: desktop.directory == phone.directory)

    for watcher in desktop, phone:
        history = [
            (seen.get(phone.id, {}).get("alias") or "", sum(v["online"] for v in seen.values()))
            for seen in watcher.snapshots
        ]
        assert history == sorted(history) and history[-1] == ("19", 20)
    assert len(crowd[0].snapshots) < len(crowd)


@pytest.mark.parametrize("on_same_instance", [True, False])
async def test_a_new_connection_replaces_the_old(deployment, on_same_instance):
    user = deployment.login()
    desktop, old = await pair(deployment, user)
    before = len(desktop.snapshots)
    new = await Endpoint.join(deployment.b if on_same_instance else deployment.a, user, old.id)
    assert await old.ending() == (None, 4001)

    await asyncio.sleep(0.3)  # The old connection's clean-up must leave the new lease alone.
    await new.reaches(desktop)  # This comes first: no snapshot shows that the route has changed.
    await desktop.reaches(new)
    assert [frame["type"] for frame in old.received()] == ["closed"]
    assert all(seen[old.id]["online"] for seen in desktop.snapshots[before:])
    facts = {"user": user.id, "machine_id": old.id, "security_audit": True}
    await is_logged_once(deployment, "endpoint.connection_replaced", **facts)
    await is_logged_once(deployment, "endpoint.registered", **facts)


async def test_of_many_racing_connections_exactly_one_stays(deployment):
    user, machine_id = deployment.login(), new_id()
    desktop = await Endpoint.join(deployment.a, user)
    instances = [deployment.a, deployment.b] * 5
    rivals = await asyncio.gather(*(Endpoint.greet(each, user, machine_id) for each in instances))
    await eventually(lambda: sum(rival.is_open for rival in rivals) == 1)
    (winner,) = [rival for rival in rivals if rival.is_open]
    assert {await rival.ending() for rival in rivals if rival is not winner} == {(None, 4001)}
    assert (await winner.receive())["type"] == "welcome"
    await winner.reaches(desktop)
    await desktop.reaches(winner)


async def test_a_revoked_endpoint_is_closed_and_kept_out_until_restored(deployment):
    user = deployment.login()
    desktop, phone = await pair(deployment, user)
    for _ in range(2):
        revoked = (await rest(deployment.a, user, "POST", f"/{phone.id}/revoke")).json()["data"]
        assert (revoked["status"], revoked["online"]) == ("revoked", False)
        assert "login" in revoked["notice"] and "stays valid" in revoked["notice"]
    assert await phone.ending() == ("endpoint_revoked", 4002)

    again = await Endpoint.greet(deployment.b, user, phone.id, profile={"device_name": "New"})
    assert await again.ending() == ("endpoint_revoked", 4002)
    assert again.received()[0]["error"]["retryable"] is False
    assert (await listed(deployment.b, user))[phone.id]["device_name"] == "Work laptop"

    for _ in range(2):
        restored = (await rest(deployment.a, user, "POST", f"/{phone.id}/restore")).json()["data"]
        assert restored["status"] == "active"
    await (await Endpoint.join(deployment.b, user, phone.id)).reaches(desktop)
    for event in "endpoint.revoked", "endpoint.restored":
        await is_logged_once(deployment, event, machine_id=phone.id, security_audit=True)


async def test_a_revoke_that_races_a_hello_always_wins_in_the_end(deployment):
    async def race(user):
        phone = await Endpoint.join(deployment.b, user)
        rival, _ = await asyncio.gather(
            Endpoint.greet(deployment.b, user, phone.id),
            rest(deployment.a, user, "POST", f"/{phone.id}/revoke"),
        )
        assert await rival.ending() == ("endpoint_revoked", 4002)
        assert (await listed(deployment.a, user))[phone.id]["online"] is False

    await asyncio.gather(*(race(deployment.login()) for _ in range(15)))
