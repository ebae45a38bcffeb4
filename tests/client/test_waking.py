"""A computer that sleeps, a clock that is set, and an upload that delays every pong.

No other deadline of the client is as short as `SOON`, so only noticing the wake can meet it.
"""

import asyncio
import time
from contextlib import closing, suppress

import pytest
import time_machine

from bridge.client import Agent, Backoff, State
from bridge.client._internal import connection, websocket
from tests.client.harness import COOKIE, PEER
from tests.support.proxy import Proxy
from tests.support.wire import eventually

SOON = 15
NEVER = Backoff(first=1000, longest=2000)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(websocket, "OPEN_SECONDS", 1000)
    monkeypatch.setattr(connection, "WELCOME_SECONDS", 1000)
    with time_machine.travel(time.time()) as traveller:
        yield traveller


@pytest.fixture
async def upload(wired_to):
    """Starts an upload that the bridge does not read."""
    tasks = []

    async def begin(**terms):
        agent, line = await wired_to(**terms)
        line.socket.transport.pause_reading()
        sends = (agent.send(PEER, "bulk", {"a": "x" * 250_000}) for _ in range(40))
        tasks.append(asyncio.gather(*sends))
        await asyncio.sleep(0.3)
        return agent, line

    yield begin
    await asyncio.gather(*tasks)


@pytest.fixture
def wired_to(scripted, enter):
    async def connect(**terms):
        scripted.terms = terms
        return await enter(scripted.agent(backoff=NEVER)), await scripted.line()

    return connect


@pytest.mark.parametrize("unconfirmed_frames", [0, 3, 40])
async def test_a_link_that_died_during_sleep_is_replaced(clock, wired_to, unconfirmed_frames):
    agent, line = await wired_to()
    line.socket.transport.pause_reading()
    sends = (agent.send(PEER, "bulk", {"a": "x" * 250_000}) for _ in range(unconfirmed_frames))
    sending = asyncio.gather(*sends, return_exceptions=True)
    await asyncio.sleep(0.3)
    clock.shift(3600)
    await eventually(lambda: agent.connections == 2, SOON)
    line.socket.transport.abort()
    await sending


async def test_data_from_before_the_sleep_does_not_keep_a_dead_link(clock, wired_to):
    agent, line = await wired_to()
    line.socket.transport.pause_reading()
    clock.shift(3600)
    await asyncio.sleep(1)
    await line.show()
    await eventually(lambda: agent.connections == 2, SOON)
    line.socket.transport.abort()


async def test_setting_the_clock_drops_no_healthy_link(clock, wired_to):
    agent, line = await wired_to()
    for step in -7200, 3600:
        clock.shift(step)
        await asyncio.sleep(0.4)
    await asyncio.sleep(websocket.WAKE_PONG_SECONDS + 0.5)
    await line.sync()
    assert (agent.state, agent.connections) == (State.ONLINE, 1)


async def test_waking_ends_the_wait_between_attempts(clock, wired_to):
    agent, line = await wired_to()
    await line.socket.close(1012)
    await agent.wait_for(lambda: agent.state is State.RECONNECTING)
    clock.shift(3600)
    await eventually(lambda: agent.connections == 2, SOON)


@pytest.mark.parametrize("hangs_at", ["upgrade", "welcome"])
async def test_waking_ends_an_attempt_that_hangs(clock, scripted, own, hangs_at):
    proxy = own(Proxy(int(scripted.url.rpartition(":")[2])))
    url = f"http://127.0.0.1:{proxy.port}"
    agent = Agent("test", url=url, cookie=COOKIE, backoff=NEVER, fail_fast=True)
    scripted.terms = None
    if hangs_at == "upgrade":
        proxy.black_hole()
    entering = asyncio.create_task(agent.__aenter__())
    await (eventually(lambda: proxy.links) if hangs_at == "upgrade" else scripted.line())
    scripted.terms, first = {}, set(proxy.links)
    clock.shift(3600)
    await eventually(lambda: proxy.links - first, SOON)
    proxy.heal()
    await asyncio.wait_for(entering, SOON)
    assert await agent.close()


async def test_the_bridges_pings_keep_a_slow_upload_alive(upload):
    agent, line = await upload(interval_ms=100, timeout_ms=2000)
    for _ in range(30):
        await line.socket.ping()
        await asyncio.sleep(0.1)
    line.socket.transport.resume_reading()
    assert [(await line.receive())["method"] for _ in range(40)] == ["bulk"] * 40
    assert (agent.state, agent.connections) == (State.ONLINE, 1)


async def test_setting_the_clock_does_not_drop_a_slow_upload(
    clock, cluster, certificate, enter, monkeypatch
):
    # Pongs come 0.7 s apart on an idle machine, and the last one after 4.8 s at the earliest.
    monkeypatch.setattr(websocket, "WAKE_PONG_SECONDS", 3.5)

    async def copy(reader, writer, pause):
        with closing(writer), suppress(OSError):
            while data := await reader.read(5000):
                await asyncio.sleep(len(data) * pause)
                writer.write(data)

    async def relay(client_reader, client_writer):
        reader, writer = await asyncio.open_connection("127.0.0.1", cluster.a.port)
        await asyncio.gather(
            copy(client_reader, writer, 1 / 50_000), copy(reader, client_writer, 0)
        )

    server = await enter(await asyncio.start_server(relay, "127.0.0.1", 0))
    url = cluster.a.url.replace(str(cluster.a.port), str(server.sockets[0].getsockname()[1]))
    cookie = cluster.login().cookie
    agent = await enter(Agent("test", url=url, cookie=cookie, ca_file=certificate.ca))
    seen, payload = [], {"a": "办" * 80_000}  # Fragments end in the middle of a character.

    @agent.on_event("bulk")
    async def bulk(event):
        seen.append(event.payload)

    await agent.send(agent.machine_id, "bulk", payload)
    clock.shift(3600)
    await eventually(lambda: seen or agent.connections > 1, 60)
    assert (seen, agent.connections) == ([payload], 1)
