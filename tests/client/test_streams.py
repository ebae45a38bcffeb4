"""Streams between two agents on two real instances, under the default limits."""

import asyncio
import itertools
import random

import pytest

from bridge.client import NotDelivered, RemoteError, StreamBroken
from bridge.client._internal.streams import side
from tests.client.harness import sees
from tests.support.deployment import MARKER
from tests.support.proxy import Proxy
from tests.support.wire import MAX_FRAME, eventually, new_id

MIB = 1024 * 1024


class Source:
    """Serves `count`, which yields `items` items, or for ever, and then stays `silent` or ends."""

    def __init__(self, agent):
        self.agent, self.yielded, self.started, self.finished = agent, 0, 0, 0
        agent.on_stream("count")(self.count)
        agent.on_request("echo")(self.echo)

    async def echo(self, request):
        return request.raw

    async def count(self, request):
        asked = {"items": None, "size": 0, "silent": False} | request.payload
        self.started += 1
        try:
            for n in itertools.islice(itertools.count(), asked["items"]):
                self.yielded += 1
                yield {"n": n, "text": "x" * asked["size"]}
            if asked["silent"]:
                await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            self.finished += 1


@pytest.fixture
def user(cluster):
    return cluster.login()


@pytest.fixture
async def source(cluster, join, user):
    return Source(await join(cluster.a, user, "desktop"))


@pytest.fixture
def link(cluster, own):
    return own(Proxy(cluster.b.port))


@pytest.fixture
async def phone(cluster, join, user, source, link):
    phone = await join(cluster.b, user, "phone", url=f"https://127.0.0.1:{link.port}")
    await sees(source.agent, phone)
    return phone


async def numbers(stream):
    return [item["n"] async for item in stream]


async def until_broken(stream, already=0):
    got = []
    with pytest.raises(StreamBroken) as broken:
        async for item in stream:
            got.append(item["n"])
    assert got == list(range(already, broken.value.received))
    return broken.value


@pytest.mark.parametrize(("items", "size"), [(0, 0), (1, 0), (10_000, 20), (12, MAX_FRAME - 1100)])
async def test_all_items_arrive_in_order(phone, source, items, size):
    stream = phone.stream("desktop", "count", {"items": items, "size": size})
    assert await numbers(stream) == list(range(items))
    assert source.finished == 1 and not phone.discarded and not source.agent.discarded


async def test_items_of_mixed_sizes_reach_readers_of_mixed_speeds(phone, source):
    def items(seed):
        pick = random.Random(seed)
        return [{"text": "é" * int(2 ** pick.uniform(0, 16.5))} for _ in range(30)]

    @source.agent.on_stream("mixed")
    async def mixed(request):
        for item in items(request.payload["seed"]):
            yield item
            await asyncio.sleep(len(item["text"]) % 3 / 200)

    async def read(seed):
        stream = phone.stream("desktop", "mixed", {"seed": seed})
        return [await asyncio.sleep(seed % 3 / 200, item) async for item in stream]

    assert await asyncio.gather(*map(read, range(12))) == [*map(items, range(12))]


async def test_awkward_items_survive_and_an_agent_can_read_from_itself(source):
    @source.agent.on_stream("*")
    async def awkward(request):
        yield request.payload | {"method": request.method, "from": request.source}
        yield b'{ "f": 1.10 }'
        yield {"agent_error": {"code": "only", "message": "data"}}

    me, payload = source.agent.machine_id, {"cut": "\ud83d", "电": 10**40}
    assert [item async for item in source.agent.stream(me.upper(), "odd", payload)] == [
        payload | {"method": "odd", "from": me},
        {"f": 1.1},
        {"agent_error": {"code": "only", "message": "data"}},
    ]
    assert [raw async for raw in source.agent.stream_raw(me, "odd")][1] == b'{ "f": 1.10 }'


@pytest.mark.parametrize(
    ("last", "code"),
    [
        (RemoteError("no_disk", "it is full \ud83d"), "no_disk"),
        (ValueError(MARKER), "handler_failed"),
        (asyncio.CancelledError(), "handler_failed"),
        ("text", "invalid_response"),
        (b"{}, {}", "invalid_response"),
        ({"text": "x" * MAX_FRAME}, "invalid_response"),
    ],
    ids=range(6),
)
async def test_an_error_comes_after_the_last_item(phone, source, last, code):
    @source.agent.on_stream("fail")
    async def fail(request):
        for n in range(3000):
            yield {"n": n}
        if isinstance(last, BaseException):
            raise last
        yield last

    got = []
    with pytest.raises(RemoteError) as failure:
        async for item in phone.stream("desktop", "fail"):
            got.append(item["n"])
    assert got == list(range(3000))
    assert failure.value.code == code and MARKER not in str(failure.value)


async def test_a_stream_that_cannot_open_says_why(phone):
    with pytest.raises(RemoteError, match="unknown_method"):
        await anext(phone.stream("desktop", "echo"))
    with pytest.raises(NotDelivered, match="target_unavailable"):
        await anext(phone.stream(new_id(), "count"))
    with pytest.raises(NotDelivered, match="method"):
        await anext(phone.stream("desktop", "Count"))
    with pytest.raises(NotDelivered, match="payload"):
        await anext(phone.stream("desktop", "count", [1]))


@pytest.mark.parametrize("asked", [{}, {"items": 1, "silent": True}], ids=["busy", "silent"])
@pytest.mark.parametrize("way", ["break", "raise", "cancel", "close"])
async def test_leaving_the_loop_runs_the_generators_finally(phone, source, way, asked):
    async def read():
        async for _ in phone.stream("desktop", "count", asked):
            if way == "break":
                break
            if way == "raise":
                raise KeyError
            await (phone.close() if way == "close" else asyncio.sleep(0, reading.cancel()))

    reading = asyncio.create_task(read())
    await asyncio.gather(reading, return_exceptions=True)
    await eventually(lambda: source.finished == 1, side.KEEP_ALIVE_SECONDS / 2)


async def test_an_unread_stream_stops_its_producer_and_no_other(phone, source):
    unread = phone.stream("desktop", "count", {"size": 1000})
    await anext(unread)
    assert len(await numbers(phone.stream("desktop", "count", {"items": 3000, "size": 1000})))
    assert source.yielded - 3000 < 1.6 * MIB / 1000
    assert [(await anext(unread))["n"] for _ in range(3000)] == list(range(1, 3001))


async def test_a_frozen_reader_of_many_large_streams_loses_nothing(phone, source, link):
    asked = {"items": 2, "size": 200_000}  # Together, three times what the bridge would queue.
    readers = asyncio.gather(*(numbers(phone.stream("desktop", "count", asked)) for _ in range(64)))
    await eventually(lambda: source.started == 64)
    link.black_hole()
    await asyncio.sleep(1)
    link.heal()
    assert await readers == [[0, 1]] * 64


async def test_a_request_does_not_wait_behind_the_streams_on_a_slow_link(phone, link):
    link.rate, arrived = 400_000, []

    async def read():
        async for item in phone.stream("desktop", "count", {"size": 10_000}):
            arrived.append(item)

    readers = [asyncio.create_task(read()) for _ in range(8)]
    await eventually(lambda: len(arrived) > 60)
    before = len(arrived)
    await phone.request("desktop", "echo")
    assert len(arrived) - before < 150  # The eight windows alone would allow 800.
    for reader in readers:
        reader.cancel()


async def test_a_stuck_event_handler_delays_no_stream(phone, source):
    for agent, peer in (phone, source.agent), (source.agent, phone):

        @agent.on_event("*")
        async def stick(event):
            await asyncio.Event().wait()

        await peer.send(agent.machine_id, "stick")
    assert len(await numbers(phone.stream("desktop", "count", {"items": 5000}))) == 5000


async def test_a_lost_connection_ends_both_sides(phone, source, link):
    stream = phone.stream("desktop", "count")
    await anext(stream)
    link.cut()
    assert (await until_broken(stream, 1)).code == "connection_lost"
    await eventually(lambda: source.finished)


async def test_a_producer_that_closes_is_no_success(phone, source):
    stream = phone.stream("desktop", "count", {"items": 1, "silent": True})
    await anext(stream)
    await source.agent.close()
    assert source.finished == 1
    assert (await until_broken(stream, 1)).code in ("closed", "target_offline")


@pytest.mark.parametrize("replaced", ["desktop", "phone"])
async def test_a_replaced_peer_ends_a_silent_stream(cluster, join, user, phone, source, replaced):
    stream = phone.stream("desktop", "count", {"items": 1, "silent": True})
    await anext(stream)
    await join(cluster.a, user, replaced)
    assert (await until_broken(stream, 1)).received == 1
    await eventually(lambda: source.finished, 2 * side.KEEP_ALIVE_SECONDS)


async def test_a_stream_may_be_silent_for_longer_than_any_timeout(phone, source, monkeypatch):
    monkeypatch.setattr(side, "KEEP_ALIVE_SECONDS", 0.05)
    monkeypatch.setattr(side, "SILENCE_SECONDS", 2)

    @source.agent.on_stream("late")
    async def late(request):
        await asyncio.sleep(2.5)
        yield {"n": 0}

    assert await numbers(phone.stream("desktop", "late", timeout=2)) == [0]


async def test_an_agent_reads_64_streams_at_most(phone):
    streams = [phone.stream("desktop", "count", {"items": 1, "silent": True}) for _ in range(66)]
    await asyncio.gather(*map(anext, streams[:64]))
    with pytest.raises(NotDelivered, match="too_many_streams"):
        await anext(streams[64])
    await streams[0].aclose()
    assert (await anext(streams[65]))["n"] == 0


async def test_closing_gives_up_on_a_reader_that_takes_no_more(phone, source):
    stream = phone.stream("desktop", "count", {"items": 130, "size": 10_000})
    await anext(stream)
    await eventually(lambda: source.finished)
    await source.agent.close(timeout=0.2)
    assert (await until_broken(stream, 1)).received < 130
