"""Ways to misuse an instance.

Each has two forms. `run` goes as fast as it can and reads nothing. `answers` goes slowly enough to
read the replies, and yields each error code, close code and HTTP status among them.
"""

import asyncio
import json
import re
import resource
from contextlib import contextmanager, suppress

import psutil

from tests.support import raw, wire
from tests.support.deployment import User
from tests.support.raw import CLOSE, CONTINUATION, PING, TEXT, RawClient, frame

MEMORY_CAP = 256 << 20


def cap_memory(instance):
    """Past this much heap, the instance's allocations fail. Only Linux can set another's limit."""
    if psutil.LINUX:
        resource.prlimit(instance.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))


async def keep_writing(client, block, pause):
    with suppress(ConnectionError):
        while True:
            client.write(block)
            await client.writer.drain()
            await asyncio.sleep(pause)


@contextmanager
def writing(client, block, pause=0.05):
    task = asyncio.create_task(keep_writing(client, block, pause))
    try:
        yield
    finally:
        task.cancel()


class FrameFlood:
    """Sends `opening` once and `data` for ever. `data` may be a function of the machine id."""

    def __init__(self, data, opening=b""):
        self.data, self.opening = data, opening

    async def start(self, instance, user):
        client = await RawClient.join(instance, user, machine_id=user.id)
        client.write(self.opening)
        return client, self.data(client.id) if callable(self.data) else self.data

    async def run(self, instance, user):
        client, data = await self.start(instance, user)
        client.transport.pause_reading()
        await keep_writing(client, data * max(1, 200_000 // len(data)), 0.001)

    async def answers(self, instance, user):
        client, data = await self.start(instance, user)
        with writing(client, data * min(200, 2_000_000 // len(data))):
            while (found := await client.read_frame())[0] != CLOSE:
                if found[0] == TEXT and found[1].startswith(b'{"type":"error"'):
                    code = json.loads(found[1])["error"]["code"]
                    if code != "target_busy":  # That only says that we fell behind in reading.
                        yield code
        yield int.from_bytes(found[1][:2])


class HttpFlood(FrameFlood):
    async def start(self, instance, user):
        client = await RawClient.dial(instance)
        client.write(self.opening.replace(b"COOKIE", user.headers["Cookie"].encode()))
        return client, self.data

    async def answers(self, instance, user):
        client, data = await self.start(instance, user)
        with writing(client, data * (20_000 // len(data))):
            while line := await client.reader.readline():
                if status := re.search(rb"HTTP/1.1 ([45]\d\d)", line):
                    yield int(status[1])


class Unfinished:
    """Hundreds of sockets that never finish their request, and some that never say hello."""

    async def begin_request(self, instance, user):
        client = await RawClient.dial(instance)
        client.write(raw.upgrade_request(user.cookie)[:-10])
        return client

    async def run(self, instance, user):
        for _ in range(600):
            await self.begin_request(instance, user)
        for _ in range(40):
            await RawClient.open(instance, user)
        await asyncio.Event().wait()

    async def answers(self, instance, user):
        request = await self.begin_request(instance, user)
        yield await (await RawClient.open(instance, user)).close_code()
        yield await request.reader.read() or "dropped"


class FailedLogins:
    async def fail(self, instance):
        client = await RawClient.dial(instance)
        client.write(raw.upgrade_request(User.new().cookie))
        status = await client.status()
        client.transport.abort()
        return status

    async def run(self, instance, _user):
        assert set(await asyncio.gather(*(self.fail(instance) for _ in range(20)))) == {401}

    async def answers(self, instance, _user):
        yield await self.fail(instance)


_PATCH = f"PATCH {wire.API}/{wire.new_id()} HTTP/1.1\r\nCookie: COOKIE\r\n".encode()
_NESTED = b'{"message_id":"%b","payload":{"a":%b}}' % (
    wire.new_id().encode(),
    b"[" * 100_000 + b"]" * 100_000,
)

ABUSES = {
    "messages": FrameFlood(lambda machine: frame(wire.message(machine))),
    "large messages": FrameFlood(lambda machine: frame(wire.message(machine, {"a": [0] * 80_000}))),
    "invalid messages": FrameFlood(frame(b"{")),
    "pings": FrameFlood(frame(b"", PING)),
    "empty fragments": FrameFlood(frame(b"", CONTINUATION, fin=False), frame(b"", fin=False)),
    "one-byte fragments": FrameFlood(
        frame(b" ", fin=False) + frame(b" ", CONTINUATION, fin=False) * 20_000 + frame(b"", 0)
    ),
    "a huge frame's header": FrameFlood(b"x" * 1000, raw.header(1 << 40)),
    "100,000 nested arrays": FrameFlood(frame(_NESTED)),
    "unfinished requests and hellos": Unfinished(),
    "an endless cookie": HttpFlood(b"x", f"GET {wire.API} HTTP/1.1\r\nCookie: ".encode()),
    "an endless body": HttpFlood(b" ", _PATCH + b"Content-Length: 9999999999\r\n\r\n"),
    "endless tiny chunks": HttpFlood(b"1\r\n \r\n", _PATCH + b"Transfer-Encoding: chunked\r\n\r\n"),
    "pipelined requests": HttpFlood(b"GET /healthz HTTP/1.1\r\n\r\n"),
    "failed logins": FailedLogins(),
}


async def abuse(name, instance, user, seconds):
    """Run an abuse for this long, and reconnect whenever the instance ends the connection."""
    first = len(wire.open_sockets)
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    with suppress(ConnectionError, asyncio.IncompleteReadError):
                        await ABUSES[name].run(instance, user)
    finally:
        while len(wire.open_sockets) > first:
            wire.open_sockets.pop().transport.abort()
