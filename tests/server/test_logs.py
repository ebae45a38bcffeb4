"""Logs, as a collector, a person at a terminal and a stalled pipe each get them."""

import json
import re
import subprocess
from types import SimpleNamespace

import pytest

from tests.support.deployment import UNLIMITED, User
from tests.support.process import BRIDGE, environment
from tests.support.scenes import PATIENT, Terminal, get
from tests.support.wire import Endpoint


async def test_without_a_terminal_every_line_is_json(shared):
    deployment = shared(**PATIENT)
    await Endpoint.join(deployment.a, deployment.login())
    records = [json.loads(line) for line in deployment.a.stderr().split("\n")[:-1]]
    assert records and all({"event", "level", "timestamp"} <= r.keys() for r in records)


def test_a_terminal_gets_readable_lines(own, tmp_path):
    terminal = own(Terminal("dev", "--data-dir", tmp_path, port=0))
    text = re.sub(r"\x1b\[[0-9;]*m", "", terminal.shows("ops_url"))
    assert re.search(r"\[info +\] bridge\.started +url=http://127\.0\.0\.1:\d+", text)
    assert '"event"' not in text


@pytest.fixture
def unread(tmp_path):
    """`bridge dev` at debug level, whose log is a pipe that nobody reads after the start."""
    env = environment(**UNLIMITED, port=0, log_level="debug")
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    command = [*BRIDGE, "dev", "--data-dir", tmp_path]
    with subprocess.Popen(command, env=env, text=True, **pipes) as process:
        try:
            started = next(json.loads(line) for line in process.stderr if "bridge.started" in line)
            cookie = next(line for line in process.stdout if "COOKIE" in line).split("=")[1]
            yield SimpleNamespace(
                process=process,
                user=User("", cookie.strip()),
                port=int(started["url"].rpartition(":")[2]),
                ops_url=started["ops_url"],
                tls=None,
            )
        finally:
            process.kill()


async def test_a_stalled_reader_stalls_neither_routing_nor_shutdown(unread):
    desktop = await Endpoint.join(unread, unread.user)
    for _ in range(200):  # At most 100,000 messages, and a record for each.
        sent = [await desktop.send(desktop) for _ in range(500)]
        assert [(await desktop.receive())["message_id"] for _ in sent] == sent
        if "\nbridge_log_records_dropped_total 0.0" not in get(unread, "/metrics").text:
            break
    assert re.search(r"^bridge_log_records_dropped_total [1-9]", get(unread, "/metrics").text, re.M)
    await desktop.reaches(desktop)

    unread.process.terminate()
    assert await desktop.ending() == (None, 1012)
    assert unread.process.wait(15) == 0
