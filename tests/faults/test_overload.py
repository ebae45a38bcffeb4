"""Promise 9: past capacity senders wait, and the instance's own delay never counts against them."""

import asyncio
import time
from collections import Counter
from contextlib import asynccontextmanager, contextmanager, suppress

import psutil
import pytest

from bridge.server.process import raise_file_limit
from tests.support import raw
from tests.support.abuse import writing
from tests.support.deployment import NO_PONG_DEADLINE
from tests.support.flood import MARK, Flood
from tests.support.proxy import Proxy
from tests.support.raw import RawClient, frame
from tests.support.wire import API, Endpoint, eventually, hello, message, new_id, pair, rest

FILE_CHUNKS, CHUNK_BYTES = 21, 250_000  # A little over 5 MiB.


@pytest.fixture(autouse=True)
def _many_files():
    raise_file_limit()


async def take_socket(client):
    """A ping that the client has already taken from the socket must be answered first."""
    client.transport.pause_reading()
    client.reader.feed_eof()
    while not client.reader.at_eof():
        opcode, payload = await client.read_frame()
        if opcode == raw.PING:
            client.write(frame(payload, raw.PONG))
    bare = client.transport.get_extra_info("socket").dup()
    client.transport.abort()
    return bare


@asynccontextmanager
async def flooding(deployment, users, rate, seconds):
    """Each user offers `rate` small messages a second. Gives the flood, and the task behind it."""
    with Flood() as flood:
        for _ in range(users):
            user = deployment.login()
            sender = await RawClient.join(deployment.a, user)
            target = await RawClient.join(deployment.b, user)
            await sender.read_json()  # The snapshot that shows the target.
            small = frame(message(target.id, {"pad": "x" * 200 + MARK}))
            flood.add(await take_socket(sender), await take_socket(target), small)
        offering = asyncio.create_task(asyncio.to_thread(flood.offer, rate, seconds))
        try:
            yield flood, offering
        finally:
            await offering


@contextmanager
def stopped(instance):
    instance.freeze()
    try:
        yield
    finally:
        instance.thaw()


async def overload(instance, offering):
    """Let input pile up again and again, which puts even a fast machine past its capacity."""
    process = psutil.Process(instance.process.pid)

    def worked():
        return sum(process.cpu_times()[:2])

    while not offering.done():
        with stopped(instance):
            await asyncio.sleep(0.15)
        enough = worked() + 0.1
        await asyncio.sleep(0.05)
        # A busy machine may not have run it meanwhile, and an instance that never runs is cut off.
        while process.status() == psutil.STATUS_RUNNING and worked() < enough:
            await asyncio.sleep(0.01)


@pytest.mark.parametrize(("users", "rate", "count"), [(100, 450, 2), (300, 50, 1), (100, 500, 1)])
async def test_honest_senders_past_capacity_wait_and_lose_nothing(shared, users, rate, count):
    deployment = shared(tls=False, count=count, log_level="info")
    desktop, phone = await pair(deployment)
    pauses = deployment.a.metric("bridge_read_pauses_total")
    async with flooding(deployment, users, rate, 3) as (flood, offering):
        overloading = asyncio.create_task(overload(deployment.a, offering))
        while not overloading.done():
            await desktop.reaches(phone)
            await asyncio.sleep(0.05)
        assert await asyncio.to_thread(flood.drain, 60)
        assert (flood.closed, flood.errors) == (0, 0)
        assert flood.delivered == flood.sent > users * rate / 4
    assert deployment.a.metric("bridge_read_pauses_total") > pauses
    await eventually(lambda: deployment.a.metric("bridge_throttled_connections") == 0)


async def test_an_abuser_is_closed_while_others_overload_the_instance(shared):
    # The abuser is only refused, and so only closed, if its fair share is above its limit.
    settings = NO_PONG_DEADLINE | {"endpoint_message_rate": 50}
    deployment = shared(tls=False, count=1, log_level="info", **settings)
    abuser = await RawClient.join(deployment.a, deployment.login())
    async with flooding(deployment, 200, 45, 7) as (flood, offering):
        overloading = asyncio.create_task(overload(deployment.a, offering))
        with writing(abuser, frame(message(abuser.id)) * 500, pause=0.1):
            async with asyncio.timeout(60):
                assert await abuser.close_code() == 1008
        await overloading
        assert (flood.closed, flood.errors) == (0, 0)


async def test_a_stalled_instance_gives_senders_the_allowance_of_that_time(private):
    deployment = private(count=1, endpoint_message_rate=50)
    desktop, phone = await pair(deployment)
    with stopped(deployment.a):
        sent = []
        for _ in range(175):  # At the limit, for longer than the burst of two seconds.
            sent.append(await desktop.send(phone))
            await asyncio.sleep(1 / 50)
    await eventually(lambda: desktop.inbox.qsize() + phone.inbox.qsize() == len(sent))
    # After so long a stall, nothing is routed until Redis has answered again.
    assert {each["error"]["code"] for each in desktop.received()} <= {"service_unavailable"}

    for _ in range(1000):
        await desktop.send(phone)
    await eventually(lambda: any("rate_limited" in text for text in desktop.texts))


async def test_a_stall_does_not_count_against_the_hello_or_the_pong_deadline(private):
    deployment = private(count=1, hello_timeout=1.5, heartbeat_interval=0.5, heartbeat_timeout=1.5)
    pinged = await RawClient.join(deployment.a, deployment.login())
    opcode, ping = await pinged.read_frame()
    assert opcode == raw.PING
    greeting = await RawClient.open(deployment.a, deployment.login())
    with stopped(deployment.a):
        pinged.write(frame(ping, raw.PONG))
        greeting.write(frame(hello(new_id())))
        await asyncio.sleep(2)
    assert (await greeting.read_json())["type"] == "welcome"
    assert [(await pinged.read_frame())[0] for _ in range(2)] == [raw.PING] * 2


async def send_files(deployment, users):
    """All send at once, across instances. Returns how many files arrived whole."""
    pairs = [await pair(deployment) for _ in range(users)]

    async def transfer(desktop, phone):
        pad = "x" * CHUNK_BYTES
        sent = [await desktop.send(phone, {"pad": pad}) for _ in range(FILE_CHUNKS)]
        await eventually(lambda: phone.inbox.qsize() + desktop.inbox.qsize() >= len(sent), 90)
        assert desktop.received() == []
        return [(each["message_id"], each["payload"]["pad"]) for each in phone.received()] == [
            (message_id, pad) for message_id in sent
        ]

    return sum(await asyncio.gather(*(transfer(*each) for each in pairs)))


async def test_files_sent_at_once_across_instances_arrive_whole(shared):
    assert await send_files(shared(tls=False, count=2, log_level="info"), 20) == 20


async def reconnect(instance, user, patience):
    """Try until welcomed, and give each attempt up after `patience` seconds."""
    machine_id = new_id()
    while True:
        client = RawClient(*await asyncio.open_connection("127.0.0.1", instance.port))
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                client.write(raw.upgrade_request(user.cookie))
                if await client.status() == 101:
                    client.write(frame(hello(machine_id)))
                    if (await client.read_json())["type"] == "welcome":
                        return client
        client.transport.abort()
        await asyncio.sleep(1)


async def test_a_slow_database_serves_no_abandoned_hello_and_welcomes_everyone(
    private, own, postgres
):
    deployment = private(count=0, log_level="info", hello_timeout=600)
    link = own(Proxy(postgres.port))
    instance = deployment.add_instance(database_url=postgres.url(deployment.database, link.port))
    await Endpoint.join(instance, deployment.login())
    leaving = [await RawClient.open(instance, deployment.login()) for _ in range(100)]
    link.black_hole()
    for client in leaving:
        client.write(frame(hello(new_id())))
        client.transport.close()
    await eventually(lambda: instance.metric("bridge_handshakes_total", outcome="abandoned") == 100)
    link.delay = 0.1
    link.heal()
    async with asyncio.timeout(60):  # One statement for each hello would take 120 seconds.
        await asyncio.gather(*(reconnect(instance, deployment.login(), 10) for _ in range(300)))
    await eventually(lambda: len(instance.records("endpoint.registered")) >= 1 + 300)
    assert len(instance.records("endpoint.registered")) == 1 + 300


async def poll(instance, user, connections, seconds):
    """Ignores Retry-After. Counts the answers by status, and by whether they have that header."""
    answers = Counter()
    request = f"GET {API} HTTP/1.1\r\nHost: x\r\nCookie: {user.headers['Cookie']}\r\n\r\n".encode()
    deadline = time.monotonic() + seconds

    async def keep_asking():
        client = await RawClient.dial(instance)
        while True:
            client.write(request)
            status, *lines = (await client.reader.readuntil(b"\r\n\r\n")).decode().splitlines()
            headers = dict(line.lower().split(": ", 1) for line in lines if line)
            await client.reader.readexactly(int(headers["content-length"]))
            answers[int(status.split()[1]), int(headers.get("retry-after", 0)) > 0] += 1
            if time.monotonic() > deadline:
                return

    await asyncio.gather(*(keep_asking() for _ in range(connections)))
    return answers


async def test_a_user_who_polls_too_fast_gets_429_and_others_do_not(shared):
    deployment = shared(tls=False, count=1, log_level="info", user_request_rate=10)
    user, started = deployment.login(), time.monotonic()
    polling = asyncio.create_task(poll(deployment.a, user, 100, 1))
    await eventually(lambda: deployment.a.metric("bridge_rest_rate_limited_total"))
    assert (await rest(deployment.a, deployment.login())).status_code == 200
    answers = await polling
    assert answers.keys() == {(200, False), (429, True)}
    assert 20 <= answers[200, False] <= 21 + 10 * (time.monotonic() - started)
    assert (await rest(deployment.a, user)).status_code == 200
