"""Ways to misuse an instance. Each runs for a given time, and reconnects when it is thrown out."""

import asyncio
import resource
from contextlib import suppress

import psutil

from tests.support import raw, wire
from tests.support.deployment import User
from tests.support.raw import CONTINUATION, PING, RawClient, frame

MEMORY_CAP = 256 << 20


def cap_memory(instance):
    """Past this much heap, the instance's allocations fail. Only Linux can set another's limit."""
    if psutil.LINUX:
        resource.prlimit(instance.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))


async def pour(client, opening, data):
    """Write for ever, and read nothing."""
    block = data * max(1, 200_000 // len(data))
    client.transport.pause_reading()
    client.write(opening)
    while True:
        client.write(block)
        await client.writer.drain()
        await asyncio.sleep(0.001)


def flood(data, opening=b""):
    async def attack(instance, user):
        client = await RawClient.join(instance, user, machine_id=user.id)
        await pour(client, opening, data(client) if callable(data) else data)

    return attack


def http_flood(opening, data):
    async def attack(instance, user):
        head = opening.replace(b"COOKIE", user.headers["Cookie"].encode())
        await pour(await RawClient.dial(instance), head, data)

    return attack


async def dawdle(instance, user):
    """Hundreds of sockets that never finish their request, and some that never say hello."""
    for _ in range(600):
        (await RawClient.dial(instance)).write(raw.upgrade_request(user.cookie)[:-10])
    for _ in range(40):
        await RawClient.open(instance, user)
    await asyncio.Event().wait()


async def fail_logins(instance, _user):
    async def fail():
        client = await RawClient.dial(instance)
        client.write(raw.upgrade_request(User.new().cookie))
        assert await client.status() == 401
        client.transport.abort()

    await asyncio.gather(*(fail() for _ in range(20)))


_PATCH = f"PATCH {wire.API}/{wire.new_id()} HTTP/1.1\r\nCookie: COOKIE\r\n".encode()
_NESTED = b'{"message_id":"%b","payload":{"a":%b}}' % (
    wire.new_id().encode(),
    b"[" * 100_000 + b"]" * 100_000,
)

ABUSES = {
    "messages": flood(lambda client: frame(wire.message(client.id))),
    "large messages": flood(lambda client: frame(wire.message(client.id, {"a": [0] * 80_000}))),
    "invalid messages": flood(frame(b"{")),
    "pings": flood(frame(b"", PING)),
    "empty fragments": flood(frame(b"", CONTINUATION, fin=False), frame(b"", fin=False)),
    "one-byte fragments": flood(
        frame(b" ", fin=False) + frame(b" ", CONTINUATION, fin=False) * 20_000 + frame(b"", 0)
    ),
    "a huge frame's header": flood(b"x" * 1000, raw.header(1 << 40)),
    "100,000 nested arrays": flood(frame(_NESTED)),
    "unfinished requests and hellos": dawdle,
    "an endless cookie": http_flood(f"GET {wire.API} HTTP/1.1\r\nCookie: ".encode(), b"x"),
    "an endless body": http_flood(_PATCH + b"Content-Length: 9999999999\r\n\r\n", b" "),
    "endless tiny chunks": http_flood(
        _PATCH + b"Transfer-Encoding: chunked\r\n\r\n", b"1\r\n \r\n"
    ),
    "pipelined requests": http_flood(b"", b"GET /healthz HTTP/1.1\r\n\r\n"),
    "failed logins": fail_logins,
}


async def abuse(name, instance, user, seconds):
    first = len(wire.open_sockets)
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while True:
                with suppress(ConnectionError, asyncio.IncompleteReadError):
                    await ABUSES[name](instance, user)
    while len(wire.open_sockets) > first:
        wire.open_sockets.pop().transport.abort()
