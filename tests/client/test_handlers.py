"""Handlers that are slow, fail, or send messages themselves."""

import asyncio
import json
from contextlib import suppress

import pytest

from bridge.client import RemoteError
from bridge.client._internal import inbox
from tests.client.harness import OTHER, PEER
from tests.support.deployment import MARKER
from tests.support.wire import MAX_FRAME, eventually


async def test_one_sources_events_keep_their_order_and_hold_up_nothing_else(wired):
    agent, line = wired
    seen, gate = [], asyncio.Event()

    @agent.on_event("*")
    async def note(event):
        if event.source == PEER:
            await gate.wait()
            await asyncio.sleep(event.payload["n"] % 3 / 1000)
        seen.append(event.payload["n"])

    for n in range(40):
        await line.deliver("event", f"method-{n % 2}", {"n": n})
    await line.deliver("event", "note", {"n": "other"}, source=OTHER)
    await line.sync()
    await asyncio.wait_for(await line.socket.ping(), 15)
    gate.set()
    await eventually(lambda: len(seen) == 41)
    assert seen == ["other", *range(40)]


async def test_requests_run_side_by_side_up_to_a_limit(wired):
    agent, line = wired
    running, gate = [], asyncio.Event()

    @agent.on_request("wait")
    async def wait(request):
        running.append(request)
        await gate.wait()

    asked = {await line.deliver("request", "wait") for _ in range(300)}
    await eventually(lambda: len(running) >= 256)
    await line.sync()
    assert len(running) == 256
    gate.set()
    assert {(await line.receive())["reply_to"] for _ in asked} == asked


@pytest.mark.parametrize("kind", ["event", "request"])
async def test_a_handler_can_make_a_request(wired, kind):
    agent, line = wired
    answers = []

    @agent.on_event("outer")
    @agent.on_request("outer")
    async def outer(message):
        answers.append(await agent.request(message.source, "inner"))

    await line.deliver(kind, "outer")
    await line.respond(await line.receive(), {"n": 1})
    assert await eventually(lambda: answers) == [{"n": 1}]


@pytest.mark.parametrize(
    ("outcome", "code"),
    [
        (KeyError(MARKER), "handler_failed"),
        (asyncio.CancelledError(), "handler_failed"),
        (RemoteError("no_such_task", "it is gone"), "no_such_task"),
        ([MARKER], "invalid_response"),
        ({MARKER: "x" * MAX_FRAME}, "invalid_response"),
    ],
    ids=["raises", "cancelled", "refuses", "not-an-object", "too-large"],
)
async def test_a_failing_handler_is_answered_for_and_the_next_message_runs(wired, outcome, code):
    agent, line = wired
    calls = []

    @agent.on_event("fail")
    @agent.on_request("fail")
    async def fail(message):
        calls.append(message)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    for kind in "event", "event", "request":
        asked = await line.deliver(kind, "fail", {"secret": MARKER})
    response = await line.receive()
    assert (response["reply_to"], response["payload"]["agent_error"]["code"]) == (asked, code)
    assert MARKER not in json.dumps(response)
    await eventually(lambda: len(calls) == 3)


class Unusual(BaseException):
    pass


async def fail_in_a_task_group(error):
    async def child():
        raise error

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(child())


async def survive_a_task_group():
    with suppress(ExceptionGroup):
        await fail_in_a_task_group(KeyError(MARKER))


async def fail_after_a_task_group():
    await survive_a_task_group()
    raise KeyError(MARKER)


async def cancel_itself_and_wait():
    asyncio.current_task().cancel(MARKER)
    await asyncio.sleep(0)


async def cancel_itself_and_return():
    asyncio.current_task().cancel(MARKER)


@pytest.mark.parametrize(
    ("misstep", "logged"),
    [
        (lambda: fail_in_a_task_group(KeyError(MARKER)), "including KeyError"),
        (lambda: fail_in_a_task_group(Unusual(MARKER)), "including Unusual"),
        (fail_after_a_task_group, "raised KeyError"),
        (cancel_itself_and_wait, "raised CancelledError"),
        (survive_a_task_group, None),
        (cancel_itself_and_return, None),
    ],
)
async def test_what_a_handler_does_to_its_task_costs_no_response_and_no_later_message(
    wired, caplog, misstep, logged
):
    agent, line = wired
    clean = []

    @agent.on_event("*")
    @agent.on_request("*")
    async def handle(message):
        if message.method == "misstep":
            return await misstep()
        await asyncio.sleep(0.001)
        clean.append(asyncio.current_task().cancelling() == 0)
        return None

    for kind in "event", "request":
        first, second = await line.deliver(kind, "misstep"), await line.deliver(kind, "next")
    answers = {r["reply_to"]: r["payload"] for r in [await line.receive(), await line.receive()]}
    assert answers[first].get("agent_error", {}).get("code") == (logged and "handler_failed")
    assert answers[second] == {}
    await eventually(lambda: len(clean) == 2)
    assert all(clean) and caplog.text.count(logged or " raised ") == (2 if logged else 0)


@pytest.mark.parametrize("kind", [KeyError, Unusual, asyncio.CancelledError])
async def test_a_failing_on_refused_is_logged_and_costs_nothing(wired, caplog, kind):
    agent, line = wired

    @agent.on_refused
    def refused(error):
        raise kind(MARKER)

    await line.refuse(await agent.send(PEER, "note"), "target_busy")
    await line.receive()
    await line.sync()
    assert f"callback raised {kind.__name__}" in caplog.text and agent.connections == 1


@pytest.mark.parametrize("closer", ["program", "handler"])
async def test_what_a_handler_sends_as_it_ends_the_program_is_written(scripted, closer):
    done = asyncio.Event()
    async with scripted.agent() as agent:

        @agent.on_request("quit")
        async def quit(request):
            if closer == "handler":
                await agent.send(PEER, "note", {"bye": 1})
                await agent.close()
            done.set()
            return {"bye": 1}

        line = await scripted.line()
        await line.deliver("request", "quit")
        await done.wait()
    assert (await line.receive())["payload"] == {"bye": 1}


@pytest.mark.parametrize("kind", ["event", "request"])
async def test_a_stuck_handler_holds_a_bounded_backlog_and_the_rest_is_counted(wired, kind):
    agent, line = wired
    handled, gate = [], asyncio.Event()

    @agent.on_event("bulk")
    @agent.on_request("bulk")
    async def bulk(message):
        await gate.wait()
        handled.append(message.message_id)

    fitting = inbox.QUEUE_BYTES // 250_550
    sent = [await line.deliver(kind, "bulk", {"a": "x" * 250_000}) for _ in range(fitting + 3)]
    for refused in sent[fitting:] if kind == "request" else ():
        response = await line.receive()
        assert (response["reply_to"], response["payload"]["agent_error"]["code"]) == (
            refused,
            "busy",
        )
    await line.sync()
    assert agent.discarded == {"handler_overrun": 3}

    gate.set()
    await eventually(lambda: len(handled) == fitting)
    last = await line.deliver(kind, "bulk", {"a": "x" * 250_000})
    await eventually(lambda: handled == [*sent[:fitting], last])


async def test_leaving_cancels_handlers_while_they_can_still_send(scripted):
    async with scripted.agent() as agent:

        @agent.on_event("work")
        async def work(event):
            try:
                await agent.send(PEER, "begun")
                await asyncio.Event().wait()
            finally:
                await agent.send(PEER, "abandoned")

        line = await scripted.line()
        await line.deliver("event", "work")
        await line.receive()
    assert (await line.receive())["method"] == "abandoned"


async def test_mistakes_in_registering_are_reported_at_once(scripted):
    agent = scripted.agent()

    async def handler(message):
        pass

    with pytest.raises(TypeError, match="async def"):
        agent.on_request("blocking")(lambda message: {})
    for method in "Task.List", handler:
        with pytest.raises(ValueError, match="name a method"):
            agent.on_event(method)
    agent.on_event("twice")(handler)
    with pytest.raises(ValueError, match="already"):
        agent.on_event("twice")(handler)
