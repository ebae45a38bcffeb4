"""The connection's state machine, against a scripted bridge."""

import asyncio
import json
import random
import re
import time
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.frames import Frame, Opcode

from bridge.client import Agent, Backoff, NotDelivered, State, Stopped, Unreachable
from bridge.client._internal import connection
from tests.client.harness import COOKIE, OTHER, PEER, view
from tests.support.servers import free_port
from tests.support.wire import eventually


async def test_the_upgrade_has_the_cookie_and_neither_an_origin_nor_an_extension(scripted, wired):
    (upgrade,) = scripted.upgrades
    assert upgrade.path == "/api/v1/endpoints/connect"
    assert upgrade.headers["Cookie"] == f"monkeycode_ai_session={COOKIE}"
    assert "Origin" not in upgrade.headers and "Sec-WebSocket-Extensions" not in upgrade.headers


async def test_each_snapshot_replaces_the_directory(wired):
    agent, line = wired
    changes = agent.changes()
    assert await anext(changes) is State.ONLINE
    assert [each.machine_id for each in agent.directory] == [agent.machine_id, PEER]
    await line.show(view(OTHER, "new", later_field=1))
    await anext(changes)
    assert [each.display_name for each in agent.directory] == ["new"]


@pytest.mark.parametrize("code", [1001, None, 1011, 1012, 1013, 4999])
async def test_it_reconnects_after(scripted, wired, code):
    agent, line = wired
    scripted.terms = None
    await line.socket.close(code)
    again = await scripted.line()
    assert again.hello == line.hello
    assert agent.state is State.RECONNECTING and str(code or 1005) in agent.reason.message
    with pytest.raises(NotDelivered) as raised:
        await agent.send(PEER, "note")
    assert (raised.value.code, raised.value.retryable) == ("not_connected", True)
    await again.welcome()
    await agent.wait_online()
    assert (agent.connections, agent.reason) == (2, None)


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (1000, "closed"),
        *((code, "protocol_violation") for code in (1002, 1003, 1007, 1008, 1009)),
        (4001, "replaced"),
        (4002, "endpoint_revoked"),
        (4003, "unauthorized"),
    ],
)
async def test_it_stops_after(scripted, wired, code, reason):
    agent, line = wired
    await line.socket.close(code)
    with pytest.raises(Stopped) as raised:
        await agent.serve_forever()
    assert (raised.value.code, raised.value.close_code) == (reason, code)
    with pytest.raises(NotDelivered) as refused:
        await agent.request(PEER, "ask")
    assert not refused.value.retryable
    await asyncio.sleep(0.05)
    assert agent.state is State.STOPPED and len(scripted.upgrades) == 1


async def test_the_error_before_a_close_is_the_reason(scripted):
    scripted.terms = None
    entering = asyncio.create_task(scripted.agent().__aenter__())
    line = await scripted.line()
    await line.refuse(None, "endpoint_limit_exceeded")
    await line.socket.close(1008)
    with pytest.raises(Stopped, match="endpoint_limit_exceeded"):
        await entering


@pytest.mark.parametrize(
    ("status", "reason"),
    [(401, "unauthorized"), (403, "forbidden"), (404, "not_a_bridge"), (307, "not_a_bridge")],
)
async def test_a_refused_upgrade_stops_it_and_no_redirect_is_followed(scripted, status, reason):
    scripted.refusals = [(status, {"Location": "/elsewhere"})]
    with pytest.raises(Stopped, match=reason):
        async with scripted.agent():
            pass
    assert len(scripted.upgrades) == 1


async def test_after_being_online_it_outlasts_answers_that_are_not_the_bridges(scripted, wired):
    agent, line = wired
    page = {"Location": "/elsewhere"}, "<html>nginx</html>"
    scripted.refusals = [(status, *page) for status in (404, 403, 400, 302, 308, 200, 426)]
    scripted.refusals.append((403, {}, '{"message": "Forbidden"}'))
    await line.socket.close(1012)
    await agent.wait_for(lambda: agent.connections == 2)
    assert [upgrade.path for upgrade in scripted.upgrades] == ["/api/v1/endpoints/connect"] * 10


@pytest.mark.parametrize(("status", "reason"), [(401, "unauthorized"), (403, "forbidden")])
async def test_the_bridges_own_refusal_is_final_after_being_online(scripted, wired, status, reason):
    agent, line = wired
    scripted.refusals = [(status, {}, json.dumps({"code": status, "message": "no", "data": None}))]
    await line.socket.close(1012)
    with pytest.raises(Stopped, match=reason):
        await agent.wait_for(lambda: agent.connections == 2)


@pytest.mark.parametrize("answer", [1000, 1013, None])
async def test_closing_hears_refusals_and_tells_whether_that_was_all(wired, answer, monkeypatch):
    agent, line = wired
    agent.on_refused((refusals := []).append)
    line.socket.transport.pause_reading()
    sent = await agent.send(PEER, "note")
    closing = asyncio.create_task(agent.close(15))
    await eventually(lambda: agent.state is State.STOPPED)
    await line.show()
    await line.refuse(sent, "target_busy")
    if answer:
        line.socket.transport.write(b"\x88\x02" + answer.to_bytes(2))
        line.socket.transport.write_eof()
    else:
        await eventually(lambda: refusals)
        monkeypatch.setattr(asyncio.get_running_loop(), "time", lambda: time.monotonic() + 15)
    assert await closing == (answer == 1000)
    assert [refusal.message_id for refusal in refusals] == [sent] and agent.directory
    line.socket.transport.abort()


async def test_a_busy_bridge_is_tried_again_no_sooner_than_it_asks(scripted):
    scripted.refusals = [(503, {"Retry-After": "soon"}), (502, {}), (429, {"Retry-After": "1"})]
    began = time.monotonic()
    async with scripted.agent():
        assert time.monotonic() - began >= 1 and len(scripted.upgrades) == 4


async def test_failing_fast_names_the_cause():
    with pytest.raises(Unreachable, match="refused"):
        async with Agent("a", url=f"http://127.0.0.1:{free_port()}", cookie=COOKIE, fail_fast=True):
            pass


async def test_a_version_that_was_not_offered_stops_it(scripted):
    scripted.terms = {"version": 2}
    with pytest.raises(Stopped, match="unsupported_protocol"):
        async with scripted.agent():
            pass


async def test_a_welcome_that_never_comes_is_given_up(scripted, monkeypatch):
    monkeypatch.setattr(connection, "WELCOME_SECONDS", 0.05)
    scripted.terms = None
    with pytest.raises(Unreachable, match="no welcome"):
        async with scripted.agent(fail_fast=True):
            pass


async def test_a_silent_link_is_noticed(scripted, enter):
    scripted.terms = {"interval_ms": 50, "timeout_ms": 400}
    agent, line = await enter(scripted.agent()), await scripted.line()
    scripted.terms = {}
    line.socket.transport.pause_reading()
    await agent.wait_for(lambda: agent.connections == 2)
    line.socket.transport.abort()
    await (await scripted.line()).sync()


async def test_a_quiet_link_that_answers_a_ping_is_kept(scripted, enter):
    scripted.terms = {"interval_ms": 10, "timeout_ms": 3000}
    agent = await enter(scripted.agent())
    await asyncio.sleep(3.2)
    assert (agent.state, agent.connections) == (State.ONLINE, 1)


async def test_frames_that_make_no_sense_are_skipped(wired):
    agent, line = wired
    junk = ["", "{", "[]", '{"type":"later.feature"}', '{"type":"error"}', "[" * 50_000]
    junk += [line.envelope("request"), line.envelope("request", method="a", source="\x1b[2J")]
    for frame in *junk, b"binary":
        await line.send(frame)
    await line.socket.send(b'{"type":"\xff"}', text=True)
    await line.socket.send(['{"type":"directory.', 'snapshot","endpoints"', ":[]}"])
    await line.sync()
    assert agent.discarded == {"unreadable_frame": len(junk) + 2} and agent.directory == ()


@pytest.mark.parametrize(
    "data", [b"\x83\x00", b"\x81\x80mask", b"\x81\x7f" + (2**40).to_bytes(8, "big")]
)
async def test_broken_framing_costs_one_connection(scripted, wired, data):
    agent, line = wired
    line.socket.transport.write(data)
    await (await scripted.line()).sync()
    assert agent.connections == 2


async def test_leaving_closes_normally_after_the_last_event_and_leaves_no_task(scripted):
    async with scripted.agent() as agent:
        line = await scripted.line()
        await agent.send(PEER, "goodbye")
    assert (await line.receive())["method"] == "goodbye"
    await line.socket.wait_closed()
    assert (line.socket.close_code, agent.state) == (1000, State.STOPPED)
    ours = [t for t in asyncio.all_tasks() if "/bridge/client/" in t.get_coro().cr_code.co_filename]
    assert not ours


@given(st.integers(0, 10**6))
def test_delays_double_from_half_a_second_to_thirty_with_jitter(failures):
    delays = {Backoff().delay(failures) for _ in range(10)}
    least = [0.5, 1, 2, 4, 8, 15][min(failures, 5)]
    assert len(delays) > 1 and all(least <= delay <= 2 * least for delay in delays)


@pytest.mark.parametrize(("reset_after", "expected"), [(60, [0, 1, 2]), (0.01, [0, 0, 0])])
async def test_only_staying_online_resets_the_backoff(scripted, enter, reset_after, expected):
    asked = []

    class Recorded(Backoff):
        def delay(self, failures):
            asked.append(failures)
            return 0

    assert Backoff().reset_after == 60
    agent = await enter(scripted.agent(backoff=Recorded(reset_after=reset_after)))
    for _ in expected:
        line = await scripted.line()
        await line.sync()
        await asyncio.sleep(0.02)
        await line.socket.close(1012)
    await eventually(lambda: agent.connections == 4)
    assert asked == expected


async def test_debug_logging_shows_nothing_of_the_clients_socket(wired, caplog):
    agent, line = wired
    await line.socket.close(1012)
    await agent.wait_for(lambda: agent.connections == 2)
    assert not [record for record in caplog.records if record.name == "websockets.client"]
    assert re.search("close code 1012; trying again in", caplog.text)


async def test_frames_of_every_length_form_survive_being_cut_anywhere(wired):
    agent, line = wired
    seen, chance = [], random.Random(3)

    @agent.on_event("note")
    async def note(event):
        seen.append(len(event.payload["a"]))

    sizes = [0, 1, 65_000, 66_000, 5, 200_000, 7]
    for size in sizes:
        text = json.dumps(line.envelope("event", {"a": "x" * size}, method="note")).encode()
        frames = [Frame(Opcode.TEXT, text), Frame(Opcode.PING, b""), Frame(Opcode.TEXT, b"{}")]
        data = b"".join(frame.serialize(mask=False) for frame in frames)
        cuts = sorted({*range(12), *chance.sample(range(len(data)), 5), len(data) - 3, len(data)})
        for start, end in pairwise(cuts):
            line.socket.transport.write(data[start:end])
            await asyncio.sleep(0.001)
    await line.sync()
    assert seen == sizes and agent.discarded == {"unreadable_frame": len(sizes)}
