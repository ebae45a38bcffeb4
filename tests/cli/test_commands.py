"""The endpoint commands as processes, against two instances."""

import asyncio
import json
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from importlib.metadata import version

import pytest

from bridge.client import RemoteError
from tests.client.harness import sees
from tests.support.deployment import User
from tests.support.process import BRIDGE, Bridge
from tests.support.servers import free_port
from tests.support.wire import MAX_FRAME, Endpoint, eventually, listed, new_id

HOSTILE = "[red]办公\x1b]0;x\x07\x9b2J\u202e\nPC"
SHOWN = r"[red]办公\u001b]0;x\u0007\u009b2J\u202e\u000aPC"


@pytest.fixture
def user(cluster):
    return cluster.login()


@pytest.fixture
def bridge(cluster, user, start):
    return lambda *words, **options: start(cluster.a, user, *BRIDGE, *words, **options)


@pytest.fixture
async def desktop(cluster, user, join):
    agent = await join(cluster.b, user, "My Desktop")

    @agent.on_request("echo")
    async def echo(request):
        return request.raw

    return agent


def is_harmless(text):
    return text.replace("\n", "").isprintable()


async def test_call_prints_a_stream_as_json_lines_and_exits_with_its_outcome(bridge, desktop):
    @desktop.on_stream("lines")
    async def lines(request):
        yield b'{\n "f": 1.10}'
        yield {"text": HOSTILE}
        if request.payload.get("then") == "fail":
            raise RemoteError("no_disk", "it is full")
        if request.payload.get("then") == "wait":
            await asyncio.Event().wait()

    def call(then):
        return bridge("call", "my desktop", "lines", json.dumps({"then": then}), "--stream")

    whole, failed = await call("end").ends(), await call("fail").ends(7)
    assert whole.out.startswith('{"f": 1.10}\n') and whole.out.isascii() and is_harmless(whole.out)
    assert [*map(json.loads, whole.out.splitlines())] == [{"f": 1.1}, {"text": HOSTILE}]
    assert failed.out == whole.out and "no_disk" in failed.err
    await (cut_short := call("wait")).shows(whole.out)
    await desktop.close()
    assert "after 2 items" in (await cut_short.ends(6)).err


@pytest.mark.parametrize("status", [130, 141])
async def test_a_stream_into_a_full_pipe_can_be_stopped(bridge, desktop, status):
    sent, finished = [], []

    @desktop.on_stream("endless")
    async def endless(request):
        try:
            while True:
                sent.append(1)
                yield {"text": "x" * 10_000}
        finally:
            finished.append(1)

    program = bridge("call", "my desktop", "endless", "--stream", stdout=subprocess.PIPE)
    await eventually(lambda: len(sent) > 100, 60)
    if status == 130:
        program.process.send_signal(signal.SIGINT)
    else:
        program.process.stdout.close()
    await program.ends(status)
    await eventually(lambda: finished)
    assert len(sent) < 200


async def test_call_prints_the_payload_as_it_was_written(bridge, desktop):
    payload = '{"n": 1.10, "文": "\u202e\x9b🐒"}'
    pretty = bridge("call", " my desktop ", "echo", payload)
    piped = bridge("call", "--json", desktop.machine_id[:8].upper(), "echo", "-")
    piped.type('{\r\n  "cut": "\\ud83d", "文": "🐒"\r\n}\r\n'.encode("utf-16"))
    piped.process.stdin.close()
    assert (await pretty.ends()).out == '{\n  "n": 1.10,\n  "文": "\\u202e\\u009b🐒"\n}\n'
    assert (await piped.ends()).out == '{"cut": "\\ud83d", "\\u6587": "\\ud83d\\udc12"}\n'


async def test_endpoints_says_that_the_request_rate_is_passed(private, start):
    deployment = private(count=1, user_request_rate=0.01)
    user = deployment.login()
    await listed(deployment.a, user)
    done = await start(deployment.a, user, *BRIDGE, "endpoints").ends(8)
    assert "too many requests; try again shortly" in done.err


async def test_each_kind_of_failure_has_its_exit_code(cluster, user, bridge, desktop):
    @desktop.on_request("refuse")
    async def refuse(request):
        raise RemoteError("nope", HOSTILE)

    @desktop.on_request("hang")
    async def hang(request):
        await asyncio.Event().wait()

    gone = await Endpoint.join(cluster.a, user, profile={"device_name": "gone"})
    await gone.socket.close()
    nowhere = {"BRIDGE_URL": f"http://127.0.0.1:{free_port()}"}
    for status, cause, words, env in (
        (2, "BRIDGE_URL is not set", ["listen"], {"BRIDGE_URL": ""}),
        (3, "unauthorized", ["endpoints"], {"BRIDGE_COOKIE": User.new().cookie}),
        (4, "no endpoint", ["call", "nobody", "echo"], {}),
        (5, "target_offline", ["send", "gone", "note"], {}),
        (6, "outcome_unknown", ["call", "my desktop", "hang", "--timeout", "3"], {}),
        (7, SHOWN, ["call", "my desktop", "refuse"], {}),
        (8, "no bridge", ["endpoints"], {"BRIDGE_URL": f"{cluster.a.url}/elsewhere"}),
        (8, "refused", ["call", "my desktop", "echo"], nowhere),
    ):
        command = await bridge(*words, env=env).ends(status)
        assert cause in command.err and command.err.count("\n") == 1 and not command.out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["Task.List"], "METHOD"),
        (["a", "{text: 1}"], "line 1, column 2"),
        (["a", "[1]"], "must be an object"),
        (["a", '{"a": NaN}'], "no NaN"),
        (["a", "-"], str(MAX_FRAME)),
        (["a", "--timeout", "nan"], "above 0"),
    ],
)
async def test_bad_input_is_named_before_anything_connects(cluster, user, bridge, words, cause):
    command = bridge("call", "desktop", *words)
    if "-" in words:
        await asyncio.to_thread(command.type, b" " * (MAX_FRAME + 1))  # And it never ends.
    assert cause in (await command.ends(2)).err
    assert not await listed(cluster.a, user)


async def test_endpoints_are_managed_by_name_and_no_name_controls_the_terminal(
    cluster, user, bridge
):
    ids = sorted([new_id(), new_id()])
    for machine_id in ids:
        profile = {"device_name": HOSTILE, "arch": "\x1b[2J"}
        await Endpoint.join(cluster.b, user, machine_id, profile=profile)

    table, ambiguous = bridge("endpoints", "list"), bridge("endpoints", "revoke", SHOWN)
    heading, *rows = (await table.ends()).out.splitlines()
    assert heading.split()[:3] == ["MACHINE", "ID", "STATUS"]
    assert [row.split() for row in rows] == [[id, "online", "macos", "now", SHOWN] for id in ids]
    candidates = (await ambiguous.ends(4)).err.splitlines()[1:]
    assert candidates == [f"  {id}  online   {SHOWN}" for id in ids]

    renamed = await bridge("endpoints", "rename", ids[0][:13], "书房", "--json").ends()
    assert json.loads(renamed.out)["alias"] == "书房" and renamed.out.isascii()
    revoked = await bridge("endpoints", "revoke", "书房").ends()
    assert "revoked" in revoked.out and "login, which stays valid" in revoked.out
    assert is_harmless(revoked.out)
    shown = await bridge("endpoints", "--json", "show", "书房").ends()
    assert json.loads(shown.out)["status"] == "revoked"
    await bridge("endpoints", "restore", "书房", env={"PYTHONIOENCODING": "ascii"}).ends()
    assert [view["status"] for view in (await listed(cluster.a, user)).values()] == ["active"] * 2


async def test_listen_shows_changes_and_messages_and_no_other_command_replaces_it(
    cluster, user, bridge
):
    text = bridge("listen")
    await text.shows("listening")
    lines = bridge("listen", "--json")
    await lines.shows("directory.snapshot")
    text_id, lines_id = await listed(cluster.a, user)

    stranger = await Endpoint.join(cluster.b, user, profile={"device_name": HOSTILE})
    await text.shows(f"online     {SHOWN}")
    await stranger.send(text_id, {"text": HOSTILE})
    await text.shows(f"event      note from {SHOWN}")
    sent = await bridge("send", "--json", lines_id, "note", '{"n": 1}').ends()
    await bridge("call", text_id, "ask").ends(7)
    await text.shows("request    ask from cli@")
    await lines.shows('"event"')

    for listener in text, lines:
        listener.process.send_signal(signal.SIGINT)
        assert is_harmless((await listener.ends(130)).out)
    (event,) = [r for r in map(json.loads, lines.out.splitlines()) if r["type"] == "event"]
    assert (event["message_id"], event["payload"]) == (json.loads(sent.out)["message_id"], {"n": 1})


async def test_listen_ends_when_its_endpoint_is_revoked(bridge):
    listener = bridge("listen")
    await listener.shows("listening")
    await bridge("endpoints", "revoke", f"listen@{os.uname().nodename}").ends()
    assert "bridge endpoints restore" in (await listener.ends(9)).err


async def test_any_number_of_calls_take_four_endpoints_at_most(cluster, user, bridge, desktop):
    sources, gate = [], asyncio.Event()

    @desktop.on_request("wait")
    async def wait(request):
        sources.append(request.source)
        await gate.wait()

    calls = [bridge("call", "my desktop", "wait") for _ in range(6)]
    await eventually(lambda: len(sources) == 4, 60)
    gate.set()
    for call in calls:
        await call.ends()
    assert (len(sources), len(set(sources)), len(await listed(cluster.a, user))) == (6, 4, 5)

    await bridge("endpoints", "revoke", f"cli@{os.uname().nodename}").ends()
    assert "bridge endpoints restore" in (await bridge("send", "my desktop", "a").ends(9)).err


async def test_a_lock_file_that_is_a_sqlite_database_does_no_harm(
    cluster, user, bridge, desktop, tmp_path
):
    """Release 0.1.0 used SQLite as the lock, and left such files."""
    with closing(sqlite3.connect(tmp_path / "client/bridge-cli.lock")) as database:
        database.execute("CREATE TABLE left_behind (x)")
    await bridge("call", "my desktop", "echo").ends()
    names = {view["device_name"] for view in (await listed(cluster.a, user)).values()}
    assert names == {"My Desktop", f"cli@{os.uname().nodename}"}


async def test_a_lock_that_cannot_be_made_is_named(bridge, tmp_path):
    (tmp_path / "client/bridge-cli.lock").mkdir(parents=True)
    assert "set BRIDGE_CLIENT_DIR" in (await bridge("call", "desktop", "echo").ends(2)).err


async def test_a_closed_pipe_ends_a_command_quietly(bridge, desktop):
    call = bridge("call", "my desktop", "echo", stdout=subprocess.PIPE)
    call.process.stdout.close()
    listener = bridge("listen", "--json", stdout=subprocess.PIPE)
    state = json.loads(await asyncio.to_thread(listener.process.stdout.readline))
    assert not (await call.ends(141)).err
    await sees(desktop, state["machine_id"])
    desktop.on_refused(
        lambda _: None
    )  # A late snapshot may end the listener before the event does.
    listener.process.stdout.close()
    await desktop.send(state["machine_id"], "note")
    assert not (await listener.ends(141)).err


@pytest.mark.parametrize("command", ["", "call", "send", "listen", "endpoints rename", "dev"])
def test_help_loads_nothing_slow(command):
    words = [sys.executable, "-X", "importtime", "-m", "bridge", *command.split(), "--help"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout.startswith("usage: bridge") and "bridge.cli" in loaded
    assert not loaded & {"asyncio", "websockets", "httpx", "rich", "msgspec", "litestar"}
    assert "importlib.metadata" not in loaded


def test_the_version_is_the_packages_and_loads_nothing_slow():
    words = [sys.executable, "-X", "importtime", "-m", "bridge", "--version"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert done.stdout == f"bridge {version('monkeycode-bridge')}\n"
    assert "asyncio" not in done.stderr


async def test_what_dev_prints_works_as_pasted_and_dev_outlives_its_echo(tmp_path, start):
    def shell(dev, script):
        blank = {"BRIDGE_URL": "", "BRIDGE_COOKIE": ""}
        return start(dev, User.new(), "sh", "-ec", script, env=blank)

    with Bridge("dev", "--data-dir", tmp_path / "dev") as dev:
        dev.exports()
        assert "bridge call echo " in dev.stdout()
        revoke = f"{sys.executable} -m bridge endpoints revoke echo >&2"
        pasted = await shell(dev, dev.stdout() + revoke).ends()
        assert json.loads(pasted.out) == {"text": "Hello"}
        assert await asyncio.to_thread(dev.stop) == 0
    with Bridge("dev", "--data-dir", tmp_path / "dev") as dev:
        views = await listed(dev, User("", dev.exports()["BRIDGE_COOKIE"]))
        assert "# echo is not connected: this endpoint is revoked" in dev.stdout()
        assert len(views) == 2
