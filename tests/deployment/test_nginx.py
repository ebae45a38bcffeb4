"""The bridge and a stand-in for MonkeyCode's backend, behind `ops/nginx.conf` on real nginx."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve

from tests.deployment.programs import Nginx
from tests.support import wire
from tests.support.deployment import PUBLIC_URL
from tests.support.servers import free_port
from tests.support.wire import API, Endpoint, eventually, http, listed, rest, upgrade

TASK_SOCKETS = "/api/v1/users/tasks/stream", "/api/v1/users/tasks/control"


@pytest.fixture
async def backend():
    """Answers a request with its path, and a message with itself and how its socket came."""

    def answer(connection, request):
        if request.path not in TASK_SOCKETS:
            return connection.respond(200, f"backend {request.path}")
        return None

    async def echo(socket):
        async for text in socket:
            request = socket.request
            await socket.send(json.dumps([request.path, request.headers["Cookie"], text]))

    async with serve(echo, "127.0.0.1", 0, process_request=answer, close_timeout=0) as server:
        yield server.sockets[0].getsockname()[1]


@pytest.fixture
def site(private, own, certificate, backend):
    """Two instances that speak plain HTTP, and take only nginx's word that a client used TLS."""
    deployment = private(count=0, allow_insecure_loopback=False, trusted_proxies="127.0.0.1")
    ports = free_port(), free_port()
    for instance in [deployment.launch(port=port) for port in ports]:
        instance.wait_until_started()
    return SimpleNamespace(bridge=deployment, nginx=own(Nginx(certificate, ports, backend)))


async def test_task_sockets_stay_open_beside_the_bridge_and_through_its_restart(site):
    bridge, nginx, user = site.bridge, site.nginx, site.bridge.login()
    options = {"ssl": nginx.tls, "additional_headers": user.headers, "proxy": None}
    tasks = [await connect(f"wss://127.0.0.1:{nginx.port}{p}", **options) for p in TASK_SOCKETS]
    wire.open_sockets.extend(tasks)

    async def tasks_answer():
        for path, socket in zip(TASK_SOCKETS, tasks, strict=True):
            await socket.send(text := wire.new_id())
            assert json.loads(await socket.recv()) == [path, user.headers["Cookie"], text]

    async def talk(*machine_ids):
        desktop, phone = [await Endpoint.join(nginx, user, each) for each in machine_ids]
        await desktop.sees(phone)
        await desktop.reaches(phone)
        await phone.reaches(desktop)
        await tasks_answer()
        return desktop, phone

    desktop, phone = await talk(None, None)
    old = list(bridge.instances)
    assert [instance.metric("bridge_connections") for instance in old] == [1, 1]

    for instance in old:
        assert await asyncio.to_thread(instance.stop) == 0
        await tasks_answer()
    assert [await desktop.ending(), await phone.ending()] == [(None, 1012)] * 2
    assert (await upgrade(nginx, user)).status_code == 502  # Clients try again after a 5xx.

    bridge.add_instance(port=old[1].port)  # One is enough, whichever nginx tries first.
    await talk(desktop.id, phone.id)


async def test_only_the_endpoints_path_reaches_the_bridge_and_its_guards_hold(site):
    bridge, nginx, user = site.bridge, site.nginx, site.bridge.login()
    for path in "/", "/metrics", "/actors", "/readyz", f"{API}-old", "/api/v1/users/me":
        assert (await http(nginx, "GET", path)).text == f"backend {path}"

    phone = await Endpoint.join(nginx, user, origin=PUBLIC_URL)
    renamed = await rest(nginx, user, "PATCH", f"/{phone.id}", json={"alias": "Phone"})
    assert renamed.status_code == 200
    assert (await listed(nginx, user))[phone.id]["alias"] == "Phone"

    assert (await upgrade(nginx, user, origin="https://other.example")).status_code == 403
    assert (await upgrade(bridge.a, user)).status_code == 403
    assert (await upgrade(nginx, headers={"X-Forwarded-For": "203.0.113.9"})).status_code == 401
    (record,) = await eventually(
        lambda: bridge.records("endpoint.authentication_failed", reason="no_session")
    )
    assert record["client"] == "127.0.0.1"
