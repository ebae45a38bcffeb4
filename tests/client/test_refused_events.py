"""An event that the bridge refuses after `send` has returned is never lost in silence."""

import pytest

from bridge.client import Agent, NotDelivered
from bridge.client._internal import refusals
from tests.client.harness import OTHER, PEER
from tests.support.wire import new_id


async def refuse_events(agent, line, count=1):
    ids = [await agent.send(PEER, "note") for _ in range(count)]
    for _ in ids:
        await line.refuse((await line.receive())["message_id"], "target_busy", retry_after_ms=500)
    await line.sync()
    return ids


async def test_the_next_send_to_that_target_raises_once_and_sends_nothing(wired):
    agent, line = wired
    first, *_ = await refuse_events(agent, line, 3)
    await agent.send(OTHER, "elsewhere")
    with pytest.raises(NotDelivered, match=f"event note .*{first}.* 2 more") as raised:
        await agent.send(PEER.upper(), "withheld")
    error = raised.value
    assert (error.code, error.message_id, error.retry_after) == ("target_busy", first, 0.5)
    await agent.send(PEER, "next")
    assert [(await line.receive())["method"] for _ in range(2)] == ["elsewhere", "next"]


async def test_on_refused_takes_the_place_of_raising(wired):
    (agent, line), seen = wired, []
    agent.on_refused(seen.append)
    assert await refuse_events(agent, line, 2) == [error.message_id for error in seen]
    await agent.send(PEER, "next")


async def test_a_refusal_too_late_to_be_matched_is_still_raised(wired, monkeypatch):
    monkeypatch.setattr(refusals, "REMEMBERED_MESSAGES", 0)
    [sent] = await refuse_events(*wired)
    with pytest.raises(NotDelivered, match=sent):
        await wired[0].send(PEER, "next")


async def test_leaving_the_block_raises_unless_it_is_already_failing(cluster, certificate):
    access = {"url": cluster.a.url, "cookie": cluster.login().cookie, "ca_file": certificate.ca}
    with pytest.raises(NotDelivered, match="target_unavailable") as raised:
        async with Agent("test", **access) as agent:
            sent = await agent.send(new_id(), "note")
    assert raised.value.message_id == sent
    with pytest.raises(KeyError):
        async with Agent("test", **access) as agent:
            await agent.send(new_id(), "note")
            raise KeyError
