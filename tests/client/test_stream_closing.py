"""A producer that closes stays online until the `end` of its streams has reached their readers."""

import asyncio

import pytest

from tests.client.harness import OTHER, PEER
from tests.client.test_stream_frames import Script, expect
from tests.client.test_streams import Source, numbers
from tests.support.proxy import Proxy
from tests.support.wire import PATIENCE, eventually

# A close with this timeout ends in time only if it does not wait for the timeout.
FOR_EVER = 10 * PATIENCE


async def test_the_last_items_cross_a_slow_link_between_instances(private, redis, own, join):
    cluster = private(redis_url=redis.url(own(Proxy(redis.port, delay=0.01)).port))
    user = cluster.login()
    source = Source(await join(cluster.b, user, "desktop"))
    phone = await join(cluster.a, user, "phone")
    stream = phone.stream("desktop", "count", {"items": 130, "size": 10_000})
    await anext(stream)
    await eventually(lambda: source.finished)
    await asyncio.sleep(0.7)  # The producer uses up its credit, and gets the rest all at once.
    closing = asyncio.create_task(source.agent.close(FOR_EVER))
    assert await numbers(stream) == list(range(1, 130))
    assert await asyncio.wait_for(closing, PATIENCE)


@pytest.mark.parametrize("together", [True, False])
async def test_agents_that_read_from_each_other_close_without_waiting(cluster, join, together):
    user = cluster.login()
    a, b = await join(cluster.a, user, "a"), await join(cluster.b, user, "b")
    for producer, reader in (a, b), (b, a):
        Source(producer)
        assert await numbers(reader.stream(producer.machine_id, "count", {"items": 1})) == [0]
    async with asyncio.timeout(PATIENCE):
        if together:
            assert all(await asyncio.gather(a.close(FOR_EVER), b.close(FOR_EVER)))
        else:
            assert await a.close(FOR_EVER) and await b.close(FOR_EVER)


@pytest.fixture
async def ended(wired):
    """An agent that has sent `end` to the scripted peer, and the bridge's end of its connection."""
    agent, line = wired
    Source(agent)
    await Script(line, "s").open(method="count", payload={"items": 0})
    await expect(line, "end")
    return wired


@pytest.mark.parametrize("is_refused", [False, True])
async def test_leaving_the_block_asks_until_there_is_an_answer_or_a_refusal(ended, is_refused):
    agent, line = ended
    leaving = asyncio.create_task(agent.__aexit__(None, None, None))
    first, second = await expect(line, "flush"), await expect(line, "flush")
    assert first == second and first["target"] == PEER and not leaving.done()
    if is_refused:
        await line.refuse(first["message_id"], "target_offline")
    else:
        await line.respond(first)
    await leaving
    assert not agent.discarded["refused_by_bridge"]


async def test_a_closing_agent_answers_a_flush(ended):
    agent, line = ended
    closing = asyncio.create_task(agent.close(FOR_EVER))
    flush = await expect(line, "flush")
    asked = await line.deliver("request", "agent.stream.flush", source=OTHER)
    async with asyncio.timeout(PATIENCE):
        while (await line.receive()).get("reply_to") != asked:
            pass
        await line.respond(flush)
        assert await closing


async def test_a_silent_reader_delays_the_close_only_until_its_timeout(ended):
    await asyncio.wait_for(ended[0].close(timeout=0.2), PATIENCE)
    assert (await expect(ended[1], "flush"))["target"] == PEER


async def test_a_rate_limited_flush_is_sent_again(ended):
    agent, line = ended
    closing = asyncio.create_task(agent.close(FOR_EVER))
    await line.refuse((await expect(line, "flush"))["message_id"], "rate_limited")
    await line.respond(await expect(line, "flush"))
    assert await asyncio.wait_for(closing, PATIENCE)


async def test_a_closing_agent_tells_callers_that_it_is_busy(ended):
    agent, line = ended
    closing = asyncio.create_task(agent.close(FOR_EVER))
    flush = await expect(line, "flush")
    await line.deliver("request", "any.method", source=OTHER)
    opening = {"stream": "late", "method": "count", "payload": {}, "credit": 1}
    await line.deliver("request", "agent.stream.open", opening, source=OTHER)
    errors = []
    async with asyncio.timeout(PATIENCE):
        while len(errors) < 2:
            payload = (await line.receive())["payload"]
            errors += [payload[key]["code"] for key in payload.keys() & {"agent_error", "error"}]
        await line.respond(flush)
        await closing
    assert errors == ["busy", "busy"]
