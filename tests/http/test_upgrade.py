"""What may open a socket: login sessions, origins, secure transport, and room."""

import asyncio
import json

import pytest

from tests.support import raw
from tests.support.deployment import PUBLIC_URL, User
from tests.support.raw import RawClient
from tests.support.servers import Redis
from tests.support.wire import API, Endpoint, eventually, http, new_id, open_socket, rest, upgrade

LISTED_ORIGINS = " file:// , tauri://localhost,HTTPS://App.Example.com:8443/"


async def status(*arguments, **options):
    return (await upgrade(*arguments, **options)).status_code


async def test_only_a_valid_login_session_is_let_in(deployment):
    user = deployment.login()
    assert await status(deployment.a, user) == 101
    assert await status(deployment.a) == 401
    assert await status(deployment.a, User.new()) == 401
    deployment.logout(user)
    refusal = await upgrade(deployment.a, user)
    assert (refusal.status_code, json.loads(refusal.body)["code"]) == (401, 401)
    await eventually(lambda: deployment.records("endpoint.authentication_failed"))


@pytest.mark.parametrize(
    ("cookie", "expected"),
    [
        ("theme=dark;  monkeycode_ai_session={0} ; other=1", 101),
        ('monkeycode_ai_session="{0}"', 101),
        ("monkeycode_ai_team_session={0}", 401),
        ("monkeycode_ai_session={0}%20", 401),
        ("monkeycode_ai_session=*", 401),
        ("monkeycode_ai_session=", 401),
    ],
)
async def test_the_cookie_is_read_as_monkeycode_reads_it(cluster, cookie, expected):
    headers = {"Cookie": cookie.format(cluster.login().cookie)}
    assert await status(cluster.a, headers=headers) == expected


async def test_half_a_logout_or_a_session_stored_as_blocked_is_refused(cluster):
    redis, first, second = cluster.sessions.client, cluster.login(), cluster.login()
    redis.delete(f"lookup:monkeycode_ai_session:{first.cookie}")
    redis.hdel(f"monkeycode_ai_session:{second.id}", second.cookie)
    for user in first, second, cluster.login(is_blocked=True):
        assert await status(cluster.a, user) == 401


async def test_a_redis_error_is_not_a_logout(cluster):
    user = cluster.login()
    cluster.sessions.client.set(f"monkeycode_ai_session:{user.id}", "not a hash")
    refusal = await upgrade(cluster.a, user)
    assert (refusal.status_code, refusal.headers["Retry-After"]) == (503, "1")


async def test_session_keys_are_never_extended(cluster):
    user, redis = cluster.login(), cluster.sessions.client
    keys = f"lookup:monkeycode_ai_session:{user.cookie}", f"monkeycode_ai_session:{user.id}"
    for key in keys:
        redis.expire(key, 1000)
    before = [(redis.pexpiretime(key), redis.type(key)) for key in keys]
    await Endpoint.join(cluster.a, user)
    assert [(redis.pexpiretime(key), redis.type(key)) for key in keys] == before


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ("", 101),
        (PUBLIC_URL, 101),
        (f"{PUBLIC_URL}:443", 101),
        (PUBLIC_URL.upper(), 101),
        ("file://", 101),
        ("tauri://localhost", 101),
        ("https://app.example.com:8443", 101),
        ("https://app.example.com", 403),
        ("null", 403),
        ("http://monkeycode.example.com", 403),
        (f"{PUBLIC_URL}:444", 403),
        (f"{PUBLIC_URL}.evil.test", 403),
        ("https://evil.test@monkeycode.example.com", 403),
        ("https://[", 403),
    ],
)
async def test_an_origin_must_be_trusted(shared, origin, expected):
    deployment = shared(count=1, allowed_origins=LISTED_ORIGINS)
    user, headers = deployment.login(), {"Origin": origin}
    assert await status(deployment.a, user, headers=headers) == expected
    change = await rest(deployment.a, user, "POST", f"/{new_id()}/revoke", headers=headers)
    assert change.status_code == (404 if expected == 101 else 403)


async def test_dev_trusts_its_own_origin_alone(shared):
    dev = shared("dev")
    assert await status(dev.a, dev.login(), origin=dev.a.url) == 101
    assert await status(dev.a, dev.login(), origin="http://127.0.0.1:1") == 403


async def test_plain_connections_need_a_trusted_proxy_to_vouch_for_them(private):
    deployment = private(count=1, allow_insecure_loopback=False, trusted_proxies="10.9.8.0/24")
    behind_proxy = deployment.add_instance(trusted_proxies="10.0.0.1, 127.0.0.0/8")
    user = deployment.login()
    claims = {"X-Forwarded-Proto": "https", "X-Forwarded-For": "10.9.8.7"}

    assert await status(deployment.a, user, headers=claims) == 403
    assert (await rest(deployment.a, user, headers=claims)).status_code == 403
    for probe in "/healthz", "/readyz":
        assert (await http(deployment.a, "GET", probe)).status_code == 200

    assert await status(behind_proxy, user, headers=claims) == 101
    assert (await rest(behind_proxy, user, headers=claims)).status_code == 200
    assert await status(behind_proxy, user) == 403
    assert await status(behind_proxy, user, headers={"X-Forwarded-Proto": "https, http"}) == 403


async def test_the_development_switch_does_not_cover_clients_of_a_local_proxy(private):
    deployment = private(count=1, trusted_proxies="127.0.0.1")
    user = deployment.login()
    assert await status(deployment.a, user) == 101
    assert await status(deployment.a, user, headers={"X-Forwarded-For": "::1, 192.0.2.1"}) == 403


async def test_a_forwarded_address_may_carry_a_port(private):
    deployment = private(count=1, trusted_proxies="127.0.0.1")
    for address in "192.0.2.1:4711", "[2001:db8::1]:4711", "2001:db8::2":
        assert await status(deployment.a, headers={"X-Forwarded-For": address}) == 403
    await eventually(lambda: len(deployment.records("endpoint.authentication_failed")) == 3)
    clients = [record["client"] for record in deployment.records("endpoint.authentication_failed")]
    assert clients == ["192.0.2.1", "2001:db8::1", "2001:db8::2"]


async def test_no_extension_is_negotiated(deployment):
    socket = await open_socket(deployment.a, deployment.login(), compression="deflate")
    assert "permessage-deflate" in socket.request.headers["Sec-WebSocket-Extensions"]
    assert "Sec-WebSocket-Extensions" not in socket.response.headers


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"Connection": "keep-alive, Upgrade", "Upgrade": "WebSocket"}, 101),
        ({"connection": "keep-alive"}, 101),
        ({"Upgrade": "h2c, websocket"}, 101),
        ({"X_Padding": "x" * 20_000}, 101),
        ({"X_Padding": "x" * 40_000}, 431),
        ({"Sec_WebSocket_Version": "8"}, 400),
        ({"Sec_WebSocket_Key": "short"}, 400),
        ({"Upgrade": "h2c"}, 400),
        ({"Bad Name": "x"}, 400),
    ],
    ids=["list", "two-lines", "offers", "long", "too-long", "version", "key", "h2c", "not-http"],
)
async def test_unusual_requests_get_a_plain_answer(deployment, headers, expected):
    client = await RawClient.dial(deployment.a)
    client.write(raw.upgrade_request(deployment.login().cookie, **headers))
    assert await client.status() == expected


async def test_an_upgrade_that_is_refused_during_its_login_check_stays_refused(private, own):
    sessions = own(Redis())
    deployment = private(count=1, sessions=sessions)
    user, client = deployment.login(), await RawClient.dial(deployment.a)
    sessions.freeze()
    client.write(raw.upgrade_request(user.cookie))
    await asyncio.sleep(0.2)
    client.write(raw.frame(b"too early"))
    assert await client.status() == 400
    sessions.thaw()
    assert await status(deployment.a, user) == 101
    assert deployment.a.metric("bridge_upgrades_total", status="101") == 1


async def test_other_paths_serve_no_socket_and_this_one_nothing_else(deployment):
    user = deployment.login()
    for path in "elsewhere", "", "connect/more":
        assert await status(deployment.a, user, path=path) == 404
    response = await http(deployment.a, "GET", f"{API}/connect", headers=user.headers)
    assert (response.status_code, "upgrade" in response.json()["message"]) == (400, True)


async def test_a_user_who_connects_too_often_must_wait(deploy):
    deployment = deploy(user_connect_rate=0.25)  # A burst of three.
    user = deployment.login()
    for instance in deployment.a, deployment.b, deployment.a:
        assert await status(instance, user) == 101
    for _ in range(3):
        refusal = await upgrade(deployment.b, user)
        assert refusal.status_code == 429
        assert 1 <= int(refusal.headers["Retry-After"]) <= 4
    assert await status(deployment.b, deployment.login()) == 101
    await asyncio.sleep(int(refusal.headers["Retry-After"]))
    assert await status(deployment.b, user) == 101


async def test_a_full_instance_says_to_come_back(private):
    deployment = private(count=1, max_connections=2)
    user = deployment.login()
    first, _ = [await Endpoint.join(deployment.a, user) for _ in range(2)]
    refusal = await upgrade(deployment.a, user)
    assert (refusal.status_code, "Retry-After" in refusal.headers) == (503, True)
    await first.socket.close()

    async def has_room():
        return await status(deployment.a, user) == 101

    await eventually(has_room)
