"""The bridge and a stand-in for MonkeyCode, behind `ops/nginx.conf` on real nginx."""

import asyncio
import json
import random
import sys
import zlib
from types import SimpleNamespace

import httpx
import pytest
from websockets.asyncio.client import connect

from tests.deployment.monkeycode import Ingress, Services
from tests.deployment.programs import Nginx
from tests.support import wire
from tests.support.deployment import PUBLIC_URL
from tests.support.servers import free_port
from tests.support.wire import API, Endpoint, eventually, http, listed, rest, upgrade

TASK_SOCKETS = "/api/v1/users/tasks/stream", "/api/v1/users/tasks/control"


MIB = 1 << 20
FORGED = {"X-Forwarded-For": "203.0.113.9", "X-Real-IP": "203.0.113.9", "X-Forwarded-Proto": "ftp"}
# Linux has a whole loopback network, which tells the client's address from the proxies'.
CLIENT = "127.0.0.2" if sys.platform == "linux" else "127.0.0.1"


@pytest.fixture(scope="module")
def ingress():
    with Services() as services, Ingress(services) as server:
        yield server


def browser_at(nginx):
    transport = httpx.AsyncHTTPTransport(verify=nginx.tls, local_address=CLIENT)
    return httpx.AsyncClient(base_url=nginx.url, transport=transport, timeout=30, trust_env=False)


@pytest.fixture
async def browser(own, certificate, ingress):
    """A client of a site where no instance runs, which MonkeyCode must not notice."""
    nginx = own(Nginx(certificate, (free_port(), free_port()), ingress.port))
    async with browser_at(nginx) as client:
        yield client


@pytest.fixture
def site(private, own, certificate, ingress):
    """Two instances that speak plain HTTP, and take only nginx's word that a client used TLS."""
    deployment = private(count=0, allow_insecure_loopback=False, trusted_proxies="127.0.0.1")
    ports = free_port(), free_port()
    for instance in [deployment.launch(port=port) for port in ports]:
        instance.wait_until_started()
    return SimpleNamespace(bridge=deployment, nginx=own(Nginx(certificate, ports, ingress.port)))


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
        assert (await http(nginx, "GET", path)).json()["path"].endswith(path)

    phone = await Endpoint.join(nginx, user, origin=PUBLIC_URL)
    renamed = await rest(nginx, user, "PATCH", f"/{phone.id}", json={"alias": "Phone"})
    assert renamed.status_code == 200
    assert (await listed(nginx, user))[phone.id]["alias"] == "Phone"

    assert (await upgrade(nginx, user, origin="https://other.example")).status_code == 403
    assert (await upgrade(bridge.a, user)).status_code == 403
    async with browser_at(nginx) as browser:
        assert (await browser.get(API, headers=FORGED)).status_code == 401
    (record,) = await eventually(
        lambda: bridge.records("endpoint.authentication_failed", reason="no_session")
    )
    assert record["client"] == CLIENT


async def test_each_of_monkeycodes_services_is_reached_with_the_clients_address(browser):
    for path, served_as in {
        "/console/tasks": "/frontend/console/tasks",
        "/api/v1/users/me": "/backend/api/v1/users/me",
        "/v1/models": "/backend/v1/models",
        "/static/a.zip": "/backend/static/a.zip",
        "/oss/bucket/头像 1.png": "/storage/bucket/头像 1.png",
    }.items():
        response = await browser.get(path, headers=FORGED)
        assert response.headers["X-Ingress-Saw"] == f"{CLIENT} {CLIENT} https"
        seen = response.json()
        assert seen["path"] == served_as
        assert seen["headers"]["host"] == browser.base_url.netloc.decode()
        assert seen["headers"]["x-forwarded-for"] == f"{CLIENT}, 127.0.0.1"


async def test_a_redirect_from_the_ingress_stays_on_tls(browser):
    assert (await browser.get("/oss")).headers["Location"] == browser.base_url.join("/oss/")


@pytest.mark.parametrize(("path", "mebibytes"), [("/api/", 10), ("/oss/", 100), ("/static/", 1024)])
async def test_the_largest_uploads_arrive_whole_and_are_not_held_back(browser, path, mebibytes):
    block, event, checksum = random.Random(0).randbytes(MIB), wire.new_id(), 0

    async def blocks():
        nonlocal checksum
        for number in range(mebibytes):
            if number == 1:  # This ends only once the upload's start has reached the service.
                await browser.get("/v1/", params={"wait": event})
            checksum = zlib.crc32(block, checksum)
            yield block

    length = {"Content-Length": str(mebibytes * MIB)}
    response = await browser.put(f"{path}file?set={event}", content=blocks(), headers=length)
    assert (response.json()["size"], response.json()["checksum"]) == (mebibytes * MIB, checksum)


async def test_the_ingress_still_refuses_an_upload_past_its_limit(browser):
    assert (await browser.put("/api/file", content=bytes(10 * MIB + 1))).status_code == 413


async def test_a_streamed_response_arrives_piece_by_piece(browser):
    event = wire.new_id()
    async with browser.stream("POST", "/v1/chat", params={"wait": event}) as response:
        lines = response.aiter_lines()
        assert json.loads(await anext(lines))["path"] == "/backend/v1/chat"
        await browser.get("/v1/", params={"set": event})
        assert [line async for line in lines] == ["end"]
