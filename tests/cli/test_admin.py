"""`bridge admin` and `bridge top --all`, as an SRE with a ticket uses them."""

import asyncio
import json
import signal
import time
from contextlib import ExitStack

import pytest

from bridge.store.admin import ENTRY_SECONDS, HISTORY_RECORDS, MOST_TRACES
from tests.support.deployment import COOKIE_MARKER, MARKER, UNLIMITED
from tests.support.process import Bridge, run_bridge
from tests.support.wire import Endpoint, eventually, new_id, pair, rest

HOSTILE = "phone\x1b[2J\nforged"


async def admin(deployment, *words, status=0, command="admin"):
    done = await asyncio.to_thread(run_bridge, command, *words, **deployment.settings)
    assert done.returncode == status, done.stderr
    output = done.stdout + done.stderr
    assert not any(word in output for word in (MARKER, COOKIE_MARKER, "\x1b", "\nforged"))
    return json.loads(done.stdout) if "--json" in words else output


def name_of(instance):
    return instance.records("bridge.started")[0]["instance"]


def key_of(deployment, ending):
    """In a cluster, the prefix is followed by a partition's tag."""
    (key,) = deployment.redis.client.scan_iter(f"{deployment.prefix}:*{ending}")
    return key


async def tracing(own, deployment, user, *words):
    trace = Bridge("admin", "trace", "--user", user.id, *words, **deployment.settings)
    own(ExitStack()).callback(trace.kill)
    await eventually(lambda: "Tracing on 2 of 2" in trace.stderr(), 60)
    return trace


def traced(trace, **facts):
    records = map(json.loads, trace.stdout().split("\n")[:-1])
    return [record for record in records if facts.items() <= record.items()]


async def test_instances_are_listed_found_by_top_and_drained(private):
    deployment = private(count=1, drain_seconds=1, log_level="info")
    several, single = deployment.add_instance(workers=2), deployment.a
    user = deployment.login()
    desktop, phone = await pair(deployment, user)

    async def listed():
        views = await admin(deployment, "instances", "--json")
        return {v["instance"]: (v["state"], v["connections"], v["workers"]) for v in views}

    async def shows(expected):
        return await listed() == expected

    both = {name_of(single): ("serving", 1, 1), name_of(several): ("serving", 1, 2)}
    await eventually(lambda: shows(both))
    table, top = (
        await admin(deployment, "instances"),
        await admin(deployment, "--all", "--once", command="top"),
    )
    for instance in single, several:
        assert instance.ops_url in table and instance.ops_url.removeprefix("http://") in top

    assert "2 instances" in await admin(deployment, "drain", name_of(single)[:2], status=1)
    assert "no live" in await admin(deployment, "drain", "no such", status=1)
    drained = await admin(deployment, "drain", f" {name_of(several).upper()}", "--json")
    assert drained["state"] == "draining"
    assert (await phone.ending())[1] == 1012
    await eventually(lambda: len(several.records("bridge.draining")) == 2)
    await desktop.reaches(desktop)

    async def history():
        return (await admin(deployment, "user", user.id, "--json"))["history"]

    await eventually(history)
    several.kill()
    await eventually(lambda: shows({name_of(single): ("serving", 1, 1)}), 20)

    # The history still names the instance, as its log does, though it has left the list.
    (close,) = await history()
    assert (close["code"], close["instance"]) == (1012, name_of(several))
    assert close["worker"] is not None


async def test_top_does_not_take_this_hosts_instance_for_one_on_another_hosts_loopback(private):
    deployment = private(count=1, log_level="info")
    await eventually(lambda: admin(deployment, "instances", "--json"))
    redis, key = deployment.redis.client, key_of(deployment, "processes")
    status = json.loads(redis.hvals(key)[0].partition(" ")[2]) | {"instance": "elsewhere-0a1b2c"}
    redis.hset(key, "other", f"{int(time.time() + 600) * 1000} {json.dumps(status)}")

    top = await admin(deployment, "--all", "--once", command="top", status=1)
    assert "elsewhere-0a1b2c  listens only on its own host's loopback" in top
    assert top.count("connections: 0") == 1


async def test_a_user_shows_where_endpoints_are_and_why_they_closed(private):
    deployment, started = private(log_level="info", **UNLIMITED), time.time() * 1000
    user, left = deployment.login(), new_id()
    assert "no endpoints" in await admin(deployment, "user", user.id)
    for _ in range(HISTORY_RECORDS + 2):
        await (await Endpoint.join(deployment.a, user, left)).socket.close()
    desktop = await Endpoint.join(deployment.a, user)
    phone = await Endpoint.join(deployment.b, user, profile={"device_name": HOSTILE})
    revoked = await Endpoint.join(deployment.b, user)
    await rest(deployment.a, user, "POST", f"/{revoked.id}/revoke")
    await (await Endpoint.greet(deployment.b, user, profile={"platform": "darwin"})).ending()

    async def has_the_refusal_and_is_full():
        view = await admin(deployment, "user", f" {user.id.upper()}\n", "--json")
        events = [record["event"] for record in view["history"]]
        return "hello.refused" in events and len(events) >= HISTORY_RECORDS and view

    view = await eventually(has_the_refusal_and_is_full)
    assert {e["machine_id"]: (e["status"], e["instance"]) for e in view["endpoints"]} == {
        left: ("offline", None),
        desktop.id: ("online", name_of(deployment.a)),
        phone.id: ("online", name_of(deployment.b)),
        revoked.id: ("revoked", None),
    }
    assert started - 1000 < view["endpoints"][1]["connected_at"] < time.time() * 1000
    history = view["history"]
    assert len(history) == HISTORY_RECORDS and {r["code"] for r in history} == {1000, 4002, 1008}
    text = await admin(deployment, "user", user.id)
    assert "profile.platform must be one of" in text and "this endpoint is revoked" in text
    assert 0 < deployment.redis.client.ttl(key_of(deployment, f"{user.id}}}:history")) <= 86400
    assert "UUID" in await admin(deployment, "user", "alice", status=2)


async def test_a_trace_follows_one_user_on_all_instances_and_ends_by_itself(private, own):
    deployment = private(log_level="info")
    user, (stranger, strangers_phone) = deployment.login(), await pair(deployment)
    trace = await tracing(own, deployment, user, "--json")
    desktop, phone = await pair(deployment, user)
    await stranger.reaches(strangers_phone)
    asked = await desktop.send(phone, type="request")
    await phone.receive()
    answer = await phone.send(desktop, type="response", method=None, reply_to=asked)
    vanished = await desktop.send(new_id())
    await eventually(lambda: traced(trace, message_id=answer, result="delivered", reply_to=asked))
    phone.abort()

    await eventually(lambda: traced(trace, event="connection.closed", code=1006))
    await eventually(lambda: traced(trace, message_id=vanished, result="target_unavailable"))
    assert {(r["result"], r["instance"]) for r in traced(trace, message_id=asked)} == {
        ("forwarded", name_of(deployment.a)),
        ("delivered", name_of(deployment.b)),
    }
    assert len(traced(trace, event="connection.opened")) == 2
    assert not any(word in trace.stdout() for word in (stranger.id, MARKER, COOKIE_MARKER))

    trace.kill()
    await admin(deployment, "trace", "--user", user.id, "--seconds", "0.5")

    def is_traced():
        statuses = deployment.redis.client.hvals(key_of(deployment, "processes"))
        return any('"traces":[]' not in status for status in statuses)

    await eventually(lambda: not is_traced(), 20)


async def test_a_flood_is_counted_in_a_trace_and_traces_are_limited(private, own):
    deployment = private(log_level="info", **UNLIMITED)
    user = deployment.login()
    trace = await tracing(own, deployment, user, "--json")
    desktop = await Endpoint.join(deployment.a, user)
    for _ in range(5000):
        await desktop.send(desktop)

    def skipped():
        return sum(record["count"] for record in traced(trace, event="skipped"))

    await eventually(lambda: len(traced(trace, event="message")) + skipped() == 5000)
    assert skipped()

    await asyncio.gather(*(tracing(own, deployment, user) for _ in range(MOST_TRACES - 1)))
    assert "the limit" in await admin(deployment, "trace", "--user", user.id, status=1)


async def test_a_trace_that_has_lapsed_fails_and_so_hides_no_gap(private, own):
    deployment = private(log_level="info")
    trace = await tracing(own, deployment, deployment.login())
    trace.process.send_signal(signal.SIGSTOP)
    await asyncio.sleep(ENTRY_SECONDS + 0.1)
    trace.process.send_signal(signal.SIGCONT)
    assert await asyncio.to_thread(trace.process.wait, 20) == 1
    # If it was stopped during a call to Redis, that call's timeout is noticed first.
    assert "lapsed" in trace.stderr() or "BRIDGE_REDIS_URL" in trace.stderr()


@pytest.mark.parametrize(
    "words", [["instances"], ["user", new_id()], ["trace", "--user", new_id()]]
)
def test_a_store_that_is_down_is_named(words):
    urls = {"redis_url": "redis://127.0.0.1:1", "database_url": "postgresql://127.0.0.1:1/x"}
    done = run_bridge("admin", *words, **urls)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "BRIDGE_" in line
