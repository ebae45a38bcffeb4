"""Rate limits and send queues."""

import asyncio
import time
from itertools import pairwise

import pytest

from tests.support.deployment import UNLIMITED
from tests.support.raw import fill, frame, stalled_pair
from tests.support.wire import Endpoint, eventually, listed, message, pair, rest

SLOW = {
    "endpoint_message_rate": 20,
    "endpoint_byte_rate": "100KiB",
    "user_message_rate": 30,
    "user_byte_rate": "150KiB",
}
SMALL_QUEUES = UNLIMITED | {"queue_messages": 64, "queue_bytes": "1MiB", "log_level": "info"}


async def burst(endpoint, count, size=0):
    """Send to itself. Returns how many arrived, and the errors; each must do one or the other."""
    sent = [await endpoint.send(endpoint, {"pad": "x" * size}) for _ in range(count)]
    answers = [await endpoint.receive() for _ in sent]
    assert sorted(a.get("reply_to") or a["message_id"] for a in answers) == sorted(sent)
    errors = [answer["error"] for answer in answers if answer["type"] == "error"]
    assert all(e["code"] == "rate_limited" and e["retryable"] for e in errors)
    return count - len(errors), errors


class Stopwatch:
    def __init__(self):
        self._started = time.monotonic()

    def allows(self, rate):
        """The most that a limit lets through since the start: the burst and the refill."""
        return rate * (2.1 + time.monotonic() - self._started) + 1


async def test_one_burst_over_the_message_rate_gets_errors_and_no_close(deploy):
    deployment = deploy(**SLOW)
    watch, endpoint = Stopwatch(), await Endpoint.join(deployment.a, deployment.login())
    passed, errors = await burst(endpoint, 300)
    assert 39 <= passed <= watch.allows(20)
    await asyncio.sleep(errors[-1]["retry_after_ms"] / 1000 + 0.1)
    await endpoint.reaches(endpoint)


async def test_bytes_are_limited_too(deploy):
    deployment = deploy(**SLOW)
    watch, endpoint = Stopwatch(), await Endpoint.join(deployment.a, deployment.login())
    passed, _ = await burst(endpoint, 20, size=40 * 1024)
    assert 4 <= passed <= watch.allows(2.5)


async def test_a_frame_larger_than_a_whole_burst_passes_alone(deploy):
    deployment = deploy(**SLOW)
    endpoint = await Endpoint.join(deployment.a, deployment.login())
    assert (await burst(endpoint, 2, size=250_000))[0] == 1


async def test_a_users_endpoints_share_a_limit_that_costs_other_users_nothing(deploy):
    deployment = deploy(**SLOW)
    user = deployment.login()
    watch, endpoints = Stopwatch(), [await Endpoint.join(deployment.a, user) for _ in range(4)]
    assert 59 <= sum([(await burst(each, 35))[0] for each in endpoints]) <= watch.allows(30)
    assert (await burst(await Endpoint.join(deployment.a, deployment.login()), 35))[0] == 35


async def test_invalid_frames_count(deploy):
    deployment = deploy(**SLOW)
    endpoint = await Endpoint.join(deployment.a, deployment.login())
    for _ in range(200):
        await endpoint.send_frame("{")
    codes = {(await endpoint.error(None))["code"] for _ in range(200)}
    assert codes == {"invalid_message", "rate_limited"}


async def test_reconnecting_refills_nothing_even_on_another_instance(deploy):
    deployment = deploy(**SLOW)
    user = deployment.login()
    watch, endpoint, passed = Stopwatch(), await Endpoint.join(deployment.a, user), 0
    for current, following in pairwise([deployment.a, deployment.a, deployment.b, deployment.a]):
        passed += (await burst(endpoint, 60))[0]
        await endpoint.socket.close()
        # Usage is shared at most every 0.1 s. A listing returns only after the instance's earlier
        # calls to Redis, so these two show that the last round has begun and has ended.
        await listed(current, user)
        await asyncio.sleep(0.15)
        await listed(current, user)
        endpoint = await Endpoint.join(following, user, endpoint.id)
    assert passed <= watch.allows(20) + 10


async def test_five_seconds_over_the_limit_close_all_but_those_who_wait_as_told(deploy):
    deployment = deploy(**SLOW)
    rude, polite = [await Endpoint.join(deployment.a, deployment.login()) for _ in range(2)]
    started = time.monotonic()

    async def ignore_errors():
        while rude.is_open:
            await asyncio.gather(*(rude.send(rude) for _ in range(10)), return_exceptions=True)
            await asyncio.sleep(0.05)
        return time.monotonic() - started

    async def wait_as_told():
        while time.monotonic() - started < 7:
            _, errors = await burst(polite, 10)
            await asyncio.sleep(errors[-1]["retry_after_ms"] / 1000 if errors else 0)

    lasted, _ = await asyncio.gather(ignore_errors(), wait_as_told())
    assert await rude.ending() == ("rate_limited", 1008)
    assert lasted >= 5 and polite.is_open


@pytest.mark.parametrize("size", [1000, 200_000], ids=["messages", "bytes"])
async def test_a_full_queue_refuses_by_name_and_drops_nothing(deploy, size):
    deployment = deploy(**SMALL_QUEUES)
    desktop, stalled = await stalled_pair(deployment, deployment.login())
    sent = await fill(desktop, stalled.id, size)
    arrived, refused = [], {}

    async def read():
        while True:
            arrived.append((await stalled.read_json())["message_id"])

    def all_accounted_for():
        refused.update({frame["reply_to"]: frame["error"] for frame in desktop.received()})
        return len(arrived) + len(refused) == len(sent)

    reading = asyncio.create_task(read())
    await eventually(all_accounted_for)
    reading.cancel()
    assert arrived == [id_ for id_ in sent if id_ not in refused]
    assert {(e["code"], e["retryable"]) for e in refused.values()} == {("target_busy", True)}


async def test_errors_and_snapshots_overtake_a_backlog_without_starving_it(deploy):
    deployment = deploy(**UNLIMITED, log_level="info", queue_messages=10_000)
    user = deployment.login()
    desktop, stalled = await stalled_pair(deployment, user)
    await fill(desktop, stalled.id, 100_000)

    for alias in "first", "second", "last":
        await rest(deployment.b, user, "PATCH", f"/{desktop.id}", json={"alias": alias})
    stalled.write(frame(b"{") * 3000 + frame(message(desktop.id, {"done": True})))
    await eventually(lambda: any("payload" in frame for frame in desktop.received()))

    frames = [await stalled.read_json() for _ in range(3000 + 1 + 70)]
    kinds = [frame["type"] for frame in frames]
    (snapshot,) = [frame for frame in frames if frame["type"] == "directory.snapshot"]
    assert snapshot["endpoints"][0]["alias"] == "last"
    first_error, last_error = kinds.index("error"), len(kinds) - kinds[::-1].index("error")
    assert kinds.index("directory.snapshot") < first_error < 40
    assert kinds[first_error:last_error].count("event") >= 5
    assert kinds.count("error") == 3000


async def test_near_the_instances_bound_the_fullest_queue_is_refused_first(private):
    deployment = private(count=1, **UNLIMITED, instance_queue_bytes="4MiB", log_level="info")
    queued = []
    for _ in range(2):
        sender, stalled = await stalled_pair(deployment, deployment.login())
        await fill(sender, stalled.id, 50_000)
        assert (await sender.receive())["error"]["code"] == "target_busy"
        queued.append(deployment.a.metric("bridge_mailbox_bytes") - sum(queued))
    assert queued[0] > queued[1] > 0 and sum(queued) <= 4 << 20
    desktop, phone = await pair(deployment)
    await desktop.reaches(phone)
