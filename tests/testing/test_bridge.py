"""`bridge.testing`, as an endpoint's author uses it."""

import asyncio
import socket
from datetime import date
from uuid import uuid4

import httpx
import pytest

from bridge.client import Backoff, Management, OutcomeUnknown, Stopped
from bridge.settings import BadSetting
from bridge.testing import Bridge, make_message


@pytest.fixture
def bridge():
    with Bridge() as running:
        yield running


async def test_a_logout_ends_one_session_at_once(bridge):
    first = bridge.login()
    second = bridge.login(first)
    async with bridge.agent(first, "phone") as phone, bridge.agent(second) as desktop:
        await bridge.logout(first)
        assert (phone.state, phone.reason.code) == ("stopped", "unauthorized")
        await desktop.wait_for(lambda: not desktop.find("phone").online)
        assert desktop.connections == 1
    with pytest.raises(Stopped, match="login session"):
        await bridge.agent(first).__aenter__()


async def test_a_drop_cuts_a_request_and_the_agent_returns(bridge):
    user, arrived = bridge.login(), asyncio.Event()
    desktop = bridge.agent(user, "desktop")

    @desktop.on_request("wait")
    async def wait(request):
        arrived.set()
        await asyncio.Event().wait()

    async with desktop, bridge.agent(user) as phone:
        request = asyncio.create_task(phone.request("desktop", "wait"))
        await arrived.wait()
        await bridge.drop(phone)
        with pytest.raises(OutcomeUnknown):
            await request
        await phone.wait_online()
        assert (phone.connections, desktop.connections) == (2, 1)
        await bridge.drop(desktop.machine_id.upper())
        await desktop.wait_for(lambda: desktop.connections == 2)


async def test_large_messages_pass_together(bridge):
    user = bridge.login()
    desktop = bridge.agent(user, "desktop")

    @desktop.on_request("echo")
    async def echo(request):
        return request.payload

    payloads = [{"text": letter * 80_000} for letter in "abcd字"]
    async with desktop, bridge.agent(user) as phone:
        requests = (phone.request("desktop", "echo", payload) for payload in payloads)
        assert await asyncio.gather(*requests) == payloads


async def test_a_drop_spares_another_user_on_the_same_machine(bridge):
    options = {"machine_id": str(uuid4()), "backoff": Backoff(first=60, longest=120)}
    ada, bob = (bridge.agent(bridge.login(), **options) for _ in range(2))
    async with ada, bob:
        await bridge.drop(ada)
        assert ada.state == "reconnecting"
        with pytest.raises(LookupError, match="reconnecting"):
            await bridge.drop(ada)
        assert await bob.close()
    with pytest.raises(LookupError, match="not connected"):
        await bridge.drop(str(uuid4()))


async def test_bridges_side_by_side_have_their_own_users_and_settings(bridge):
    async with Bridge(max_endpoints=1) as small:
        user = small.login()
        async with small.agent(user), Management(url=small.url, cookie=user.cookie) as api:
            assert len(await api.list()) == 1
            with pytest.raises(Stopped, match=r"limit|most|many"):
                await small.agent(user).__aenter__()
        with pytest.raises(Stopped, match="login session"):
            await bridge.agent(user).__aenter__()
    assert httpx.get(f"{bridge.url}/readyz", trust_env=False).status_code == 200  # This blocks.


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="max_endponts, redis_url"):
        Bridge(max_endponts=1, redis_url="redis://localhost")
    with pytest.raises(BadSetting, match="MAX_ENDPOINTS"):
        Bridge(max_endpoints=-1)
    with pytest.raises(RuntimeError, match="not running"):
        Bridge().login()
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(BadSetting, match="PORT"):
        Bridge(port=taken.getsockname()[1]).__enter__()


def test_a_made_message_is_what_a_handler_would_get():
    source = str(uuid4())
    message = make_message({"名": (1, date(2026, 1, 2))}, method="a.b", type="event", source=source)
    assert message.payload == {"名": [1, "2026-01-02"]}
    assert (message.type, message.method, message.source) == ("event", "a.b", source)
    assert make_message().payload == {}
    for payload in [1], {"a": object()}, {"a": "x" * 300_000}:
        with pytest.raises(ValueError, match=r"JSON object|frame limit"):
            make_message(payload)
