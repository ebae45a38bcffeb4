"""The URL, the cookie, the machine id, names, and what an import loads."""

import platform
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge.client import (
    Agent,
    EndpointView,
    Management,
    Misconfigured,
    UnknownTarget,
    find_endpoint,
    printable,
)
from tests.client.harness import COOKIE, OTHER, PEER, view
from tests.support.servers import free_port

ACCESS = {"url": "http://127.0.0.1:1", "cookie": COOKIE}


@pytest.mark.parametrize(
    ("url", "cookie", "prefix"),
    [
        ("http://{}/", "monkeycode_ai_session={}", ""),
        (" WS://{}\r\n", '"{}"\r\n', ""),
        ("ws://{}/api/v1/endpoints/connect", "Cookie: a=b; monkeycode_ai_session={}; c=d", ""),
        ("http://{}/code/api/v1/endpoints/", "{};", "/code"),
    ],
)
async def test_the_environment_is_read_as_people_paste_it(
    scripted, monkeypatch, url, cookie, prefix
):
    monkeypatch.setenv("BRIDGE_URL", url.format(scripted.url.removeprefix("http://")))
    monkeypatch.setenv("BRIDGE_COOKIE", cookie.format(COOKIE))
    for variable in "http_proxy", "https_proxy", "ws_proxy":  # Loopback must not go through one.
        monkeypatch.setenv(variable, f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    async with Agent("test", fail_fast=True):
        (upgrade,) = scripted.upgrades
    assert upgrade.path == f"{prefix}/api/v1/endpoints/connect"
    assert upgrade.headers["Cookie"] == f"monkeycode_ai_session={COOKIE}"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"url": "http://bridge.invalid"}, "expose the cookie"),
        ({"url": "ws://127.0.0.1.invalid"}, "expose the cookie"),
        ({"url": "http://localhost@bridge.invalid"}, "user name"),
        ({"url": "localhost:8080"}, "must look like"),
        ({"url": "http://127.0.0.1:99999"}, "must look like"),
        ({"url": "http://[::1"}, "must look like"),
        ({"url": None}, "BRIDGE_URL is not set"),
        ({"cookie": " "}, "BRIDGE_COOKIE is not set"),
        ({"cookie": f"{COOKIE}\r\nX-Other: 1"}, "value of the cookie"),
        ({"cookie": f"monkeycode_ai_team_session={COOKIE}"}, "value of the cookie"),
        ({"url": "https://localhost", "ca_file": "/no/such/file"}, "cannot be read"),
        ({"url": "https://localhost", "ca_file": __file__}, "PEM"),
    ],
)
def test_unsafe_or_broken_settings_are_refused_before_anything_connects(options, cause):
    for make in Management, lambda **access: Agent("test", **access):
        with pytest.raises(Misconfigured, match=cause) as raised:
            make(**ACCESS | options)
        assert COOKIE not in str(raised.value)


def test_each_installation_keeps_one_private_random_id_for_every_account(tmp_path, monkeypatch):
    def machine_id(cookie, app="app"):
        return Agent(app, **ACCESS | {"cookie": cookie}).machine_id

    with ThreadPoolExecutor(8) as pool:
        (first,) = set(pool.map(machine_id, "abcdefgh"))
    assert uuid.UUID(first).version == 4
    (file,) = (tmp_path / "client").iterdir()
    assert file.stat().st_mode & 0o077 == file.parent.stat().st_mode & 0o077 == 0
    assert machine_id("a", "another app") != first

    file.write_text("spoilt")
    with pytest.raises(Misconfigured, match="delete it"):
        machine_id("a")
    file.unlink()
    assert machine_id("a") != first
    with pytest.raises(Misconfigured, match="app's name"):
        machine_id("a", "../elsewhere")

    monkeypatch.delenv("BRIDGE_CLIENT_DIR")
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    made = machine_id("a")
    (file,) = (tmp_path / "home").glob("**/monkeycode-bridge/client/app.machine-id")
    assert file.read_text().strip() == made


async def test_the_profile_comes_from_the_system(scripted, wired):
    profile = wired[1].hello["profile"]
    assert (profile["device_name"], profile["arch"]) == (platform.node(), platform.machine())
    assert profile["platform"] == {"darwin": "macos"}.get(sys.platform, sys.platform)
    assert profile["os_version"] and profile["client_version"]
    with pytest.raises(Misconfigured, match="device_name"):
        scripted.agent(device_name="x" * 256)


def test_importing_the_client_loads_nothing_of_the_server():
    code = "import sys, bridge.client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    server = "litestar", "uvicorn", "redis", "asyncpg", "picows", "structlog", "prometheus_client"
    server += "bridge.actors", "bridge.store", "bridge.http", "bridge.cli.", "bridge.settings"
    assert "websockets" in loaded and not [name for name in loaded if name.startswith(server)]


async def test_message_ids_are_distinct_version_4_uuids(wired):
    agent, line = wired
    for _ in range(2000):
        await agent.send(PEER, "note")
    ids = {(await line.receive())["message_id"] for _ in range(2000)}
    assert len(ids) == 2000 and all(str(uuid.UUID(each, version=4)) == each for each in ids)


def test_a_name_finds_one_endpoint_or_lists_the_candidates():
    third = "0c0c0c0c-0000-4000-8000-000000000003"
    names = {PEER: "Café  ＰＣ", OTHER: PEER, third: "0b0b"}
    views = [msgspec.convert(view(*pair), EndpointView) for pair in names.items()]
    for name, found in (PEER.upper(), PEER), ("cafe\u0301 pc\n", PEER), ("0C", third):
        assert find_endpoint(views, name).machine_id == found
    for name, candidates in ("0b0b", [OTHER, third]), ("", []), ("Caf", []):
        with pytest.raises(UnknownTarget) as raised:
            find_endpoint(views, name)
        assert [each.machine_id for each in raised.value.candidates] == candidates


@given(st.text(st.characters(categories=["Cc", "Cs", "Zl", "Zp", "L"]) | st.just("\u202e")))
def test_printable_text_keeps_letters_and_loses_controls(text):
    assert printable(text).isprintable()
    assert (printable(text) == text) == text.isprintable()
