"""HTTP as clients, monitors and proxies really send it."""

import asyncio
from types import SimpleNamespace

import httpx
import pytest

from tests.support import raw
from tests.support.deployment import PUBLIC_URL
from tests.support.raw import RawClient
from tests.support.wire import API, PATIENCE, Endpoint, http, new_id, rest

APP = "https://app.example.com"
H2C = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAA"


@pytest.fixture
def plain(shared):
    return shared(tls=False, count=1, allowed_origins=f"{APP}:443, tauri://localhost")


def ops_port(instance):
    return SimpleNamespace(url=instance.ops_url, port=httpx.URL(instance.ops_url).port, tls=None)


def request(line, *headers, user=None, body=""):
    cookie = [f"cookie: {user.headers['Cookie']}"] if user else []
    return "\r\n".join([line, *cookie, *headers, "", body]).encode()


async def read_response(client, *, has_body=True):
    async with asyncio.timeout(PATIENCE):
        first, *lines = (await client.reader.readuntil(b"\r\n\r\n")).decode().splitlines()[:-1]
        headers = httpx.Headers([line.split(": ", 1) for line in lines])
        size = int(headers.get("Content-Length", 0)) if has_body else 0
        body = await client.reader.readexactly(size)
    assert first.startswith("HTTP/1.1 ")
    return httpx.Response(int(first.split()[1]), headers=headers, content=body)


async def ask(instance, data):
    client = await RawClient.dial(instance)
    client.write(data)
    return await read_response(client)


def cors_headers(response):
    return {k: v for k, v in response.headers.items() if k.startswith("access-control-")}


async def test_head_answers_like_get_without_a_body_on_both_ports(plain):
    user = plain.login()
    desktop = await Endpoint.join(plain.a, user)
    main = "/healthz", "/readyz", API, f"{API}/{desktop.id}", f"{API}/openapi.json", "/nowhere"
    for port, paths in (plain.a, main), (ops_port(plain.a), ("/", "/metrics", "/actors")):
        client = await RawClient.dial(port)
        for path in paths:
            for method in "HEAD", "GET":
                headers = "Host: localhost", "Origin: https://other.example"
                client.write(request(f"{method} {path} HTTP/1.1", *headers, user=user))
            head, get = await read_response(client, has_body=False), await read_response(client)
            assert head.status_code == get.status_code == (404 if path == "/nowhere" else 200)
            assert head.headers["Content-Type"] == get.headers["Content-Type"]
            assert int(head.headers["Content-Length"]) > 0


async def test_allow_lists_exactly_the_methods_that_work(plain):
    one, reads = f"{API}/{new_id()}", "GET, HEAD, OPTIONS"
    for port, path, allowed in [
        *((plain.a, path, reads) for path in ("/healthz", API, f"{API}/", f"{API}/connect")),
        (plain.a, one, f"{reads}, PATCH"),
        (plain.a, f"{one}/revoke", "OPTIONS, POST"),
        (ops_port(plain.a), "/metrics", reads),
    ]:
        for method in "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "DELETE":
            response = await http(port, method, path)
            assert (response.status_code == 405) == (method not in allowed), (method, path)
            if method == "OPTIONS" or response.status_code == 405:
                assert response.headers["Allow"] == allowed, (method, path)


@pytest.mark.parametrize(
    ("line", "headers", "expected"),
    [
        ("GET /healthz HTTP/1.0", (), 200),
        ("GET /healthz HTTP/1.0", ("Connection: Keep-Alive", "Expect: 100-continue"), 200),
        ("\r\nGET /healthz HTTP/1.1", ("HOST: bridge_1:8080",), 200),
        ("GET /readyz/?probe=1&x HTTP/1.1", ("Accept: text/html",), 200),
        (f"GET {API}/?_=1700000000 HTTP/1.1", ("Content-Length: 0",), 200),
        (f"GET HTTPS://monkeycode.example.com:443{API}?a=/b HTTP/1.1", (), 200),
        ("GET http://monkeycode.example.com HTTP/1.1", (), 404),
        (f"GET {API} HTTP/1.1", H2C, 200),
        (f"GET {API} HTTP/1.1", ("Connection: upgrade",), 200),
        (f"GET {API} HTTP/1.1", ("Connection: close, Upgrade", "Upgrade: TLS/1.2"), 200),
        ("OPTIONS * HTTP/1.1", (), 204),
        ("CONNECT localhost:1 HTTP/1.1", (), 400),
    ],
)
async def test_each_form_of_request_is_understood(plain, line, headers, expected):
    response = await ask(plain.a, request(line, *headers, user=plain.login()))
    assert response.status_code == expected


async def test_a_monitor_may_name_no_host_and_close_its_half_at_once(plain):
    for port, path in (plain.a, "/readyz"), (ops_port(plain.a), "/metrics"):
        for version in "1.0", "1.1":
            client = await RawClient.dial(port)
            client.write(request(f"GET {path} HTTP/{version}"))
            client.writer.write_eof()
            assert (await read_response(client)).status_code == 200
            assert await client.reader.read() == b""


@pytest.mark.parametrize("offer", [(), H2C], ids=["plain", "h2c"])
async def test_a_body_arrives_however_it_is_framed(deployment, offer):
    user = deployment.login()
    desktop, client = await Endpoint.join(deployment.a, user), await RawClient.dial(deployment.a)

    def patch(*headers, body=""):
        return request(
            f"PATCH {API}/{desktop.id}/ HTTP/1.1", *offer, *headers, user=user, body=body
        )

    async def alias():
        return (await read_response(client)).json()["data"]["alias"]

    whole = patch("content-LENGTH: 9013", body='{"alias":"a"}' + " " * 9000)
    client.write(whole + patch("Content-Length: 13", body='{"alias":"b"}'))
    assert [await alias(), await alias()] == ["a", "b"]

    # A trailer is not a header: this one would get the change refused.
    chunks = '5;x=y\r\n{"ali\r\n8\r\nas":"c"}\r\n0\r\nOrigin: https://other.example\r\n\r\n'
    client.write(patch("Transfer-Encoding: Chunked", body=chunks))
    assert await alias() == "c"

    client.write(patch("Content-Length: 13", "Expect: 100-Continue"))
    assert (await read_response(client)).status_code == 100
    client.write(b'{"alias":"d"}')
    assert await alias() == "d"

    client.write(request(f"POST {API}/{desktop.id}/revoke HTTP/1.1", *offer, user=user))
    assert (await read_response(client)).json()["data"]["status"] == "revoked"


@pytest.mark.parametrize(
    "target", [f"{API}/connect/", f"{API}/connect?v=1", f"https://example.com{API}/connect"]
)
async def test_an_upgrade_takes_the_same_forms_on_a_connection_already_used(plain, target):
    client, user = await RawClient.dial(plain.a), plain.login()
    client.write(request("GET /healthz HTTP/1.1", *H2C))
    assert (await read_response(client)).status_code == 200
    client.write(
        raw.upgrade_request(user.cookie).replace(f"{API}/connect".encode(), target.encode())
    )
    assert await client.status() == 101


@pytest.mark.parametrize("origin", [APP, "tauri://localhost"])
async def test_an_allowed_origin_may_read_every_response(plain, origin):
    user, headers = plain.login(), {"Origin": origin}
    granted = {
        "access-control-allow-origin": origin,
        "access-control-allow-credentials": "true",
        "access-control-expose-headers": "Retry-After",
    }
    too_large = request(f"GET {API} HTTP/1.1", f"Origin: {origin}", "A: b", "C: " + "x" * 40_000)
    for status, response in {
        200: await rest(plain.a, user, headers=headers),
        401: await rest(plain.a, None, headers=headers),
        404: await http(plain.a, "GET", "/nowhere", headers=headers),
        405: await rest(plain.a, user, "DELETE", headers=headers),
        413: await rest(
            plain.a, user, "PATCH", f"/{new_id()}", headers=headers, content=b" " * 10**5
        ),
        431: await ask(plain.a, too_large),
    }.items():
        assert (response.status_code, cors_headers(response)) == (status, granted)
        assert response.headers["Vary"] == "Origin"

    headers["Access-Control-Request-Method"] = "PATCH"
    headers["Access-Control-Request-Headers"] = "content-type,traceparent"
    preflight = await rest(plain.a, None, "OPTIONS", f"/{new_id()}", headers=headers)
    assert preflight.status_code == 204
    assert granted.items() <= cors_headers(preflight).items()
    assert "PATCH" in preflight.headers["Access-Control-Allow-Methods"]
    assert preflight.headers["Access-Control-Allow-Headers"] == "content-type,traceparent"


async def test_no_other_origin_gets_cors_headers_and_none_on_the_operations_port(plain):
    user = plain.login()
    for origin in "", "null", PUBLIC_URL, f"{APP}:8443", f"{APP}.example", "http://app.example.com":
        headers = {"Origin": origin, "Access-Control-Request-Method": "GET"}
        for method in "GET", "OPTIONS":
            response = await rest(plain.a, user, method, headers=headers)
            assert (cors_headers(response), response.headers["Vary"]) == ({}, "Origin")
    response = await http(ops_port(plain.a), "GET", "/actors", headers={"Origin": APP})
    assert (response.status_code, cors_headers(response)) == (200, {})
