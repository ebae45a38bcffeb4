"""Reconnect storms: all are welcomed, and memory comes back."""

import asyncio
from contextlib import suppress

import pytest

from bridge.server.process import raise_file_limit
from tests.support import raw, wire
from tests.support.deployment import UNLIMITED, User, log_in

MIB = 1 << 20


async def storm(instance, endpoints):
    """All connect together, and all abort once the last is welcomed."""

    async def join(user, machine_id):
        tls = {"ssl": instance.tls, "ssl_handshake_timeout": 100} if instance.tls else {}
        with suppress(OSError, asyncio.IncompleteReadError):
            client = raw.RawClient(
                *await asyncio.open_connection("127.0.0.1", instance.port, **tls)
            )
            client.write(raw.upgrade_request(user.cookie))
            if (status := int((await client.reader.readuntil(b"\r\n\r\n")).split()[1])) != 101:
                return status
            client.write(raw.frame(wire.hello(machine_id)))
            answer = await client.reader.read(100)
            return "welcomed" if b"welcome" in answer else answer
        return "dropped"

    # On a busy machine some are told to try again, as real clients then do.
    async with asyncio.timeout(120):
        while endpoints:
            answers = await asyncio.gather(*(join(*endpoint) for endpoint in endpoints))
            endpoints = [e for e, got in zip(endpoints, answers, strict=True) if got != "welcomed"]
            await asyncio.sleep(bool(endpoints))
    while wire.open_sockets:
        wire.open_sockets.pop().transport.abort()
    await wire.eventually(lambda: instance.metric("bridge_actors", kind="directory") == 0, 60)
    await asyncio.sleep(1.5)  # Memory is given back within a second.
    return instance.resident_bytes()


@pytest.mark.timeout(300)
@pytest.mark.parametrize(("is_tls", "size"), [(False, 2500), (True, 1000)], ids=["ws", "wss"])
async def test_memory_stays_level_after_the_second_storm(private, certificate, is_tls, size):
    raise_file_limit()
    deployment = private(
        count=1, tls=(is_tls and certificate) or None, **UNLIMITED, log_level="info"
    )
    with deployment.sessions.client.pipeline(transaction=False) as redis:
        endpoints = [(log_in(redis, User.new()), wire.new_id()) for _ in range(size)]
        redis.execute()
    resident = [await storm(deployment.a, endpoints) for _ in range(6)]
    assert resident[-1] < max(resident[:2]) + 15 * MIB, [each // MIB for each in resident]
