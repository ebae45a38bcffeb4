"""A client takes a new cookie after its user has logged in again."""

import pytest

from bridge.client import Agent, ApiError, Management, Misconfigured, Stopped
from tests.support.deployment import User
from tests.support.wire import new_id


async def test_an_agent_that_was_logged_out_carries_on_with_a_new_cookie(scripted, wired):
    agent, line = wired
    await line.socket.close(4003)
    with pytest.raises(Stopped, match="unauthorized"):
        await agent.serve_forever()
    with pytest.raises(Misconfigured):
        agent.set_cookie("not a cookie")
    agent.set_cookie(cookie := new_id())
    await agent.wait_online()
    await (await scripted.line()).sync()
    assert scripted.upgrades[-1].headers["Cookie"].endswith(cookie)


async def test_the_end_of_the_old_login_does_not_stop_an_agent_with_a_new_one(scripted, wired):
    agent, line = wired
    agent.set_cookie(new_id())
    await line.sync()
    await line.socket.close(4003)
    await agent.wait_for(lambda: agent.connections == 2)
    await (await scripted.line()).socket.close(4003)
    with pytest.raises(Stopped, match="unauthorized"):
        await agent.serve_forever()


@pytest.mark.parametrize(("code", "is_closed"), [(4002, False), (4003, True)])
async def test_a_cookie_starts_no_agent_that_is_revoked_or_closed(wired, code, is_closed):
    agent, line = wired
    await line.socket.close(code)
    with pytest.raises(Stopped):
        await agent.serve_forever()
    if is_closed:
        await agent.close()
    agent.set_cookie(new_id())
    assert agent.state == "stopped"


async def test_clients_that_began_with_a_stale_cookie(cluster, certificate, enter):
    access = {"url": cluster.a.url, "cookie": User.new().cookie, "ca_file": certificate.ca}
    agent, api = Agent("test", client_version="3.1", **access), await enter(Management(**access))

    @agent.on_request("ping")
    async def ping(request):
        return {"pong": True}

    with pytest.raises(Stopped, match="unauthorized"):
        await enter(agent)
    with pytest.raises(ApiError, match="unauthorized"):
        await api.list()
    cookie = cluster.login().cookie
    agent.set_cookie(cookie)
    api.set_cookie(cookie)
    await enter(agent)
    assert await agent.request(agent.machine_id, "ping") == {"pong": True}
    assert [endpoint.client_version for endpoint in await api.list()] == ["3.1"]
