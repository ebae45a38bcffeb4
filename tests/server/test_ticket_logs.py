"""What the default log level says of closes, refused hellos and messages that did not arrive."""

import pytest
from websockets.exceptions import InvalidStatus

from bridge.actors.journal import LOGGED_FOR_A_USER
from tests.support.raw import stalled_pair
from tests.support.wire import Endpoint, eventually, new_id, open_socket


async def record_of(deployment, event, **facts):
    (record,) = await eventually(lambda: deployment.records(event, **facts))
    return record


async def test_each_close_and_refused_hello_has_its_code_and_cause(private):
    deployment = private(count=1, log_level=None, max_endpoints=1)
    instance, user = deployment.a, deployment.login()
    await Endpoint.greet(instance, user, profile={"platform": "darwin"})
    refusal = await record_of(deployment, "hello.refused", user=user.id, machine_id=None)
    assert refusal["code"] == 1008 and "profile.platform" in refusal["reason"]

    first = await Endpoint.join(instance, user)
    extra = await Endpoint.greet(instance, user)
    assert "limit" in (await record_of(deployment, "hello.refused", machine_id=extra.id))["reason"]

    second = await Endpoint.join(instance, user, first.id)
    await second.socket.send(b"binary")
    await (await Endpoint.join(instance, deployment.login())).socket.close(1001)
    for code, words in (4001, "replaced"), (1003, "binary"), (1001, "the endpoint closed"):
        assert words in (await record_of(deployment, "connection.closed", code=code))["reason"]


async def test_a_stalled_endpoint_is_told_from_an_outage(private):
    deployment = private(count=1, log_level=None, stall_timeout=0.5)
    sender, stalled = await stalled_pair(deployment, deployment.login())
    for _ in range(10):
        await sender.send(stalled, {"pad": "x" * 250_000})
    record = await record_of(deployment, "connection.closed", machine_id=stalled.id)
    assert (record["code"], record["reason"]) == (1013, "the endpoint stopped reading")
    await eventually(lambda: deployment.records("message.undelivered", result="target_closed"))


async def test_a_refused_origin_and_a_full_instance_are_logged(private):
    deployment = private(count=1, log_level=None, max_connections=1)
    user = deployment.login()
    with pytest.raises(InvalidStatus):
        await open_socket(deployment.a, user, origin="https://other.example")
    await record_of(deployment, "endpoint.authentication_failed", origin="https://other.example")
    await Endpoint.join(deployment.a, user)
    with pytest.raises(InvalidStatus):
        await open_socket(deployment.a, user)
    assert "full" in (await record_of(deployment, "upgrade.refused", user=user.id))["reason"]


async def test_refused_messages_are_named_and_one_users_flood_hides_nobody(private):
    deployment = private(count=1, log_level=None)
    noisy, quiet = [await Endpoint.join(deployment.a, deployment.login()) for _ in range(2)]
    await quiet.reaches(quiet)
    for _ in range(400):
        await noisy.send(new_id())
    lost = await quiet.send(new_id())
    record = await record_of(deployment, "message.undelivered", message_id=lost)
    assert (record["source"], record["result"]) == (quiet.id, "target_unavailable")

    def total():
        left_out = deployment.records("log.limited", of="message.undelivered")
        return len(deployment.records("message.undelivered")) + sum(r["count"] for r in left_out)

    await eventually(lambda: total() == 401, 20)
    assert len(deployment.records("message.undelivered", source=noisy.id)) <= 2 * LOGGED_FOR_A_USER
