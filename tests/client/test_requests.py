"""The life of a request, against a bridge and peers that misbehave."""

import asyncio
import json

import pytest

from bridge.client import NotDelivered, OutcomeUnknown, RemoteError, UnknownTarget
from tests.client.harness import OTHER, PEER
from tests.support.deployment import MARKER
from tests.support.wire import MAX_FRAME, eventually, new_id


async def ask(agent, line, method="ask", **options):
    call = asyncio.create_task(agent.request(PEER, method, {"secret": MARKER}, **options))
    return call, await line.receive()


async def test_only_a_response_that_matches_in_every_way_completes_a_request(wired):
    agent, line = wired
    call, request = await ask(agent, line)
    forged = {"secret": MARKER}
    await line.respond(request, forged, source=OTHER)
    await line.respond(request, forged, target=OTHER)
    await line.respond(request, forged, reply_to=new_id())
    await line.respond(request, forged, message_id="not an id")
    await line.respond(request, [MARKER])
    await line.deliver("event", "ask", forged, reply_to=request["message_id"])
    await line.respond(request, {"true": 1}, reply_to=request["message_id"].upper())
    await line.respond(request, forged)
    assert await call == {"true": 1}
    await line.sync()
    assert agent.discarded == {"unmatched_response": 3, "unreadable_frame": 3}


async def test_responses_may_come_in_any_order(wired):
    agent, line = wired
    calls = asyncio.gather(*(agent.request(PEER, "ask", {"n": n}) for n in range(50)))
    for request in reversed([await line.receive() for _ in range(50)]):
        await line.respond(request, request["payload"])
    assert await calls == [{"n": n} for n in range(50)]


async def test_a_timeout_is_an_unknown_outcome_and_the_late_response_is_ignored(wired):
    agent, line = wired
    patient, first = await ask(agent, line)
    call, request = await ask(agent, line, timeout=0.05)
    with pytest.raises(OutcomeUnknown) as raised:
        await call
    assert not isinstance(raised.value, NotDelivered)
    assert (raised.value.code, raised.value.message_id) == (
        "outcome_unknown",
        request["message_id"],
    )
    await line.respond(request)
    await line.respond(first, {"still": "waiting"})
    assert await patient == {"still": "waiting"}
    await line.sync()
    assert agent.discarded == {"unmatched_response": 1}


async def test_the_timeout_is_30_seconds_unless_the_method_or_the_call_has_its_own(
    scripted, enter, monkeypatch
):
    agent, line = await enter(scripted.agent(timeouts={"slow": 100})), await scripted.line()
    loop = asyncio.get_running_loop()
    began, now = loop.time(), 0
    monkeypatch.setattr(loop, "time", lambda: began + now)
    cases = [("slow", 20), ("usual", None), ("slow", None)]
    calls = [(await ask(agent, line, method, timeout=timeout))[0] for method, timeout in cases]
    for seconds, ended in (19, 0), (21, 1), (29, 1), (31, 2), (99, 2), (101, 3):
        now = seconds
        await line.sync()  # A round trip lets the timers that are due run.
        assert [call.done() for call in calls] == [n < ended for n in range(3)]
    assert all(isinstance(call.exception(), OutcomeUnknown) for call in calls)


async def test_a_lost_connection_is_an_unknown_outcome_and_nothing_is_sent_again(scripted, wired):
    agent, line = wired
    call, request = await ask(agent, line)
    line.socket.transport.abort()
    with pytest.raises(OutcomeUnknown):
        await call
    line = await scripted.line()
    await line.respond(request)
    await line.sync()
    assert agent.discarded == {"unmatched_response": 1}


async def test_an_error_that_names_a_request_promises_that_it_was_not_delivered(wired):
    agent, line = wired
    call, request = await ask(agent, line)
    await line.refuse(request["message_id"], "target_busy", retry_after_ms=250)
    with pytest.raises(NotDelivered) as raised:
        await call
    error = raised.value
    assert (error.code, error.retryable, error.retry_after) == ("target_busy", True, 0.25)
    await line.sync()


async def test_a_refused_event_is_reported_to_the_callback(wired):
    agent, line = wired
    agent.on_refused((refusals := []).append)
    sent = await agent.send(PEER, "note")
    await line.refuse((await line.receive())["message_id"], "target_offline")
    await eventually(lambda: refusals)
    assert [(r.message_id, r.code) for r in refusals] == [(sent, "target_offline")]


async def test_an_id_may_be_reused_once_its_request_has_ended_but_a_response_counts_once(wired):
    agent, line = wired
    reused, response_id = new_id(), new_id()
    call, request = await ask(agent, line, message_id=reused)
    with pytest.raises(ValueError, match="still waiting"):
        await agent.request(PEER, "ask", message_id=reused.upper())
    await line.respond(request, {"n": 1}, message_id=response_id)
    assert await call == {"n": 1}

    call, request = await ask(agent, line, message_id=reused)
    assert request["message_id"] == reused
    await line.respond(request, {"n": 1}, message_id=response_id.upper())
    await line.respond(request, {"n": 2})
    assert await call == {"n": 2}


async def test_a_message_that_was_still_queued_is_not_delivered_and_never_sent(scripted, enter):
    scripted.terms = {"endpoint_message_rate": 0.001}
    agent, line = await enter(scripted.agent()), await scripted.line()
    written, _ = await ask(agent, line)
    with pytest.raises(NotDelivered, match="send_timeout"):
        await agent.request(PEER, "ask", timeout=0.01)
    queued = asyncio.gather(
        written, agent.request(PEER, "ask"), agent.send(PEER, "note"), return_exceptions=True
    )
    await line.socket.close(1012)
    assert [error.code for error in await queued] == ["outcome_unknown", *["not_connected"] * 2]


async def test_a_cancelled_request_that_was_still_queued_is_never_sent(wired):
    agent, line = wired
    await line.refuse(None, "rate_limited", retry_after_ms=500)
    await line.respond({"message_id": new_id()})
    await eventually(lambda: agent.discarded)  # The agent has read both, so sending is paused.
    ahead = asyncio.gather(*(agent.send(PEER, "bulk", {"a": "x" * 100_000}) for _ in range(3)))
    call = asyncio.create_task(agent.request(PEER, "withdrawn"))
    asyncio.get_running_loop().call_soon(call.cancel)
    await ahead
    await agent.send(PEER, "next")
    assert [(await line.receive())["method"] for _ in range(4)] == ["bulk"] * 3 + ["next"]


@pytest.mark.parametrize(
    ("method", "payload", "code"),
    [
        ("Capital", {}, "invalid_message"),
        ("\ud83d", {}, "invalid_message"),
        ("note", [1], "invalid_message"),
        ("note", {"a": object()}, "invalid_message"),
        ("note", b'{"cut":', "invalid_message"),
        ("note", b'{"a":"\xff"}', "invalid_message"),
        ("note", b'{},"method":"other","payload":{}', "invalid_message"),
        ("note", {"a": "x" * MAX_FRAME}, "payload_too_large"),
        ("note", {"a": "电" * (MAX_FRAME // 3)}, "payload_too_large"),
    ],
    ids=range(9),
)
async def test_what_the_bridge_would_refuse_is_not_sent(wired, method, payload, code):
    agent, line = wired
    for verb in agent.send, agent.request:
        with pytest.raises(NotDelivered) as raised:
            await verb(PEER, method, payload)
        assert (raised.value.code, raised.value.retryable) == (code, False)
    await line.sync()


async def test_a_smaller_frame_limit_in_the_welcome_is_obeyed(scripted, enter):
    scripted.terms = {"max_frame_bytes": 1000}
    agent = await enter(scripted.agent())
    with pytest.raises(NotDelivered, match="1000 bytes"):
        await agent.send(PEER, "note", {"a": "x" * 820})


async def test_a_target_may_be_a_view_or_a_name(wired):
    agent, line = wired
    for target in agent.find("peer"), " PEER ", PEER[:4], PEER.upper():
        await agent.send(target, "note")
        assert (await line.receive())["target"].lower() == PEER
    with pytest.raises(UnknownTarget):
        await agent.send("nobody", "note")


async def test_a_payload_too_deep_for_python_fails_only_its_own_request(wired):
    agent, line = wired
    call, request = await ask(agent, line, timeout=0.2)
    frame = json.dumps(line.envelope("response", "HOLE", reply_to=request["message_id"]))
    await line.send(frame.replace('"HOLE"', '{"a":' + "[" * 100_000 + "]" * 100_000 + "}"))
    with pytest.raises((OutcomeUnknown, RemoteError)):
        await call
    await line.sync()
