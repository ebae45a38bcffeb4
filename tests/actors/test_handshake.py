"""Hello and welcome."""

import asyncio
import json
import time

import pytest

from tests.support.deployment import UNLIMITED
from tests.support.wire import PROFILE, Endpoint, hello, listed, message, new_id, open_socket, rest

ID = new_id()


async def test_the_welcome_comes_first_and_a_snapshot_second(deployment):
    user = deployment.login()
    endpoint = await Endpoint.join(deployment.a, user)
    welcome, snapshot = map(json.loads, endpoint.texts)

    assert abs(welcome.pop("server_time") - time.time() * 1000) < 10_000
    assert welcome == {
        "type": "welcome",
        "protocol_version": 1,
        "heartbeat": {"interval_ms": 30_000, "timeout_ms": 10_000},
        "limits": {
            "max_frame_bytes": 262_144,
            "max_endpoints": 20,
            "endpoint_message_rate": 500,
            "endpoint_byte_rate": 8 << 20,
            "user_message_rate": 1000,
            "user_byte_rate": 16 << 20,
            "burst_seconds": 2,
            "queue_messages": 2048,
            "queue_bytes": 8 << 20,
        },
    }
    assert abs(snapshot["endpoints"][0].pop("last_seen_at") - time.time() * 1000) < 10_000
    view = {"machine_id": endpoint.id, **PROFILE, "alias": None, "display_name": "Work laptop"}
    view |= {"protocol_version": 1, "online": True}
    assert snapshot == {"type": "directory.snapshot", "endpoints": [view]}


async def test_the_highest_common_version_is_chosen_and_unknown_fields_are_ignored(deployment):
    endpoint = Endpoint(await open_socket(deployment.a, deployment.login()))
    extra = {"protocol_versions": [7, 1, 0], "user_id": new_id(), "note": "\ud83d"}
    await endpoint.send_frame(hello(ID, colour="red") | extra)
    assert (await endpoint.receive())["protocol_version"] == 1


@pytest.mark.parametrize("versions", [[2, 3], []])
async def test_no_common_version_is_a_protocol_error(deployment, versions):
    endpoint = Endpoint(await open_socket(deployment.a, deployment.login()))
    await endpoint.send_frame({"type": "hello", "protocol_versions": versions})
    assert await endpoint.ending() == ("unsupported_protocol", 1002)
    assert endpoint.received()[0]["error"]["retryable"] is False


BAD_HELLOS = [
    ("hello", "{"),
    ("hello", "[]"),
    ("hello", "[" * 100_000),
    ("hello", '{"type":"hello","x":NaN}'),
    ("type", message(ID)),
    ("protocol_versions", hello(ID) | {"protocol_versions": 1}),
    ("protocol_versions", hello(ID) | {"protocol_versions": [True]}),
    ("protocol_versions", hello(ID) | {"protocol_versions": ["1"]}),
    ("machine_id", hello(ID.replace("-", ""))),
    ("machine_id", hello(ID + "\n")),
    ("machine_id", hello(None)),
    ("profile", hello(ID) | {"profile": None}),
    ("profile.device_name", hello(ID, device_name=" \u3000\t")),
    ("profile.device_name", hello(ID, device_name="名" * 256)),
    ("profile.device_name", hello(ID, device_name="a\0b")),
    ("profile.device_name", hello(ID, device_name="cut \ud83d")),
    ("profile.platform", hello(ID, platform="beos")),
    ("profile.platform", hello(ID, platform=["macos"])),
    ("profile.os_version", hello(ID, os_version=15)),
    ("profile.arch", hello(ID, arch="x" * 129)),
    ("profile.client_version", hello(ID, client_version=None)),
]


async def test_a_bad_hello_is_refused_by_field_and_stores_nothing(deployment):
    user = deployment.login()
    for field, frame in BAD_HELLOS:
        endpoint = Endpoint(await open_socket(deployment.a, user))
        await endpoint.send_frame(frame)
        assert await endpoint.ending() == ("invalid_message", 1008), field
        assert endpoint.received()[0]["error"]["message"].startswith(f"{field} ")
    assert await listed(deployment.a, user) == {}


async def test_profile_text_is_kept_as_written(deployment):
    user = deployment.login()
    profile = {"device_name": "🐒" * 255, "os_version": "'); DROP TABLE x; --\x1b[2J", "arch": ""}
    endpoint = await Endpoint.join(deployment.a, user, profile=profile)
    assert profile.items() <= (await listed(deployment.b, user))[endpoint.id].items()


async def test_a_late_hello_is_a_policy_violation(deploy):
    deployment = deploy(hello_timeout=0.5, max_endpoints=3)
    endpoint = Endpoint(await open_socket(deployment.a, deployment.login()))
    assert await endpoint.ending() == ("invalid_message", 1008)


async def test_the_endpoint_limit_stops_only_new_machines(deploy):
    deployment = deploy(max_endpoints=3)
    user = deployment.login()
    first, second, _ = [await Endpoint.join(deployment.a, user) for _ in range(3)]
    await first.socket.close()

    extra = await Endpoint.greet(deployment.b, user)
    assert await extra.ending() == ("endpoint_limit_exceeded", 1008)
    assert extra.received()[0]["error"]["retryable"] is False
    await Endpoint.join(deployment.b, user, first.id)

    await rest(deployment.a, user, "POST", f"/{second.id}/revoke")
    await Endpoint.join(deployment.b, user, extra.id)
    refusal = await rest(deployment.a, user, "POST", f"/{second.id}/restore")
    assert (refusal.status_code, refusal.json()["code"]) == (409, 10009)
    assert (await rest(deployment.a, user, "POST", f"/{first.id}/restore")).status_code == 200


async def test_the_limit_holds_under_concurrent_hellos_and_restores(deploy):
    deployment = deploy(max_endpoints=3)

    async def race(user):
        revoked = []
        for _ in range(4):
            revoked.append((await Endpoint.join(deployment.a, user)).id)
            await rest(deployment.a, user, "POST", f"/{revoked[-1]}/revoke")

        async def greets(instance):
            frame = await (await Endpoint.greet(instance, user)).receive()
            assert frame["type"] == "welcome" or "limit" in frame["error"]["code"]
            return frame["type"] == "welcome"

        async def restores(instance, machine_id):
            response = await rest(instance, user, "POST", f"/{machine_id}/restore")
            assert response.status_code in (200, 409)
            return response.status_code == 200

        instances = [deployment.a, deployment.b] * 2
        won = await asyncio.gather(*map(greets, instances * 2), *map(restores, instances, revoked))
        statuses = [view["status"] for view in (await listed(deployment.b, user)).values()]
        assert sum(won) == statuses.count("active") == 3

    await asyncio.gather(*(race(deployment.login()) for _ in range(4)))


async def test_revoked_endpoints_cannot_pile_up_without_end(cluster):
    user = cluster.login()
    known = await Endpoint.join(cluster.a, user)
    copies = f"""
        INSERT INTO bridge.endpoints
        SELECT user_id, gen_random_uuid(), 'Old', 'ios', '', '', '', 1, NULL, 'revoked', n, n, n, n
        FROM bridge.endpoints, generate_series(1, 998) n WHERE user_id = '{user.id}'
    """
    cluster.postgres.sql(copies, cluster.database)
    assert len((await Endpoint.join(cluster.b, user)).directory) == 2
    assert await (await Endpoint.greet(cluster.b, user)).ending() == (
        "endpoint_limit_exceeded",
        1008,
    )
    await Endpoint.join(cluster.b, user, known.id)
    assert len(await listed(cluster.a, user)) == 1000


async def test_frames_right_behind_the_hello_keep_their_order(deploy):
    deployment = deploy(**UNLIMITED, log_level="info", queue_messages=10_000)
    endpoint = await Endpoint.greet(deployment.a, deployment.login())
    sent = [await endpoint.send(endpoint) for _ in range(1000)]
    assert (await endpoint.receive())["type"] == "welcome"
    assert [(await endpoint.receive())["message_id"] for _ in sent] == sent
