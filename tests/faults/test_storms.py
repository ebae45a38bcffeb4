"""Reconnect storms: all are welcomed, and memory comes back."""

import asyncio
from contextlib import suppress

import pytest

from bridge.server.process import raise_file_limit
from tests.support import raw, wire
from tests.support.deployment import NO_PONG_DEADLINE, UNLIMITED, User, log_in

MIB = 1 << 20


async def storm(instance, endpoints):
    """All connect together, and all abort once the last is welcomed."""

    few_at_a_time = asyncio.Semaphore(50)

    async def is_welcomed(user, machine_id):
        tls = {"ssl": instance.tls, "ssl_handshake_timeout": 100} if instance.tls else {}
        with suppress(OSError, asyncio.IncompleteReadError):
            client = raw.RawClient(
                *await asyncio.open_connection("127.0.0.1", instance.port, **tls)
            )
            client.write(raw.upgrade_request(user.cookie))
            if int((await client.reader.readuntil(b"\r\n\r\n")).split()[1]) == 101:
                client.write(raw.frame(wire.hello(machine_id)))
                if b"welcome" in await client.reader.read(100):
                    return True
            client.transport.abort()
        return False

    async def join(endpoint):
        """On a busy machine some are told to try again. Real clients then spread out too."""
        if not await is_welcomed(*endpoint):
            async with few_at_a_time:
                while not await is_welcomed(*endpoint):
                    await asyncio.sleep(0.1)

    async with asyncio.timeout(120):
        await asyncio.gather(*map(join, endpoints))
    while wire.open_sockets:
        wire.open_sockets.pop().transport.abort()
    await wire.eventually(lambda: instance.metric("bridge_actors", kind="directory") == 0, 60)
    await asyncio.sleep(1.5)  # Memory is given back within a second.
    return instance.resident_bytes()


@pytest.mark.timeout(480)
@pytest.mark.parametrize(("is_tls", "size"), [(False, 2500), (True, 1000)], ids=["ws", "wss"])
async def test_memory_stays_level_after_the_second_storm(private, certificate, is_tls, size):
    raise_file_limit()
    # One process plays every client, and must not lose any of them for being slow.
    settings = UNLIMITED | NO_PONG_DEADLINE | {"hello_timeout": 600, "log_level": "info"}
    deployment = private(count=1, tls=(is_tls and certificate) or None, **settings)
    with deployment.sessions.client.pipeline(transaction=False) as redis:
        endpoints = [(log_in(redis, User.new()), wire.new_id()) for _ in range(size)]
        redis.execute()
    resident = [await storm(deployment.a, endpoints) for _ in range(6)]
    most = max(resident[:2]) + 15 * MIB
    with suppress(AssertionError):  # A busy instance gives memory back later.
        await wire.eventually(lambda: deployment.a.resident_bytes() < most)
    assert deployment.a.resident_bytes() < most, [each // MIB for each in resident]
