"""Agent messages between a desktop on one instance and a phone on another."""

import asyncio
import json
import secrets
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import redis

from tests.support.deployment import MARKER, UNLIMITED
from tests.support.process import BRIDGE
from tests.support.servers import Redis
from tests.support.wire import MAX_FRAME, Endpoint, eventually, message, new_id, pair, rest


def with_payload(target, payload_text, **fields):
    return json.dumps(message(target, "HOLE", **fields)).replace('"HOLE"', payload_text)


async def test_events_requests_and_responses_cross_in_both_directions(deployment):
    desktop, phone = await pair(deployment)
    for sender, receiver in (desktop, phone), (phone, desktop):
        await sender.reaches(receiver)

        request_id = await sender.send(receiver, type="request", method="task.list")
        request = await receiver.receive()
        assert abs(request.pop("routed_at") - time.time() * 1000) < 10_000
        assert request == {
            "type": "request",
            "message_id": request_id,
            "source": sender.id,
            "target": receiver.id,
            "method": "task.list",
            "payload": {"secret": MARKER},
        }

        answer = {"type": "response", "method": None, "reply_to": request_id}
        response_id = await receiver.send(sender, {}, **answer)
        response = await sender.receive()
        assert isinstance(response.pop("routed_at"), int)
        assert response == {
            "type": "response",
            "message_id": response_id,
            "source": receiver.id,
            "target": sender.id,
            "reply_to": request_id,
            "payload": {},
        }


async def test_a_delivery_is_not_acknowledged(deployment):
    desktop, phone = await pair(deployment)
    await desktop.reaches(phone)
    await phone.reaches(desktop)


@pytest.mark.parametrize(
    "payload",
    [
        '{"n":123456789012345678901234567890,"f":1.10,"e":1E400}',
        '{"b":1,"a":2,"b":3}',
        '{ "spaces" :\t[ 1 ,\r\n 2 ] }',
        r'{"cut":"\ud83d","low":"\uDE00","pair":"\ud83d\ude00","text":"\\ud83d \/"}',
        '{"文字":"办公电脑 🐒"}',
        '{"source":"x","routed_at":1}',
        '{"deep":' + "[" * 499 + "]" * 499 + "}",
    ],
    ids=["numbers", "keys", "spaces", "surrogates", "scripts", "our-names", "500-levels"],
)
async def test_a_payload_arrives_byte_for_byte(deployment, payload):
    desktop, phone = await pair(deployment)
    await desktop.send_frame(with_payload(phone.id, payload))
    await phone.receive()
    assert any(f'"payload":{payload}}}' in text for text in phone.texts)


async def test_unknown_fields_and_unused_nulls_are_dropped(deployment):
    desktop, phone = await pair(deployment)
    await desktop.send(phone, trace={"id": "\ud83d"}, user="admin", reply_to=None)
    fields = {"type", "message_id", "source", "target", "routed_at", "method", "payload"}
    assert (await phone.receive()).keys() == fields


async def test_message_ids_keep_their_case_and_machine_ids_lose_it(deployment):
    user, desktop_id = deployment.login(), new_id()
    desktop = await Endpoint.join(deployment.a, user, desktop_id.upper())
    phone = await Endpoint.join(deployment.b, user)
    await desktop.sees(phone)
    ids = {"message_id": new_id().upper(), "reply_to": new_id().upper()}
    await desktop.send(phone.id.upper(), type="response", method=None, **ids)
    expected = ids | {"source": desktop_id, "target": phone.id}
    assert expected.items() <= (await phone.receive()).items()


async def test_an_endpoint_may_address_itself_and_repeat_an_id(deployment):
    desktop, repeated = await Endpoint.join(deployment.a, deployment.login()), new_id()
    for _ in range(2):
        await desktop.send(desktop, message_id=repeated)
    assert [(await desktop.receive())["message_id"] for _ in range(2)] == [repeated] * 2


async def test_each_senders_messages_keep_their_order(deploy):
    deployment = deploy(**UNLIMITED, log_level="info", queue_messages=10_000)
    user = deployment.login()
    desktop, phone = await pair(deployment, user)
    tablet = await Endpoint.join(deployment.b, user)

    async def stream(sender):
        for n in range(3000):
            await sender.send(phone, {"n": n, "pad": "x" * (70_000 if n % 500 == 0 else n % 90)})

    await asyncio.gather(stream(desktop), stream(tablet))
    arrived = [await phone.receive() for _ in range(6000)]
    for sender in desktop, tablet:
        assert [m["payload"]["n"] for m in arrived if m["source"] == sender.id] == list(range(3000))


async def test_a_new_endpoint_can_be_answered_the_moment_it_speaks(deploy):
    deployment = deploy(**UNLIMITED, log_level="info", queue_messages=10_000)
    user, phone_id = deployment.login(), new_id()
    desktop = await Endpoint.join(deployment.a, user)
    for _ in range(25):
        phone = await Endpoint.greet(deployment.b, user, phone_id)
        await phone.send(desktop)  # Before the welcome, even.
        await desktop.receive()
        answer = await desktop.send(phone)
        assert (await phone.receive())["type"] == "welcome"
        assert (await phone.receive())["message_id"] == answer
        await phone.socket.close()


async def test_messages_sent_just_before_a_close_arrive_even_if_the_sender_returns_at_once(
    deployment,
):
    user, phone_id = deployment.login(), new_id()
    desktop = await Endpoint.join(deployment.a, user)
    sent = []
    for instance in (deployment.b, deployment.a) * 5:
        phone = await Endpoint.join(instance, user, phone_id)
        sent += [await phone.send(desktop) for _ in range(20)]
        await phone.socket.close()
    assert sorted([(await desktop.receive())["message_id"] for _ in sent]) == sorted(sent)


async def test_an_offline_target_is_reported_and_nothing_is_kept_for_it(deployment):
    user = deployment.login()
    desktop, phone = await pair(deployment, user)
    await phone.socket.close()
    await desktop.sees(phone, online=False)
    error = await desktop.error(await desktop.send(phone))
    assert (error["code"], error["retryable"]) == ("target_offline", True)

    phone = await Endpoint.join(deployment.b, user, phone.id)
    await desktop.sees(phone)
    await desktop.reaches(phone)


async def test_unknown_foreign_and_revoked_targets_get_one_answer(deployment):
    user = deployment.login()
    desktop, phone = await pair(deployment, user)
    stranger = await Endpoint.join(deployment.a, deployment.login())
    await rest(deployment.b, user, "POST", f"/{phone.id}/revoke")
    await eventually(lambda: phone.id not in desktop.directory)

    errors = [await desktop.error(await desktop.send(to)) for to in (new_id(), stranger, phone)]
    assert errors[0] == errors[1] == errors[2]
    assert (errors[0]["code"], errors[0]["retryable"]) == ("target_unavailable", False)
    await stranger.reaches(stranger)


async def test_two_users_may_share_a_machine_id_and_never_meet(deployment):
    desktop, phone = await pair(deployment)
    other = await Endpoint.join(deployment.a, deployment.login(), phone.id)
    await desktop.reaches(phone)
    await other.reaches(other)
    await phone.reaches(phone)
    assert other.directory.keys() == {phone.id}


async def test_role_and_team_grant_nothing(cluster):
    team = {"id": new_id()}
    desktop = await Endpoint.join(cluster.a, cluster.login(team=team))
    admin = cluster.login(role="admin", team=team)
    console = await Endpoint.join(cluster.a, admin)
    assert console.directory.keys() == {console.id}
    assert (await console.error(await console.send(desktop)))["code"] == "target_unavailable"
    assert (await rest(cluster.a, admin, "POST", f"/{desktop.id}/revoke")).status_code == 404


async def test_a_frame_that_only_our_fields_push_over_the_limit_is_refused(deployment):
    desktop, phone = await pair(deployment)

    async def send_sized(size):
        frame = message(phone.id, {"pad": ""})
        frame["payload"]["pad"] = "x" * (size - len(json.dumps(frame, separators=",:")))
        await desktop.send_frame(json.dumps(frame, separators=",:"))
        return frame["message_id"]

    await send_sized(1000)
    await phone.receive()
    added = len(phone.texts[-1]) - 1000
    for size in MAX_FRAME, MAX_FRAME - added + 1:
        error = await desktop.error(await send_sized(size))
        assert (error["code"], error["retryable"]) == ("payload_too_large", False)
    assert await send_sized(MAX_FRAME - added) == (await phone.receive())["message_id"]
    assert len(phone.texts[-1]) == MAX_FRAME


def places_that_hold(text, deployment, home):
    """Search everything that an instance can write to. `home` is its only folder."""
    postgres, instances = deployment.postgres, deployment.instances
    dump = [postgres.bin / "pg_dump", postgres.url(deployment.database)]
    postgres.sql("CHECKPOINT")
    with redis.Redis.from_url(deployment.redis.url()) as client:
        slow_log = [entry["command"] for entry in client.slowlog_get(-1)]
        client.save()
    opened = [f for each in instances for f in psutil.Process(each.process.pid).open_files()]
    files = [*home.rglob("*"), *(Path(file.path) for file in opened if file.fd > 2)]

    def read(paths):
        return (path.read_bytes() for path in paths if path.is_file())

    places = {
        "database": [subprocess.run(dump, capture_output=True, check=True).stdout],
        "WAL": read((postgres.folder / "data/pg_wal").iterdir()),
        "Redis values": read([deployment.redis.folder / "dump.rdb"]),
        "slow log": slow_log,
        "files": read(files),
        "log": [(each.stdout() + each.stderr()).encode() for each in instances],
    }
    return {name for name, parts in places.items() if any(text.encode() in p for p in parts)}


async def test_a_five_mebibyte_file_passes_in_one_burst_and_is_stored_nowhere(
    private, own, certificate, tmp_path
):
    # This Redis puts every command in its slow log, and saves values as they are.
    options = "--slowlog-log-slower-than 0 --slowlog-max-len 100000 --rdbcompression no"
    command = "env", f"HOME={tmp_path}", f"TMPDIR={tmp_path}", *BRIDGE
    deployment = private(
        redis=own(Redis(*options.split())), tls=certificate, command=command, cwd=tmp_path
    )
    desktop, phone = await pair(deployment)

    # Random text cannot be compressed, and the needle repeats so that any long excerpt holds it.
    needle = f"needle-{secrets.token_hex(8)}"
    sent = {}
    for _ in range(27):
        chunk = "".join(needle + secrets.token_urlsafe(730) for _ in range(260))
        sent[await desktop.send(phone, {"data": chunk}, method="file.chunk")] = chunk
    arrived = [await phone.receive() for _ in sent]
    assert [(m["message_id"], m["payload"]["data"]) for m in arrived] == list(sent.items())
    await eventually(lambda: len(deployment.records("message", result="delivered")) == len(sent))
    assert places_that_hold(needle, deployment, tmp_path) == set()

    # The search finds the same payload once it is planted. A method's name reaches the debug log.
    deployment.postgres.sql(f"CREATE TABLE planted AS SELECT '{chunk}'", deployment.database)
    deployment.redis.client.rpush("planted", chunk)
    (tmp_path / "planted").write_text(chunk)
    await desktop.send(phone, method=needle)
    await eventually(lambda: deployment.records("message", method=needle))
    everywhere = {"database", "WAL", "Redis values", "slow log", "files", "log"}
    assert places_that_hold(needle, deployment, tmp_path) == everywhere


async def test_debug_records_hold_each_messages_metadata(deployment):
    user = deployment.login()
    desktop, phone = await pair(deployment, user)
    sent = await desktop.send(phone, {"a": 1}, type="request", method="task.list")
    (record,) = await eventually(
        lambda: deployment.records("message", message_id=sent, result="delivered")
    )
    expected = {"user": user.id, "source": desktop.id, "target": phone.id, "type": "request"}
    assert (expected | {"method": "task.list", "size": len('{"a": 1}')}).items() <= record.items()
    assert record["latency_ms"] >= 0
