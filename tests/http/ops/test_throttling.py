"""Throttling is counted under its cause, and the count returns to zero."""

import asyncio
import signal
from contextlib import asynccontextmanager

from tests.support.deployment import UNLIMITED
from tests.support.raw import RawClient, frame, header
from tests.support.suspension import report
from tests.support.wire import Endpoint, eventually, message

TWO_LARGE_MESSAGES = {"instance_read_bytes": "1MiB"}
NONE = {"overload": 0, "credit": 0, "memory": 0}


def throttled(instance):
    return report(instance)["throttled_connections"]


def reasons_for_pauses(instance):
    return {reason for reason, count in report(instance)["read_pauses"].items() if count}


async def begin_large_messages(deployment, count):
    clients = [await RawClient.join(deployment.a, deployment.login()) for _ in range(count)]
    for client in clients:
        client.write(header(200_000) + b" " * 100_000)
    return clients


@asynccontextmanager
async def overload(deployment):
    """Many users send to themselves faster than the instance reads, until the block ends."""
    clients = [await RawClient.join(deployment.a, deployment.login()) for _ in range(100)]

    async def send(client):
        burst = frame(message(client.id)) * 500
        while True:
            client.write(burst)
            await client.writer.drain()
            await asyncio.sleep(0)

    async def read(client):
        while await client.reader.read(1 << 20):
            pass

    tasks = [asyncio.create_task(job(client)) for client in clients for job in (send, read)]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        for client in clients:
            client.transport.abort()
        await asyncio.gather(*tasks, return_exceptions=True)


async def test_overload(private):
    deployment = private(count=1, **UNLIMITED, log_level="info")

    async def is_throttled():
        metric = deployment.a.metric
        return await asyncio.to_thread(metric, "bridge_throttled_connections", reason="overload")

    async with overload(deployment):
        await eventually(is_throttled)
    await eventually(lambda: throttled(deployment.a) == NONE)
    assert reasons_for_pauses(deployment.a) == {"overload"}


async def test_a_wait_for_memory(private):
    deployment = private(count=1, **TWO_LARGE_MESSAGES)
    instance = deployment.a
    clients = await begin_large_messages(deployment, 5)
    await eventually(lambda: throttled(instance)["memory"] >= 3)
    assert reasons_for_pauses(instance) == {"memory"}
    limit = instance.metric("bridge_read_buffer_limit_bytes")
    assert 0 < report(instance)["read_buffer_bytes"] <= limit == 1 << 20

    for client in clients:
        client.transport.abort()
    await eventually(lambda: throttled(instance) == NONE)


async def test_a_wait_for_credit(private):
    deployment = private()
    user = deployment.login()
    target = await Endpoint.join(deployment.b, user)
    sender = await RawClient.join(deployment.a, user)
    deployment.b.process.send_signal(signal.SIGSTOP)
    sender.write(frame(message(target.id, {"pad": "x" * 200_000})) * 10)
    await eventually(lambda: reasons_for_pauses(deployment.a) == {"credit"})
    deployment.b.process.send_signal(signal.SIGCONT)
    await eventually(lambda: throttled(deployment.a) == NONE)
