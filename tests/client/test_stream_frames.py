"""Each side of a stream against a scripted peer, which loses frames and breaks the rules."""

import asyncio
import json
import re
from pathlib import Path

import pytest

from bridge.client import RemoteError, StreamBroken
from bridge.client._internal.streams import side
from tests.client.harness import OTHER, PEER, view
from tests.support.wire import eventually


async def expect(line, name):
    frame = await line.receive()
    assert frame.get("method") == f"agent.stream.{name}", frame
    return frame


class Script:
    """The scripted peer's end of one stream."""

    def __init__(self, line, stream):
        self.line, self.stream = line, stream

    async def send(self, name, source=PEER, type="event", **fields):
        payload = {"stream": self.stream} | fields
        await self.line.deliver(type, f"agent.stream.{name}", payload, source=source)

    async def data(self, index, spent, items=({},), **fields):
        usual = {"index": index, "items": items, "spent": spent, "need": spent, "want": spent}
        await self.send("data", **usual | fields)

    async def open(self, credit=16384, source=PEER, method="one", payload=None):
        fields = {"method": method, "payload": payload or {}, "credit": credit}
        await self.send("open", source, "request", **fields)
        return (await self.line.receive())["payload"]


async def collect(stream):
    return [item async for item in stream]


@pytest.fixture
async def reading(wired):
    """The task that reads a stream, and the producer's end of it once it has sent one item."""
    agent, line = wired
    task = asyncio.create_task(collect(agent.stream(PEER, "task.run")))
    opening = await expect(line, "open")
    script = Script(line, opening["payload"]["stream"])
    await line.respond(opening, {"stream_opened": script.stream})
    await script.data(0, 1027)
    await line.sync()
    return task, script


@pytest.fixture
def finished(wired):
    """Serves `one`, which yields one item and then waits. Lists the generators that have ended."""
    ended = []

    @wired[0].on_stream("one")
    async def one(request):
        try:
            yield {}
            await asyncio.Event().wait()
        finally:
            ended.append(request.source)

    return ended


FAULTS = {
    "a lost frame": (lambda s: s.data(2, 3081), "gap"),
    "a repeated frame": (lambda s: s.data(0, 1027), "gap"),
    "a lost last frame": (lambda s: s.send("end", count=2), "gap"),
    "too much": (lambda s: s.data(1, 16385), "protocol_violation"),
    "a low cost": (lambda s: s.data(1, 1030), "protocol_violation"),
    "a hidden size": (lambda s: s.data(1, 2054, [{"x": "x" * 5000}]), "protocol_violation"),
    "no object": (lambda s: s.data(1, 2054, [1]), "protocol_violation"),
    "no count": (lambda s: s.send("end"), "protocol_violation"),
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_fault_raises_with_the_count_and_cancels_the_producer(reading, fault):
    (task, script), (act, code) = reading, FAULTS[fault]
    await act(script)
    with pytest.raises(StreamBroken, match="after 1 item:") as broken:
        await task
    assert (broken.value.code, broken.value.received) == (code, 1)
    await expect(script.line, "cancel")


async def test_another_endpoint_cannot_touch_a_stream(reading):
    task, script = reading
    await script.send("end", OTHER, count=1)
    await script.send("abort", OTHER, error={"code": "no", "message": "no"})
    await script.data(1, 2054, [{"from": "other"}], source=OTHER)
    await script.data(1, 2054, [{"from": "peer"}], added_later=True)
    await script.send("end", count=2)
    assert await task == [{}, {"from": "peer"}]


async def test_a_changed_peer_is_asked_whether_it_still_has_the_stream(reading):
    task, script = reading
    await script.line.show(view(PEER, last_seen_at=5))
    await expect(script.line, "credit")
    await script.send("abort", error={"code": "unknown_stream", "message": "restarted"})
    with pytest.raises(StreamBroken, match="unknown_stream"):
        await task


@pytest.mark.parametrize("views", [[], [view(PEER, online=False)]])
async def test_a_late_snapshot_does_not_break_a_stream(wired, finished, views):
    script = Script(line := wired[1], "s")
    await script.open()
    await expect(line, "data")
    await line.show(*views)
    probe = await expect(line, "data")
    await line.sync()
    assert not finished
    await line.refuse(probe["message_id"], "target_offline")
    await eventually(lambda: finished)


@pytest.mark.parametrize("is_end_queued", [True, False])
async def test_a_reader_takes_the_frames_that_a_refusal_overtook(reading, is_end_queued):
    task, script = reading
    line = script.line
    await line.show(view(PEER, online=False))
    await line.refuse((await expect(line, "credit"))["message_id"], "target_offline")
    flush = await expect(line, "flush")
    assert flush["target"] == line.id
    await script.data(1, 2054)
    await line.respond(flush, source=line.id)
    flush = await expect(line, "flush")
    if is_end_queued:
        await script.send("end", count=2)
        assert await task == [{}, {}]
    else:
        await line.respond(flush, source=line.id)
        with pytest.raises(StreamBroken, match=r"after 2 items.*target_offline"):
            await task


async def test_a_refused_credit_breaks_the_stream(reading):
    task, script = reading
    await script.data(1, 1027, [], need=100_000, want=100_000)
    credit = await expect(script.line, "credit")
    assert credit["payload"]["credit"] >= 100_000
    await script.line.refuse(credit["message_id"], "target_busy")
    with pytest.raises(StreamBroken, match="target_busy"):
        await task


async def test_both_sides_give_up_on_a_peer_that_says_nothing(wired, finished, monkeypatch):
    monkeypatch.setattr(side, "KEEP_ALIVE_SECONDS", 0.02)
    agent, line = wired
    task = asyncio.create_task(collect(agent.stream(PEER, "task.run")))
    opening = await expect(line, "open")
    await line.respond(opening, {"stream_opened": opening["payload"]["stream"]})
    await expect(line, "credit")
    monkeypatch.setattr(side, "SILENCE_SECONDS", 0.2)
    with pytest.raises(StreamBroken, match="sent nothing"):
        await task
    monkeypatch.setattr(side, "SILENCE_SECONDS", 120)
    await Script(line, "s").open()
    while (await line.receive()).get("payload", {}).get("items") != [{}]:
        pass
    monkeypatch.setattr(side, "SILENCE_SECONDS", 0.2)
    await eventually(lambda: finished)


@pytest.mark.parametrize("answer", ["unknown", "echo", "silence"])
async def test_a_peer_without_streams_gives_a_clear_error(wired, answer):
    agent, line = wired
    timeout = 0.2 if answer == "silence" else 60
    task = asyncio.create_task(collect(agent.stream(PEER, "task.run", timeout=timeout)))
    opening = await expect(line, "open")
    unknown = {"agent_error": {"code": "unknown_method", "message": "no"}}
    if answer != "silence":
        await line.respond(opening, opening["payload"] if answer == "echo" else unknown)
    with pytest.raises(StreamBroken if answer == "silence" else RemoteError, match="no streams"):
        await task


async def test_a_frozen_producer_does_not_hold_up_another_peer(wired, reading):
    (agent, line), (_, frozen) = wired, reading
    await frozen.data(1, 1027, [], need=250_000, want=500_000)
    await expect(line, "credit")
    task = asyncio.create_task(collect(agent.stream(OTHER, "task.run")))
    opening = await expect(line, "open")
    other = Script(line, opening["payload"]["stream"])
    await line.respond(opening, {"stream_opened": other.stream}, source=OTHER)
    await other.data(0, 0, [], need=250_000, want=250_000, source=OTHER)
    assert (await expect(line, "credit"))["target"] == OTHER
    task.cancel(), reading[0].cancel()


async def test_the_producer_writes_the_exchange_in_the_specification(wired):
    agent, line = wired
    page = (Path(__file__).parents[2] / "docs/streams.md").read_text()
    opening, opened, *events = re.findall(r"^[<>] (\w+) +(\{.*)", page, re.MULTILINE)

    @agent.on_stream("task.run")
    async def run(request):
        for text in "abc":
            yield {"line": text}

    await line.deliver("request", "agent.stream.open", json.loads(opening[1]))
    assert (await line.receive())["payload"] == json.loads(opened[1])
    for name, payload in events:
        assert (await expect(line, name))["payload"] == json.loads(payload)


async def test_the_producer_waits_for_its_readers_credit(wired, finished):
    script = Script(line := wired[1], "s")
    await script.open(credit=1026)
    notice = (await expect(line, "data"))["payload"]
    assert (notice["items"], notice["need"]) == ([], 1027)
    await script.send("credit", OTHER, credit=5000)
    assert (await expect(line, "abort"))["payload"]["error"]["code"] == "unknown_stream"
    await script.send("cancel", OTHER)
    await line.sync()
    await script.send("credit", credit=1027)
    assert (await expect(line, "data"))["payload"]["items"] == [{}] and not finished


async def test_a_refused_frame_stops_the_producer_and_tells_the_reader(wired, finished):
    await Script(line := wired[1], "s").open()
    await line.refuse((await expect(line, "data"))["message_id"], "target_busy")
    assert (await expect(line, "abort"))["payload"]["error"]["code"] == "target_busy"
    await eventually(lambda: finished)
    await wired[0].send(PEER, "note")  # The stream has reported it, so `send` does not.


async def test_each_source_has_a_limit_and_bad_opens_are_refused(wired, finished):
    line = wired[1]
    for n in range(64):
        assert await Script(line, str(n)).open() == {"stream_opened": str(n)}
        await expect(line, "data")
    await Script(line, "more").open()
    assert (await expect(line, "end"))["payload"]["error"]["code"] == "busy"
    for stream, bad in ("0", {}), ("", {}), ("a", {"credit": -1}), ("a", {"payload": [1]}):
        assert (await Script(line, stream).open(**bad))["agent_error"]["code"] == "invalid_request"
    await Script(line, "0").open(source=OTHER)
    assert (await expect(line, "data"))["target"] == OTHER


async def test_a_handler_of_the_wrong_kind_is_refused_at_once(scripted):
    async def returns(request): ...

    async def yields(request):
        yield {}

    agent = scripted.agent()
    with pytest.raises(TypeError, match="yields"):
        agent.on_stream("a")(returns)
    with pytest.raises(TypeError, match="on_stream"):
        agent.on_request("a")(yields)
    with pytest.raises(ValueError, match="reserved"):
        agent.on_event("agent.stream.data")
