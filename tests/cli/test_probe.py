"""`bridge probe` as a process, and the documented way to make its login."""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve

from bridge.cli.parts.round_trip import machine_id
from tests.support.deployment import COOKIE_MARKER, User
from tests.support.process import environment, run_bridge
from tests.support.servers import PASSWORD, Redis, free_port, program
from tests.support.wire import Endpoint, listed, rest

RESPONDER = machine_id("probe responder")


@pytest.fixture
def probe(certificate, tmp_path):
    async def run(url, user, *flags, timeout=40, **settings):
        (tmp_path / user.id).write_text(f"{user.cookie}\r\n")
        settings = {"cookie_file": tmp_path / user.id, "ca_file": certificate.ca} | settings
        words = "probe", "--json", "--timeout", timeout, *flags
        done = await asyncio.to_thread(
            run_bridge, *words, url=url, client_dir=tmp_path / "ids", **settings
        )
        assert not done.stderr and COOKIE_MARKER not in done.stdout
        assert not (tmp_path / "ids").exists()
        result = json.loads(done.stdout)
        assert (result["exit_code"], result["ok"]) == (done.returncode, done.returncode == 0)
        return result

    return run


def outcome(result):
    return result["exit_code"], result["code"]


async def test_runs_at_the_same_time_all_pass_and_add_no_endpoints(cluster, probe):
    user = cluster.login()
    first = await probe(cluster.a.url, user)
    assert outcome(first) == (0, "ok") and first["round_trip_ms"] > 0 and first["attempts"] == 1
    ids = set(await listed(cluster.a, user))
    results = await asyncio.gather(*(probe(each.url, user) for each in cluster.instances * 2))
    assert [outcome(each) for each in results] == [(0, "ok")] * 4
    assert set(await listed(cluster.a, user)) == ids and len(ids) == 2
    assert (await probe(cluster.a.url, user, "--name", "东京"))["ok"]
    assert len(await listed(cluster.a, user)) == 4


async def test_a_revoked_endpoint_stays_revoked_until_the_advice_is_followed(
    cluster, probe, certificate, tmp_path
):
    user = cluster.login()
    await Endpoint.join(cluster.a, user, RESPONDER)
    assert (await rest(cluster.a, user, "POST", f"/{RESPONDER}/revoke")).is_success
    result = await probe(cluster.a.url, user)
    assert outcome(result) == (9, "endpoint_revoked")
    advice = re.search("`bridge (.*)`", result["message"])[1].split()
    access = {"url": cluster.a.url, "cookie_file": tmp_path / user.id, "ca_file": certificate.ca}
    assert run_bridge(*advice, **access).returncode == 0
    assert (await probe(cluster.a.url, user))["ok"]


async def test_each_failure_to_connect_has_its_exit_code(cluster, probe, tmp_path):
    user = User.new()
    assert outcome(await probe(cluster.a.url, user)) == (3, "unauthorized")
    assert outcome(await probe(cluster.a.url, user, cookie=user.cookie)) == (2, "misconfigured")
    assert outcome(await probe(f"http://127.0.0.1:{free_port()}", user)) == (8, "unreachable")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert outcome(await probe(url, user, timeout=0.3)) == (8, "timeout")
    os.mkfifo(pipe := tmp_path / "pipe")
    assert outcome(await probe(url, user, timeout=0.3, cookie_file=pipe)) == (8, "timeout")


@pytest.fixture
async def faulty(cluster, certificate):
    """Gives the URL of a relay to the bridge, which passes the probe's request through `spoil`."""
    spoilers = []

    async def relay(client):
        url = f"wss://127.0.0.1:{cluster.a.port}{client.request.path}"
        login = {"Cookie": client.request.headers["Cookie"]}
        options = {"ssl": certificate.context, "additional_headers": login, "proxy": None}
        async with connect(url, **options) as bridge:

            async def upward():
                async for text in client:
                    frame = json.loads(text)
                    if frame["type"] != "request" or (frame := await spoilers[0](frame)):
                        await bridge.send(json.dumps(frame))

            task = asyncio.create_task(upward())
            task.add_done_callback(lambda _: bridge.transport.close())
            try:
                async for text in bridge:
                    await client.send(text)
            finally:
                task.cancel()
                if bridge.close_code == 4001:
                    await client.close(4001)

    async with serve(relay, "127.0.0.1", 0, close_timeout=0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        yield lambda spoil: spoilers.insert(0, spoil) or url


async def test_a_changed_refused_or_lost_request_fails(cluster, probe, faulty):
    user = cluster.login()

    def changing(**changes):
        return faulty(lambda frame: asyncio.sleep(0, frame | changes))

    assert outcome(await probe(changing(payload={}), user)) == (1, "wrong_response")
    assert (await probe(changing(target=machine_id("nobody")), user))["exit_code"] == 5
    lost = await probe(faulty(lambda _: asyncio.sleep(0)), user, timeout=4)
    assert outcome(lost) == (6, "outcome_unknown") and lost["round_trip_ms"] is None


async def test_a_probe_that_is_replaced_during_its_request_tries_again(cluster, probe, faulty):
    user, rivals = cluster.login(), []

    async def replace_once(frame):
        if not rivals:
            rivals.append(await Endpoint.join(cluster.b, user, RESPONDER))
        return frame

    result = await probe(faulty(replace_once), user)
    assert outcome(result) == (0, "ok") and result["attempts"] == 2


def test_the_documented_test_login_works_and_can_be_ended(private, own, tmp_path):
    sessions = own(Redis())
    instance = private(count=1, sessions=sessions).a
    page = (Path(__file__).parents[2] / "docs/tickets.md").read_text()
    section = page.partition("## A test login")[2].partition("\n## ")[0]
    define, log_in, log_out = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    local = f"{program('redis-cli', 'valkey-cli')} -p {sessions.port}"
    define, count = re.subn("docker exec .* redis-cli", local, define)
    assert count == 1
    again = "BRIDGE_COOKIE_FILE=probe-cookie bridge probe || echo exit $?"
    env = environment(url=instance.url) | {"REDISCLI_AUTH": PASSWORD}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    command = "sh", "-ec", define + log_in + log_out + again
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert re.fullmatch(r"OK\n1\nok: connected in .*\n2\nexit 3\n", done.stdout), done
    assert (tmp_path / "probe-cookie").stat().st_mode & 0o077 == 0
