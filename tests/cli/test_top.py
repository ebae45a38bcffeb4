"""`bridge top`, piped and on a terminal."""

import asyncio
import json
import subprocess
import sys
import termios
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from tests.support.process import run_bridge
from tests.support.scenes import PATIENT, Terminal, actors, frozen_phone
from tests.support.servers import PASSWORD, free_port, wait_until
from tests.support.suspension import suspended_user


@pytest.fixture
def bridge(shared):
    return shared(**PATIENT)


def top_when_well(*arguments, **settings):
    """A store that was slow or down a moment ago shows as "degraded" until its next probe."""

    def run():
        done = run_bridge("top", *arguments, **settings)
        return "  degraded  " not in done.stdout and done

    return wait_until(run, "the stores to answer their probes")


def ops_port(instance):
    return instance.ops_url.rpartition(":")[2]


async def test_once_merges_instances_and_puts_the_stuck_endpoint_first(bridge):
    user, phone = await frozen_phone(bridge, bridge.b)
    done = top_when_well("--once", bridge.a.ops_url, bridge.b.ops_url)
    assert (done.returncode, done.stderr) == (0, "")
    states, table = done.stdout.split("\n\n")
    assert [line.split()[2] for line in states.splitlines() if line[0] != " "] == ["serving"] * 2
    _, first, *others = map(str.split, table.splitlines())
    assert first[:5] == ["2", "connection", user.id, phone.id, str(actors(bridge.b)[0]["depth"])]
    assert {row[0] for row in others} == {"1", "2"}


async def test_an_instance_with_suspended_users_is_not_shown_as_serving(private, own, redis):
    def state_line(done):
        return done.stdout.splitlines()[0].split("  ")[1:]

    async with suspended_user(private, own, redis) as instance:
        state, *facts = state_line(run_bridge("top", instance.ops_url))
        assert state == "suspended" and "suspended users: 1" in facts
    state, *facts = state_line(await asyncio.to_thread(top_when_well, instance.ops_url))
    assert state.startswith("serving") and facts == ["connections: 1", "actors: 4"]


def test_a_port_may_be_named_in_any_usual_way(bridge):
    port = ops_port(bridge.a)
    names = port, f":{port}", f" 127.0.0.1:{port}/ ", f"HTTP://127.0.0.1:{port}/metrics"
    for done in (
        top_when_well("--once", "--kind", "Router", *names),
        top_when_well("--kind", "router", ops_port=port),
    ):
        assert done.returncode == 0
        assert done.stdout.count(f"127.0.0.1:{port}  serving") == done.stdout.count("router") == 1


def test_an_instance_that_fails_is_named_and_the_others_still_show(bridge):
    dead = f"127.0.0.1:{free_port()}"
    done = run_bridge("top", f"http://me:{PASSWORD}@{dead}", bridge.a.url, bridge.a.ops_url)
    assert (done.returncode, done.stderr) == (1, "")
    assert f"{dead}  no answer: Connection refused" in done.stdout
    assert "not a bridge's operations port (HTTP 404)" in done.stdout
    assert "router" in done.stdout and PASSWORD not in done.stdout


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--sort", "size"], "--sort must be one of depth"),
        (["--interval", "nan"], "--interval must be seconds"),
        ([f"redis://:{PASSWORD}@127.0.0.1"], "name an operations port like"),
        (["127.0.0.1:99999"], "name an operations port like"),
    ],
)
def test_a_bad_argument_gets_one_line(arguments, advice):
    done = run_bridge("top", *arguments, ops_port=free_port())
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert advice in done.stderr and PASSWORD not in done.stderr


def top_of_a_stand_in(own, **fields):
    class StandIn(BaseHTTPRequestHandler):
        def do_GET(self):
            report = {"state": "serving", "connections": 0, "matched": 0, "actors": []} | fields
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(report).encode())

    server = own(HTTPServer(("127.0.0.1", 0), StandIn))
    Thread(target=server.handle_request, daemon=True).start()
    return run_bridge("top", server.server_port).stdout


def test_an_answer_cannot_write_escapes_or_markup(own):
    text = "\x1b[2J[/bold]"
    shown = top_of_a_stand_in(own, state=text, findings=[{"level": text, "text": text}])
    assert shown.count("?[2J[/bold]") == 3


def test_the_state_line_counts_trouble_with_links(own):
    shown = top_of_a_stand_in(own, silent_links=1, link_gaps=2, credit_waits=3)
    assert "serving  connections: 0  actors: 0  silent links: 1  gaps: 2  credit waits: 3" in shown


def test_the_state_line_names_each_reason_for_throttling(own):
    shown = top_of_a_stand_in(
        own,
        throttled_connections={"overload": 7, "credit": 0, "memory": 2},
        read_pauses={"overload": 30, "credit": 1, "memory": 2},
        read_buffer_bytes=3 << 20,
        rest_rate_limited=4,
    )
    assert shown.splitlines()[0].split("  ")[4:] == [
        *("throttled by overload: 7", "throttled by memory: 2"),
        *("read pauses: 33", "read buffers: 3.0MiB", "REST 429s: 4"),
    ]


async def test_a_narrow_terminal_follows_live_sorts_on_a_key_and_is_left_as_it_was(bridge, own):
    terminal = own(Terminal("top", bridge.a.ops_url, "--interval", 0.1, columns=80))
    terminal.shows("router")
    user, phone = await frozen_phone(bridge)
    terminal.shows(f"connection {user.id[:8]} {phone.id[:8]}")
    terminal.press("p")
    terminal.shows("PROC*")
    terminal.press("q")
    assert terminal.exit_status() == 0
    assert termios.tcgetattr(terminal.device)[3] & termios.ECHO


@pytest.mark.parametrize("command", ["top", "check"])
def test_help_imports_nothing_slow(command):
    call = [sys.executable, "-X", "importtime", "-m", "bridge", command, "--help"]
    done = subprocess.run(call, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"asyncio", "httpx", "litestar", "msgspec", "redis", "rich"}
