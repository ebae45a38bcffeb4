"""Promise 8 for the memory that users share: send queues, and messages that have partly arrived."""

import asyncio
import time

from bridge.http.transport.parser_pool import RECENT_SECONDS
from tests.support import raw
from tests.support.deployment import NO_PONG_DEADLINE, UNLIMITED
from tests.support.raw import RawClient, fill, frame, stalled_pair
from tests.support.wire import MAX_FRAME, Endpoint, eventually, pair

MIB = 1 << 20
CHUNK = {"pad": "x" * 250_000}


async def settled(sender):
    """Wait until all that the sender has sent to its own instance is routed, with no error."""
    await sender.reaches(sender)


async def next_id(client):
    while "message_id" not in (received := await client.read_json()):
        assert received["type"] == "directory.snapshot", received
    return received["message_id"]


async def test_a_small_message_does_not_wait_behind_another_sources_file(shared):
    deployment = shared(tls=False, count=1, log_level="info")
    desktop, phone = await stalled_pair(deployment, user := deployment.login())
    tablet = await Endpoint.join(deployment.a, user)
    file = [await desktop.send(phone, CHUNK) for _ in range(21)]
    await settled(desktop)
    notes = [await tablet.send(phone) for _ in range(2)]
    await settled(tablet)
    arrived = [await next_id(phone) for _ in file + notes]
    assert [each for each in arrived if each in file] == file
    assert [each for each in arrived if each in notes] == notes
    # The socket's buffers hold a few chunks, which nothing can pass.
    assert arrived.index(notes[-1]) < 10


async def test_a_full_queue_answers_target_busy_and_delivers_what_it_took(shared):
    deployment = shared(tls=False, count=1, log_level="info")
    sender, stalled = await stalled_pair(deployment, deployment.login())
    sent = await fill(sender, stalled.id, 200_000)
    refusal = await sender.receive()
    assert (refusal["error"]["code"], refusal["error"]["retryable"]) == ("target_busy", True)
    taken = sent[: sent.index(refusal["reply_to"])]
    assert len(taken) >= 8 * MIB // 201_000
    assert [await next_id(stalled) for _ in taken] == taken


async def chunks_taken(sender, stalled):
    sent = await fill(sender, stalled.id, 250_000)
    refusal = await sender.receive()
    assert refusal["error"]["code"] == "target_busy"
    return sent.index(refusal["reply_to"])


async def stall_readers(deployment, count):
    """One new queue each second may fill up. These are older, so that our speed does not matter."""
    pairs = [await stalled_pair(deployment, deployment.login()) for _ in range(count)]
    for sender, stalled in pairs:
        for _ in range(4):  # More than the socket's buffers hold.
            await sender.send(stalled, CHUNK)
        await settled(sender)
    await asyncio.sleep(1)
    for each in pairs:
        await chunks_taken(*each)


async def send_to_slow_reader(deployment, chunks):
    """The reader takes one chunk for every two that are sent, so a backlog builds up."""
    sender, reader = await stalled_pair(deployment, deployment.login())
    sent, arrived = [], []
    for n in range(chunks):
        sent.append(await sender.send(reader, CHUNK))
        await settled(sender)
        if n % 2:
            arrived.append(await next_id(reader))
    assert arrived + [await next_id(reader) for _ in sent[len(arrived) :]] == sent


async def test_stalled_readers_leave_room_for_another_users_healthy_reader(private):
    # Together they ask for over twice the budget.
    limits = {"instance_queue_bytes": "128MiB", "stall_timeout": 600} | NO_PONG_DEADLINE
    deployment = private(count=1, **UNLIMITED | limits, log_level="info")
    await stall_readers(deployment, 38)
    assert 64 * MIB < deployment.a.metric("bridge_mailbox_bytes") < 120 * MIB
    await send_to_slow_reader(deployment, 21)

    await asyncio.sleep(1)
    sender, reader = await stalled_pair(deployment, deployment.login())
    burst = [await sender.send(reader, CHUNK) for _ in range(21)]
    await settled(sender)
    assert [await next_id(reader) for _ in burst] == burst

    started = time.monotonic()
    pairs = [await stalled_pair(deployment, deployment.login()) for _ in range(3)]
    whole_queues = sum([await chunks_taken(*each) > 16 for each in pairs])
    assert whole_queues <= 1 + time.monotonic() - started


async def leave_frames_unfinished(deployment, count):
    clients = [await RawClient.join(deployment.a, deployment.login()) for _ in range(count)]
    for client in clients:
        client.write(frame(b"x" * MAX_FRAME, raw.TEXT)[:-1])
    await eventually(lambda: deployment.a.metric("bridge_throttled_connections") > count / 2)
    return clients


async def test_unfinished_frames_stay_within_their_budget_and_give_it_back(private):
    deployment = private(count=1, instance_read_bytes="32MiB", log_level="info", **NO_PONG_DEADLINE)
    instance = deployment.a
    pairs = [await pair(deployment) for _ in range(4)]
    before = instance.resident_bytes()
    clients = await leave_frames_unfinished(deployment, 400)  # 100 MiB of frames.
    await asyncio.sleep(RECENT_SECONDS + 0.3)
    for _ in range(3):
        sent = [await desktop.send(phone, CHUNK) for desktop, phone in pairs]
        assert [(await phone.receive())["message_id"] for _, phone in pairs] == sent
    assert instance.metric("bridge_read_buffer_bytes") <= 32 * MIB
    assert instance.resident_bytes() - before < 60 * MIB

    for client in clients[::2]:
        client.transport.abort()
    for client in clients[1::2]:
        client.write(b"x")
    for client in clients[1::2]:
        assert (await client.read_json())["error"]["code"] == "invalid_message"
    await eventually(lambda: instance.metric("bridge_throttled_connections") == 0)
    await eventually(lambda: instance.metric("bridge_actors", kind="connection") == 8 + 200)
