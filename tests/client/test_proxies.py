"""Proxy variables as people set them, and whose certificates are trusted."""

import asyncio
import base64
import os
import ssl
from contextlib import suppress

import pytest
import trustme
import truststore

from bridge.client import Agent, Management, Misconfigured, Unreachable
from bridge.client._internal.access import Access
from tests.client.harness import COOKIE
from tests.support.deployment import Certificate, Production, User
from tests.support.process import BRIDGE
from tests.support.servers import free_port

HOST = "bridge.test"  # Only the proxies below know it, and they lead to loopback.


@pytest.fixture(autouse=True)
def setenv(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)

    def set_all(variables):
        for name, text in variables.items():
            monkeypatch.setenv(name, str(text))

    return set_all


@pytest.fixture(scope="module")
def behind_proxy(postgres, redis):
    tls, authority = Certificate(), trustme.CA()
    issued = authority.issue_cert(HOST, "127.0.0.1")
    authority.cert_pem.write_to_path(tls.ca)
    issued.cert_chain_pems[0].write_to_path(tls.cert)
    issued.private_key_pem.write_to_path(tls.key)
    deployment = Production(postgres, redis, count=1, tls=tls)
    yield deployment
    deployment.close()


@pytest.fixture
async def proxies(behind_proxy, enter):
    """The addresses of an HTTP, an HTTPS and a SOCKS proxy, and what they were asked for."""
    seen = []

    async def http(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        login = head.partition("Basic ")[2].partition("\r")[0]
        seen.append(("http", head.split()[1], base64.b64decode(login).decode()))
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await tunnel(reader, writer)

    async def socks(reader, writer):
        await reader.readexactly((await reader.readexactly(2))[1])
        writer.write(b"\5\0")
        host = await reader.readexactly((await reader.readexactly(5))[4])
        seen.append(("socks", f"{host.decode()}:{int.from_bytes(await reader.readexactly(2))}", ""))
        writer.write(b"\5\0\0\1" + bytes(6))
        await tunnel(reader, writer)

    async def tunnel(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", behind_proxy.a.port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(behind_proxy.tls.cert, behind_proxy.tls.key)
    addresses = {}
    for name, serve, context in ("http", http, None), ("https", http, tls), ("socks", socks, None):
        server = await enter(await asyncio.start_server(serve, "127.0.0.1", 0, ssl=context))
        addresses[name] = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    yield addresses, seen
    await asyncio.sleep(0.1)  # The tunnels end.


async def use_socket(**access):
    async with Agent("test", fail_fast=True, **access):
        pass


async def use_rest(**access):
    async with Management(**access) as api:
        await api.list()


@pytest.mark.parametrize(
    ("variables", "kind", "login"),
    [
        ({"https_proxy": "http://{http}", "all_proxy": "socks5://{socks}"}, "http", ""),
        ({"ALL_PROXY": "socks5://{socks}"}, "socks", ""),
        ({"all_proxy": "socks://{socks}/", "https_proxy": ""}, "socks", ""),
        ({"HTTPS_PROXY": "{http}", "NO_PROXY": "[::1],fd00::/8, ::1,*.a,<local>,[,"}, "http", ""),
        ({"https_proxy": "HTTP://me:p@s#/%21@{http}/"}, "http", "me:p@s#/!"),
        ({"https_proxy": "https://token@{https}"}, "http", "token:"),
    ],
)
async def test_the_socket_and_rest_take_the_same_proxy(
    behind_proxy, proxies, setenv, variables, kind, login
):
    addresses, seen = proxies
    setenv({name: text.format(**addresses) for name, text in variables.items()})
    setenv({"SSL_CERT_FILE": behind_proxy.tls.ca})
    for use in use_socket, use_rest:
        await use(url=f"https://{HOST}", cookie=behind_proxy.login().cookie)
    assert seen == [(kind, f"{HOST}:443", login)] * 2


@pytest.mark.parametrize(
    ("host", "direct", "proxied"),
    [
        (
            "a.bridge.test",
            ["*", "x, *", "BRIDGE.test", ".bridge.test", "*.bridge.test", "x;bridge.test.:443"],
            ["", ".", "ridge.test", "bridge.test:80", "10.0.0.0/8", "<local>", "[::1],fd00::/8"],
        ),
        ("bridge.test:8443", ["https://bridge.test:8443/", "x .bridge.test"], ["bridge.test:443"]),
        ("10.1.2.3", ["10.0.0.0/8", "10.1.2.9/24", "10.1.*", "10.1.2.3:443"], ["10.2.0.0/16"]),
        ("[fd00::1]", ["fd00::/8", "[FD00:0::1]", "fd00::1", "[fd00::1]:443"], ["::1", "<local>"]),
        ("intranet", ["<local>"], ["localhost"]),
    ],
)
def test_no_proxy(setenv, host, direct, proxied):
    for entries in *direct, *proxied:
        setenv({"https_proxy": "127.0.0.1:1", "no_proxy": entries})
        proxy = Access(f"https://{host}", COOKIE, None).proxy()
        assert (proxy is None) == (entries in direct), entries


@pytest.mark.parametrize("text", ["socks4://{}@a:1", "http://{}@a:port", "http://{}@", "{}@[::1"])
def test_a_proxy_that_cannot_be_used_is_named_without_its_password(setenv, text):
    setenv({"all_proxy": text.format("me:hunter2")})
    with pytest.raises(Misconfigured, match="all_proxy must") as raised:
        Access(f"https://{HOST}", COOKIE, None)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("use", [use_socket, use_rest])
@pytest.mark.parametrize("scheme", ["http", "socks5"])
@pytest.mark.parametrize("answer", [None, b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n"])
async def test_a_failing_proxy_is_named(setenv, enter, use, scheme, answer):
    async def fail(reader, writer):
        await reader.read(65536)
        writer.write(answer)
        writer.close()

    port = free_port()
    if answer is not None:
        await enter(await asyncio.start_server(fail, "127.0.0.1", port))
    setenv({"all_proxy": f"{scheme}://me:hunter2@127.0.0.1:{port}"})
    with pytest.raises(Unreachable, match=f"through the proxy 127.0.0.1:{port}") as raised:
        await use(url=f"https://{HOST}", cookie=COOKIE)
    assert "hunter2" not in str(raised.value)
    assert ("Connection refused" in str(raised.value)) == (answer is None)


@pytest.mark.parametrize("use", [use_socket, use_rest])
async def test_the_systems_trust_store_is_used(behind_proxy, monkeypatch, use):
    access = {"url": behind_proxy.a.url, "cookie": behind_proxy.login().cookie}
    with pytest.raises(Unreachable, match="not trusted"):
        await use(**access)

    class StoreWithOurCA(truststore.SSLContext):
        def __init__(self, protocol):
            super().__init__(protocol)
            self.load_verify_locations(behind_proxy.tls.ca)

    monkeypatch.setattr(truststore, "SSLContext", StoreWithOurCA)
    await use(**access)


@pytest.mark.parametrize("use", [use_socket, use_rest])
@pytest.mark.parametrize(("scheme", "kind"), [("http", "http"), ("socks5", "socks")])
async def test_an_untrusted_certificate_behind_a_proxy_is_named(proxies, setenv, use, scheme, kind):
    setenv({"all_proxy": f"{scheme}://{proxies[0][kind]}"})
    with pytest.raises(Unreachable, match="certificate is not trusted"):
        await use(url=f"https://{HOST}", cookie=COOKIE)
    await asyncio.sleep(0.05)  # Anything that asyncio logs about the connection fails the test.


@pytest.mark.parametrize("words", [["endpoints", "list"], ["call", "peer", "note"]])
async def test_a_proxy_that_hangs_up_ends_a_command_with_one_line(
    behind_proxy, start, enter, words
):
    async def hang_up(reader, writer):
        await reader.read(65536)
        writer.close()

    port = free_port()
    await enter(await asyncio.start_server(hang_up, "127.0.0.1", port))
    env = {
        "BRIDGE_URL": f"https://{HOST}",
        "https_proxy": f"http://127.0.0.1:{port}",
        "all_proxy": f"socks5://127.0.0.1:{port}",
        "no_proxy": "[::1],fd00::/8",
    }
    command = await start(behind_proxy.a, User.new(), *BRIDGE, *words, env=env).ends(8)
    assert "through the proxy" in command.err and command.err.count("\n") == 1
