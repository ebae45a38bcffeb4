"""Properties of the envelope and hello parsers, with the standard library's JSON as the judge."""

import json
import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bridge.protocol.envelope import readable_id, stamp, stamped_id
from bridge.protocol.frames import Rejected
from bridge.protocol.hello import read_hello
from bridge.protocol.rules import is_message_id
from tests.support.wire import PROFILE, hello

SOURCE = "0a0a0a0a-0000-4000-8000-000000000000"
FIELDS = ("type", "message_id", "source", "target", "routed_at", "method", "reply_to", "payload")

uuids = st.uuids(version=4).map(str).flatmap(lambda u: st.sampled_from([u, u.upper()]))
string_parts = st.sampled_from(
    [r"\ud83d", r"\uDE00", r"\ud7ff", r"\\", r"\\ud83d", r"\/", r"\"", "ud", "é", "🐒", "}", "\x7f"]
)
string_texts = st.lists(string_parts, max_size=6).map(lambda parts: f'"{"".join(parts)}"')
scalar_texts = string_texts | st.sampled_from(["1.10", "-0", "1E400", "9" * 40, "null", "true"])
spaces = st.sampled_from(["", " ", "\r\n\t"])


def object_texts(values):
    members = st.lists(st.tuples(string_texts, spaces, values), max_size=4)
    return members.map(lambda found: "{" + ",".join(f"{k}:{s}{v}{s}" for k, s, v in found) + "}")


value_texts = st.recursive(
    scalar_texts,
    lambda inner: (
        object_texts(inner) | st.lists(inner, max_size=3).map(lambda v: f"[{','.join(v)}]")
    ),
    max_leaves=8,
)
values = value_texts.map(json.loads).filter(lambda value: "Infinity" not in json.dumps(value))


def stamp_one(frame):
    ((target, (stamped,)),) = stamp([frame], SOURCE, 7).items()
    return target, stamped


@st.composite
def envelopes(draw):
    envelope = {"type": draw(st.sampled_from(["event", "request", "response"]))}
    envelope |= {"message_id": draw(uuids), "target": draw(uuids)}
    if envelope["type"] == "response":
        return envelope | {"reply_to": draw(uuids)}
    return envelope | {"method": draw(st.from_regex(r"[a-z][a-z0-9._-]{0,127}", fullmatch=True))}


@st.composite
def damaged(draw, documents):
    """A document with some of its characters replaced."""
    text = json.dumps(draw(documents))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(text)))
        patch = draw(st.text('{}[]",:\\ud8309eE-. \nné', max_size=4))
        text = text[:at] + patch + text[at + draw(st.integers(0, 4)) :]
    return text.encode()


@given(envelopes(), object_texts(value_texts), value_texts, spaces, st.randoms())
def test_stamping_keeps_the_payload_and_nothing_unknown(envelope, payload, extra, space, random):
    members = [f'"{name}":{space}"{value}"' for name, value in envelope.items()]
    members += [f'"payload":{space}{payload}{space}', f'"extra":{extra}']
    random.shuffle(members)
    target, stamped = stamp_one(f"{space}{{{','.join(members)}}}{space}".encode())

    assert target == envelope["target"].lower()
    assert stamped.endswith(f'"payload":{payload}}}'.encode())
    added = {"target": target, "source": SOURCE, "routed_at": 7, "payload": json.loads(payload)}
    assert json.loads(stamped) == envelope | added
    assert stamped_id(stamped) == envelope["message_id"]


@given(envelopes(), st.sampled_from(FIELDS), values)
def test_a_wrong_value_is_blamed_on_its_field(envelope, field, value):
    frame = json.dumps(envelope | {"payload": {}, field: value}).encode()
    try:
        stamp_one(frame)
    except Rejected as rejected:
        assert rejected.problem.message.startswith(f"{field} ")
        assert readable_id(frame) == (None if field == "message_id" else envelope["message_id"])
    else:
        is_unused_null = value is None and field in {"method", "reply_to"} - envelope.keys()
        is_method = field == "method" and re.fullmatch("(ud)+", str(value))
        assert is_unused_null or is_method or (field == "payload" and isinstance(value, dict))


@settings(max_examples=600)
@given(damaged(st.builds(lambda e, v: e | {"payload": {"a": v}}, envelopes(), values)))
def test_whatever_is_forwarded_was_json_and_means_the_same(frame):
    named = readable_id(frame)
    assert named is None or json.loads(frame)["message_id"] == named
    with suppress(Rejected):
        forwarded = json.loads(stamp_one(frame)[1])
        assert forwarded["payload"] == json.loads(frame)["payload"]
        assert (forwarded["source"], forwarded["message_id"]) == (SOURCE, named)


whole = st.builds(
    lambda envelope, target: envelope | {"target": target, "payload": {}},
    envelopes(),
    st.sampled_from([SOURCE, SOURCE.upper(), SOURCE.replace("a", "b")]),
)


@given(st.lists(whole.map(lambda e: json.dumps(e).encode()) | damaged(whole), max_size=4))
def test_frames_fare_together_as_they_would_alone(frames):
    alone = {}
    try:
        for target, stamped in map(stamp_one, frames):
            alone.setdefault(target, []).append(stamped)
    except Rejected:
        with pytest.raises(Rejected):
            stamp(frames, SOURCE, 7)
    else:
        assert stamp(frames, SOURCE, 7) == alone


@given(uuids, st.integers(0, 36), st.characters(max_codepoint=300), st.integers(0, 1))
def test_a_message_id_is_exactly_a_hyphenated_version_4_uuid(text, at, character, cut):
    text = text[:at] + character + text[at + cut :]
    form = "xxxxxxxx-xxxx-4xxx-[89abAB]xxx-xxxxxxxxxxxx".replace("x", "[0-9a-fA-F]")
    assert bool(is_message_id(text)) == bool(re.fullmatch(form, text))


profiles = st.dictionaries(st.sampled_from(list(PROFILE)), values | st.text(), max_size=2)
hellos = st.builds(lambda machine_id, profile: hello(machine_id, **profile), uuids, profiles)


@settings(max_examples=400)
@given(hellos.map(lambda h: json.dumps(h).encode()) | damaged(hellos))
def test_a_hello_is_refused_or_can_be_stored_as_it_was_sent(frame):
    with suppress(Rejected):
        read, sent = read_hello(frame), json.loads(frame)
        assert read.machine_id == sent["machine_id"].lower()
        for name in PROFILE:
            assert getattr(read.profile, name) == sent["profile"][name]
            assert b"\0" not in sent["profile"][name].encode()
