"""Envelopes that get an error, and frames that get a close."""

import json

import pytest

from tests.support import raw
from tests.support.deployment import MARKER
from tests.support.raw import BINARY, CLOSE, CONTINUATION, PING, PONG, RawClient, frame
from tests.support.wire import MAX_FRAME, Endpoint, hello, message, new_id, pair

ABSENT = object()
RESPONSE = {"type": "response", "method": ABSENT}
BAD_FIELDS = [
    ("type", {"type": MARKER}),
    ("type", {"type": ABSENT}),
    ("type", {"type": "error"}),
    ("target", {"target": ABSENT}),
    ("target", {"target": MARKER}),
    ("target", {"target": new_id().replace("-", "")}),
    ("target", {"target": new_id() + "\n"}),
    *(("method", {"method": bad}) for bad in ("", "Task", "1a", "a b", "a\n", "é", "a" * 129)),
    *(("method", {"method": bad}) for bad in (None, ABSENT, 7, "\ud83d")),
    ("method", {"type": "response", "reply_to": new_id()}),
    ("reply_to", {"reply_to": new_id()}),
    ("reply_to", RESPONSE),
    ("reply_to", RESPONSE | {"reply_to": "00000000-0000-1000-8000-000000000000"}),
    *(("payload", {"payload": bad}) for bad in ([{}], MARKER, "}", 1, None, ABSENT)),
    *(("source", {"source": forged}) for forged in (new_id(), None, "")),
    *(("routed_at", {"routed_at": forged}) for forged in (1, None, 0)),
]


async def test_a_bad_envelope_is_named_by_field_and_the_connection_lives(deployment):
    desktop, phone = await pair(deployment)
    for field, changes in BAD_FIELDS:
        bad = {name: v for name, v in (message(phone.id) | changes).items() if v is not ABSENT}
        await desktop.send_frame(bad)
        error = await desktop.error(reply_to=bad["message_id"])
        assert (error["code"], error["retryable"]) == ("invalid_message", False)
        assert error["message"].startswith(f"{field} ") and MARKER not in error["message"], changes
    await desktop.reaches(phone)


async def test_a_frame_without_a_readable_id_gets_an_error_that_names_none(deployment):
    desktop, phone = await pair(deployment)
    good = json.dumps(message(phone.id))
    bad_ids = (MARKER, 7, None, "00000000-0000-1000-8000-000000000000")
    for bad in [
        *("", "null", "[]", f'"{MARKER}"', good[:-1], good + good, "\ufeff" + good),
        good.replace(f'"{MARKER}"', "NaN"),
        good.replace(MARKER, r"\udZZZ"),
        hello(new_id()),
        *(message(phone.id, message_id=bad_id) for bad_id in bad_ids),
    ]:
        await desktop.send_frame(bad)
        error = await desktop.error(reply_to=None)
        assert error["code"] == "invalid_message" and MARKER not in error["message"]
    await desktop.reaches(phone)


async def test_an_escaped_key_cannot_forge_the_source(deployment):
    desktop, phone = await pair(deployment)
    forged = message(phone.id, source=phone.id)
    await desktop.send_frame(json.dumps(forged).replace('"source"', r'"\u0073ource"'))
    assert (await desktop.error(forged["message_id"]))["message"].startswith("source ")


@pytest.mark.parametrize("sort_keys", [False, True])
async def test_a_hundred_thousand_nested_arrays_are_refused_by_id(deployment, sort_keys):
    desktop, phone = await pair(deployment)
    deep = message(phone.id, {"message_id": new_id(), "deep": "HOLE"})
    text = json.dumps(deep, sort_keys=sort_keys).replace('"HOLE"', "[" * 100_000 + "]" * 100_000)
    await desktop.send_frame(text)
    assert (await desktop.error(deep["message_id"]))["message"].startswith("payload ")
    await desktop.reaches(phone)


async def test_fragments_are_joined_even_inside_a_character_and_around_a_ping(deployment):
    client = await RawClient.join(deployment.a, deployment.login())
    text = json.dumps(message(client.id, {"a": "🐒"}), ensure_ascii=False).encode()
    client.write(frame(text[:-5], fin=False) + frame(b"hi", PING))
    while (answer := await client.read_frame())[0] == PING:  # A heartbeat may fall due just now.
        pass
    assert answer == (PONG, b"hi")
    client.write(frame(b"", CONTINUATION, fin=False) + frame(text[-5:], CONTINUATION))
    assert (await client.read_json())["payload"] == {"a": "🐒"}


HALF = b" " * (MAX_FRAME // 2)
FATAL = {
    "binary": (frame(b"{}", BINARY), 1003),
    "not-utf-8": (frame(b'{"a":"\xff"}'), 1007),
    "encoded-surrogate": (frame(b'"\xed\xa0', fin=False) + frame(b'\xbd"', CONTINUATION), 1007),
    "oversized": (frame(b" " * (MAX_FRAME + 1)), 1009),
    "far-oversized": (frame(b" " * 8_000_000), 1009),
    "huge-header": (raw.header(1 << 60), 1009),
    "oversized-in-fragments": (frame(HALF, fin=False) + frame(HALF + b" ", CONTINUATION), 1009),
    "unmasked": (frame(b"{}", masked=False), 1002),
    "reserved-bit": (frame(b"{}", rsv=4), 1002),
    "reserved-opcode": (frame(b"", 3), 1002),
    "stray-continuation": (frame(b"{}", CONTINUATION), 1002),
    "text-inside-fragments": (frame(b"{", fin=False) + frame(b"{}"), 1002),
    "fragmented-ping": (frame(b"", PING, fin=False), 1002),
    "reserved-close-code": (frame((1006).to_bytes(2), CLOSE), 1002),
    "normal-close": (frame((1000).to_bytes(2), CLOSE), 1000),
}


@pytest.mark.parametrize("case", FATAL)
async def test_a_broken_frame_closes_with_its_code_and_nothing_after_it_counts(deployment, case):
    data, code = FATAL[case]
    user = deployment.login()
    desktop = await Endpoint.join(deployment.a, user)
    client = await RawClient.join(deployment.b, user)
    before = message(desktop.id)
    client.write(frame(before) + data + frame(message(desktop.id)))
    assert await client.close_code() == code
    await desktop.sees(client.id, online=False)
    assert (await desktop.receive())["message_id"] == before["message_id"]
    await desktop.reaches(desktop)


async def test_nesting_near_the_parsers_limit_is_routed_or_refused_and_harms_nobody(deployment):
    desktop, phone = await pair(deployment)
    for depth in range(950, 1001):
        deep = message(new_id(), {"deep": "HOLE"})
        await desktop.send_frame(json.dumps(deep).replace('"HOLE"', "[" * depth + "]" * depth))
        error = await desktop.error(deep["message_id"])
        assert error["code"] in ("target_unavailable", "invalid_message")
    await desktop.reaches(phone)
