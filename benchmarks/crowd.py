"""Thousands of cheap endpoints: they say hello, answer pings, and come back as real ones would."""

import asyncio
import random
import time
from collections import Counter

from tests.support import raw, wire
from tests.support.deployment import User, log_in


class Member(asyncio.Protocol):
    def __init__(self, crowd, user, machine_id=None):
        self.crowd, self.user, self.id = crowd, user, machine_id or wire.new_id()
        self._request, self._hello = (
            raw.upgrade_request(user.cookie),
            raw.frame(wire.hello(self.id)),
        )
        self.on_frame = None

    async def connect(self, port):
        """Returns whether the welcome and the first snapshot came."""
        loop = asyncio.get_running_loop()
        self._data, self._is_upgraded, self._joined = b"", False, loop.create_future()
        self.lost, self.close_code = loop.create_future(), 1006
        try:
            await loop.create_connection(lambda: self, "127.0.0.1", port)
        except OSError:
            return False
        return await self._joined

    def connection_made(self, transport):
        self.transport = transport
        transport.write(self._request)

    def data_received(self, data):
        data = self._data + data
        if not self._is_upgraded:
            if not data.startswith(b"HTTP/1.1 101"):
                return self.transport.abort()
            self._is_upgraded, data = True, data.partition(b"\r\n\r\n")[2]
            self.transport.write(self._hello)
        while len(data) >= 2:
            start = {126: 4, 127: 10}.get(data[1], 2)
            end = start + (data[1] if start == 2 else int.from_bytes(data[2:start]))
            if end > len(data):
                break
            self._on_frame(data[0] & 0xF, data[start:end])
            data = data[end:]
        self._data = data
        return None

    def _on_frame(self, opcode, payload):
        if opcode == raw.PING:
            self.transport.write(raw.frame(payload, raw.PONG))
        elif opcode == raw.CLOSE:
            self.close_code = int.from_bytes(payload[:2])
            self.transport.write(raw.frame(payload, raw.CLOSE))
        elif payload.startswith(b'{"type":"directory.snapshot"'):
            if not self._joined.done():
                self._joined.set_result(True)
        elif self.on_frame:
            self.on_frame(payload)

    def connection_lost(self, _error):
        self.crowd.closes[self.close_code] += 1
        self.lost.set_result(None)
        if not self._joined.done():
            self._joined.set_result(False)

    async def exchange(self, frame):
        """Send a frame, and return the seconds until any message comes back."""
        answered, started = asyncio.get_running_loop().create_future(), time.monotonic()
        self.on_frame = answered.set_result
        self.transport.write(frame)
        answer = await asyncio.wait_for(answered, 30)
        assert b'"routed_at"' in answer[:300], answer
        return time.monotonic() - started

    async def move_when_closed(self, port):
        await self.lost
        await self.reconnect(lambda: port)

    async def reconnect(self, choose_port):
        """With the protocol's backoff. Returns the port."""
        wait = 0.5
        while True:
            await asyncio.sleep(wait * random.uniform(0.5, 1.5))
            if await self.connect(port := choose_port()):
                return port
            wait = min(30, 2 * wait)


class Crowd:
    def __init__(self, relay, size, per_user=2):
        self.closes = Counter()
        with relay.deployment.sessions.client.pipeline(transaction=False) as redis:
            ids = [wire.new_id() for _ in range(size // per_user)]
            # Each device has a login of its own.
            self.members = [Member(self, log_in(redis, User.new(id_))) for id_ in ids * per_user]
            redis.execute()
        self.users = [member.user for member in self.members[: len(ids)]]

    async def each(self, action, at_once=100):
        """Returns the seconds that it took for all."""
        waiting, started = iter(self.members), time.monotonic()

        async def work():
            for member in waiting:
                assert await action(member)

        await asyncio.gather(*(work() for _ in range(at_once)))
        return time.monotonic() - started

    def connect(self, port):
        return self.each(lambda member: member.connect(port))

    async def leave(self):
        for member in self.members:
            member.transport.abort()
        await asyncio.sleep(1 + len(self.members) / 3000)


async def round_trips(member, until, pause=0.005):
    """A bystander's messages to itself, one at a time, until a future is done."""
    samples, frame = [], raw.frame(wire.message(member.id))
    while not until.done():
        samples.append(await member.exchange(frame))
        await asyncio.sleep(pause)
    await until
    return samples
