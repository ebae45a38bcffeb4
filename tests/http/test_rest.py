"""The management API."""

import gzip
from unittest.mock import ANY

import pytest

from tests.support.wire import PROFILE, Endpoint, eventually, http, listed, new_id, pair, rest

CALLS = [("GET", ""), ("PATCH", ""), ("POST", "/revoke"), ("POST", "/restore")]
NEED_INVISIBLE_CHARACTERS = [
    "👩\u200d💻 ❤\ufe0f",
    "🏴\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f",
    "لپ\u200cتاپ",
    "\u200fמחשב (2)\u200f",
    "\u2068Dana\u2069’s phone",
    "അവന്\u200d",
]


def failure(response):
    body = response.json()
    assert body.keys() == {"code", "message", "data"} and body["data"] is None
    return response.status_code, body["code"]


async def test_the_list_holds_online_offline_and_revoked_endpoints(deployment):
    user = deployment.login()
    assert (await rest(deployment.a, user)).json() == {"code": 0, "message": "success", "data": []}
    desktop, phone = await pair(deployment, user)
    tablet = await Endpoint.join(deployment.a, user)
    await phone.socket.close()
    await desktop.sees(phone, online=False)
    await rest(deployment.a, user, "POST", f"/{tablet.id}/revoke")

    views = await listed(deployment.b, user)
    assert [(id_, view["status"], view["online"]) for id_, view in views.items()] == [
        (desktop.id, "active", True),
        (phone.id, "active", False),
        (tablet.id, "revoked", False),
    ]
    extra = {"status", "created_at", "updated_at"}
    assert views[phone.id].keys() == desktop.directory[phone.id].keys() | extra
    assert views[tablet.id]["updated_at"] > views[tablet.id]["created_at"]
    for machine_id, view in views.items():
        shown = await rest(deployment.a, user, "GET", f"/{machine_id.upper()}")
        view["last_seen_at"] = ANY  # It is stored a little later.
        assert shown.json() == {"code": 0, "message": "success", "data": view}
        assert shown.headers["Cache-Control"] == "no-store"


async def test_an_alias_is_trimmed_and_null_or_blank_clears_it(deployment):
    user = deployment.login()
    desktop = await Endpoint.join(deployment.a, user)
    for given, stored in [
        ("  办公电脑\r\n", "办公电脑"),
        (None, None),
        (f" {'🐒' * 128} ", "🐒" * 128),
        (" \u3000 ", None),
        ("<b>'%s\"", "<b>'%s\""),
        ("\u200b\u200d \ufeff\u2060\u00ad\u200f", None),
        *((text, text) for text in NEED_INVISIBLE_CHARACTERS),
        ("\u3164\u2800\ufe0f\U000e0041" * 40, None),
    ]:
        response = await rest(deployment.b, user, "PATCH", f"/{desktop.id}", json={"alias": given})
        view = response.json()["data"]
        assert (view["alias"], view["display_name"]) == (stored, stored or PROFILE["device_name"])
        await desktop.sees(desktop, alias=stored)


async def test_a_bad_body_is_refused_and_changes_nothing(deployment):
    user = deployment.login()
    desktop = await Endpoint.join(deployment.a, user)
    await rest(deployment.a, user, "PATCH", f"/{desktop.id}", json={"alias": "kept"})
    before = await listed(deployment.a, user)

    async def chunks():
        for _ in range(40):
            yield b" " * 1024

    for status, body in [
        *((400, body) for body in (b"", b"{", b"[]", b"{}", b"null", b'{"Alias":"x"}')),
        *((400, b'{"alias":%b}' % v) for v in (b"1", b'"\\u0000"', b'"\\ud83d"', b'"\xff"')),
        (400, b'{"alias":"%b"}' % (b"x" * 129)),
        (400, b'{"x":' + b"[" * 16_000),
        (413, b" " * 20_000),
        (413, chunks()),
    ]:
        response = await rest(deployment.a, user, "PATCH", f"/{desktop.id}", content=body)
        assert failure(response) == (status, status), body
    assert (await listed(deployment.a, user))[desktop.id]["updated_at"] == before[desktop.id][
        "updated_at"
    ]


async def test_a_byte_order_mark_and_any_content_type_are_accepted(cluster):
    user = cluster.login()
    desktop = await Endpoint.join(cluster.a, user)
    for kind in "application/json; charset=utf-8", "application/x-www-form-urlencoded":
        body = f'{{\r\n  "alias": "办公 {kind}"\r\n}}\r\n'.encode("utf-8-sig")
        options = {"content": body, "headers": {"Content-Type": kind}}
        response = await rest(cluster.a, user, "PATCH", f"/{desktop.id}", **options)
        assert response.json()["data"]["alias"] == f"办公 {kind}"


async def test_a_refused_body_names_its_cause(cluster):
    user, text = cluster.login(), '{"alias": "办公"}'

    async def message(body, **headers):
        path = f"/{new_id()}"
        response = await rest(cluster.a, user, "PATCH", path, content=body, headers=headers)
        assert failure(response) == (400, 400)
        return response.json()["message"]

    for body, cause in [
        *((text.encode(name), "UTF-16") for name in ("utf-16", "utf-16-le", "utf-16-be")),
        (text.encode("utf-32"), "UTF-32"),
        (text.encode("gbk"), "not valid UTF-8"),
        (b"", "empty"),
        (b"{alias: x}", "not valid JSON at line 1, column 2"),
        (b'{"name": "x"}', "the field alias"),
        (b'{"alias": 5}', "a string or null"),
        (b'{"alias": "\\ud83d"}', "lone surrogate"),
        (b'{"alias": "%b"}' % (b"x" * 129), "at most 128"),
        *(
            (b'{"alias": "a\\u%04xb"}' % code, "control characters")
            for code in (0, 7, 9, 10, 13, 0x1B, 0x7F, 0x85, 0x9B, 0x2028)
        ),
    ]:
        assert cause in await message(body), body
    compressed = gzip.compress(text.encode())
    assert "compressed" in await message(compressed, **{"Content-Encoding": "gzip"})


async def test_the_revoke_notice_says_how_to_end_a_login(cluster):
    user = cluster.login()
    desktop = await Endpoint.join(cluster.a, user)
    notice = (await rest(cluster.a, user, "POST", f"/{desktop.id}/revoke")).json()["data"]["notice"]
    for words in "login, which stays valid", "log out", "password reset e-mail", "ends no login":
        assert words in notice


@pytest.mark.parametrize(("method", "action"), CALLS)
async def test_unknown_and_foreign_endpoints_look_alike(deployment, method, action):
    foreign, user = await Endpoint.join(deployment.a, deployment.login()), deployment.login()
    responses = [
        await rest(deployment.a, user, method, f"/{machine_id}{action}", json={"alias": "x"})
        for machine_id in (new_id(), foreign.id, "not-a-uuid", "%00%ff")
    ]
    assert {failure(response) for response in responses} == {(404, 10002)}
    assert len({response.text for response in responses}) == 1
    await foreign.reaches(foreign)


@pytest.mark.parametrize(("method", "action"), CALLS)
async def test_every_call_needs_a_login(deployment, method, action):
    assert failure(await rest(deployment.a, None, method, f"/{new_id()}{action}")) == (401, 401)


async def test_changes_obey_the_origin_rule_and_reads_need_not(deployment):
    user, headers = deployment.login(), {"Origin": "https://evil.test"}
    desktop = await Endpoint.join(deployment.a, user)
    for method, action in CALLS[1:]:
        path = f"/{desktop.id}{action}"
        response = await rest(
            deployment.a, user, method, path, headers=headers, json={"alias": "x"}
        )
        assert failure(response) == (403, 403)
    response = await rest(deployment.a, user, headers=headers)
    assert "Access-Control-Allow-Origin" not in response.headers
    assert [(v["alias"], v["status"]) for v in response.json()["data"]] == [(None, "active")]


async def test_other_methods_and_paths_keep_the_shape(deployment):
    user = deployment.login()
    assert failure(await rest(deployment.a, user, "DELETE", f"/{new_id()}")) == (405, 405)
    for path in "/", "/metrics", "/actors", "/schema", "/schema/openapi.json", "/schema/swagger":
        assert failure(await http(deployment.a, "GET", path)) == (404, 10002)


async def test_the_time_of_leaving_is_stored(cluster):
    user = cluster.login()
    desktop, phone = await pair(cluster, user)
    await phone.socket.close()
    await desktop.sees(phone, online=False)
    query = f"SELECT last_seen_at FROM bridge.endpoints WHERE machine_id = '{phone.id}'"
    left_at = str(desktop.directory[phone.id]["last_seen_at"])
    await eventually(lambda: cluster.postgres.sql(query, cluster.database) == left_at)
