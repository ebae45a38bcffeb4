"""The client and the management client against real instances, over WSS with a private CA."""

import asyncio
import json
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge.client import (
    Agent,
    ApiError,
    Management,
    NotDelivered,
    OutcomeUnknown,
    RemoteError,
    Stopped,
    Unreachable,
)
from bridge.client._internal.codec import write_payload
from bridge.client.messages import read_payload
from tests.client.harness import sees
from tests.support.deployment import MARKER, User
from tests.support.servers import free_port
from tests.support.wire import MAX_FRAME, new_id


@pytest.fixture
async def couple(cluster, join):
    user = cluster.login()
    desktop, phone = await join(cluster.a, user, "desktop"), await join(cluster.b, user, "phone")

    @desktop.on_request("echo")
    async def echo(request):
        return request.raw

    return user, desktop, phone


@pytest.fixture
def manage(cluster, enter, certificate):
    access = {"url": cluster.b.url, "ca_file": certificate.ca}
    return lambda user: enter(Management(cookie=user.cookie, **access))


async def test_requests_cross_instances(couple):
    _, _, phone = couple
    payloads = [{"n": n, "secret": MARKER} for n in range(200)]
    assert (
        await asyncio.gather(*(phone.request("desktop", "echo", p) for p in payloads)) == payloads
    )
    with pytest.raises(RemoteError, match="unknown_method"):
        await phone.request("desktop", "other")
    with pytest.raises(NotDelivered, match="target_unavailable"):
        await phone.request(new_id(), "echo")


async def test_awkward_payloads_survive(couple):
    _, _, phone = couple
    deep = json.loads("[" * 499 + "]" * 499)
    for payload in {"cut": "\ud83d", "电": 10**40}, {"deep": deep}, {"deep": deep, "a": "\udc00"}:
        assert await phone.request("desktop", "echo", payload) == payload
    raw = b'{ "n":%b, "f":1.10, "e":1E400 }' % (b"9" * 5000)
    assert await phone.request_raw("desktop", "echo", raw) == raw
    expected = {"n": Decimal("9" * 5000), "f": 1.1, "e": Decimal("1E400")}
    assert await phone.request("desktop", "echo", raw) == expected


_TEXT = st.text(st.characters(codec=None, max_codepoint=0xDBFF))  # No low surrogate to pair with.
_VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | _TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_TEXT, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(_TEXT, _VALUES, max_size=3))
def test_any_object_is_read_as_it_was_written(payload):
    raw = bytes(write_payload(payload))
    assert read_payload(raw) == json.loads(raw.decode()) == payload


async def test_the_clients_size_check_is_exactly_the_bridges(couple):
    _, desktop, phone = couple

    @desktop.on_request("size")
    async def size(request):
        fields = {"type", "message_id", "source", "method", "routed_at", "payload"}
        frame = {name: getattr(request, name) for name in fields} | {"target": desktop.machine_id}
        return {"size": len(json.dumps(frame, separators=(",", ":")))}

    room = MAX_FRAME - (await phone.request("desktop", "size", {"a": ""}))["size"]
    assert await phone.request("desktop", "size", {"a": "x" * room}) == {"size": MAX_FRAME}
    with pytest.raises(NotDelivered, match="payload_too_large"):
        await phone.request("desktop", "size", {"a": "x" * (room + 1)})


async def test_a_second_copy_replaces_the_first_which_stays_away(cluster, couple, join):
    user, desktop, _ = couple
    second = await join(cluster.b, user, "desktop")
    with pytest.raises(Stopped, match="replaced"):
        await desktop.serve_forever()
    assert (second.machine_id, second.state) == (desktop.machine_id, "online")


async def test_the_five_management_calls(couple, manage):
    user, desktop, phone = couple
    api, phone_id = await manage(user), phone.machine_id
    assert [each.display_name for each in await api.list()] == ["desktop", "phone"]
    assert (await api.rename(phone_id, " 手机 ")).alias == "手机"
    await desktop.wait_for(lambda: "手机" in [each.display_name for each in desktop.directory])
    assert (await api.rename(phone_id, None)).display_name == "phone"

    assert "login" in (await api.revoke(phone_id)).notice
    with pytest.raises(Stopped, match="endpoint_revoked"):
        await phone.serve_forever()
    assert (await api.show(phone_id.upper())).status == "revoked"
    assert (await api.restore(phone_id)).status == "active"

    for call, code in (
        (api.show(new_id()), "not_found"),
        (api.revoke("../other"), "not_found"),
        (api.rename(phone_id, "x" * 129), "invalid_request"),
        ((await manage(User.new())).list(), "unauthorized"),
    ):
        with pytest.raises(ApiError, match=code):
            await call


async def test_an_untrusted_certificate_and_a_bad_login_are_named(cluster, join):
    access = {"url": cluster.a.url, "cookie": cluster.login().cookie}
    with pytest.raises(Unreachable, match="certificate is not trusted"):
        async with Agent("test", fail_fast=True, **access):
            pass
    with pytest.raises(Unreachable, match="certificate is not trusted"):
        async with Management(**access) as api:
            await api.list()
    with pytest.raises(Stopped, match="unauthorized"):
        await join(cluster.a, User.new(), "stranger")


async def test_management_reports_the_request_rate_and_how_long_to_wait(private):
    deployment = private(count=1, user_request_rate=0.01)
    async with Management(url=deployment.a.url, cookie=deployment.login().cookie) as api:
        await api.list()
        with pytest.raises(Unreachable, match="too many requests") as refused:
            await api.list()
    assert refused.value.code == "rate_limited" and 0 < refused.value.retry_after <= 100
    assert deployment.a.metric("bridge_rest_rate_limited_total") == 1


async def test_it_outlives_its_instance_and_stops_at_logout(private, join):
    deployment = private(count=1, port=free_port(), heartbeat_interval=0.3)
    user, calls = deployment.login(), []
    desktop = await join(deployment.a, user, "desktop")
    phone = await join(deployment.a, user, "phone")

    @desktop.on_request("deploy")
    async def deploy(request):
        calls.append(request.payload)
        if len(calls) == 1:
            await asyncio.to_thread(deployment.a.stop)

    with pytest.raises(OutcomeUnknown):
        await phone.request("desktop", "deploy", {"n": 1})
    await asyncio.to_thread(deployment.a.process.wait)
    await asyncio.to_thread(deployment.add_instance)
    for agent in desktop, phone:
        await agent.wait_online()
    await sees(phone, desktop)
    await phone.request("desktop", "deploy", {"n": 2})
    assert calls == [{"n": 1}, {"n": 2}]

    deployment.logout(user)
    with pytest.raises(Stopped) as raised:
        await phone.serve_forever()
    assert (raised.value.code, raised.value.close_code) == ("unauthorized", 4003)
