"""Bulk between instances, under default limits and Redis's default subscriber buffer."""

import asyncio

import pytest

from tests.support.deployment import NO_PONG_DEADLINE
from tests.support.proxy import Proxy
from tests.support.raw import RawClient, frame
from tests.support.servers import Redis
from tests.support.wire import Endpoint, eventually, message, pair

CHUNK = "A" * 250_000
FILE_CHUNKS = 28  # 5 MiB in Base64.
SETTINGS = NO_PONG_DEADLINE | {"log_level": "info"}  # The senders read nothing.


async def bulk_pair(deployment, sending_instance):
    user = deployment.login()
    target = await Endpoint.join(deployment.b, user)
    return await RawClient.join(sending_instance, user), target


async def transfer(sender, target, chunks=FILE_CHUNKS):
    sent = [message(target.id, {"data": CHUNK}) for _ in range(chunks)]
    for each in sent:
        sender.write(frame(each))
    for each in sent:
        assert (await target.receive()).get("message_id") == each["message_id"]
        target.texts.clear()


def assert_undisturbed(deployment):
    for instance in deployment.instances:
        assert instance.metric("bridge_subscription_losses_total") == 0
        assert instance.metric("bridge_messages_total", result="service_unavailable") == 0


def subscriber_buffer(redis):
    return max(int(client["omem"]) for client in redis.client.client_list("pubsub"))


async def test_files_for_an_instance_that_pauses_arrive_whole(private, own):
    deployment = private(redis=own(Redis()), **SETTINGS)
    pairs = [await bulk_pair(deployment, deployment.a) for _ in range(8)]
    transfers = asyncio.gather(*(transfer(*each) for each in pairs))
    await eventually(lambda: pairs[0][1].texts or pairs[0][1].inbox.qsize() or transfers.done())
    deployment.b.freeze()
    await asyncio.sleep(0.3)
    piled_up = subscriber_buffer(deployment.redis)
    deployment.b.thaw()
    await transfers
    assert piled_up < 8 << 20
    assert_undisturbed(deployment)
    assert deployment.a.metric("bridge_credit_waits_total") > 0


@pytest.mark.timeout(300)
async def test_twenty_instances_together_cannot_overflow_the_subscriber_buffer(private, own):
    # Lowered to the soft limit, so that passing it for even a moment drops the subscriber.
    redis = own(Redis("--client-output-buffer-limit", "pubsub 8mb 0 0"))
    deployment = private(redis=redis, **SETTINGS)
    senders = [deployment.a]
    while len(senders) < 20:
        senders += [each.wait_until_started() for each in [deployment.launch() for _ in "12"]]
    pairs = [await bulk_pair(deployment, instance) for instance in senders[:20]]
    before = deployment.b.metric("bridge_subscription_losses_total")

    transfers = asyncio.gather(*(transfer(*each, chunks=12) for each in pairs))
    while not transfers.done():
        deployment.b.freeze()
        await asyncio.sleep(0.3)
        deployment.b.thaw()
        await asyncio.wait([transfers], timeout=0.5)
    await transfers
    assert deployment.b.metric("bridge_subscription_losses_total") == before


async def test_over_a_slow_link_a_file_arrives_whole_and_small_messages_overtake_it(private, own):
    redis = own(Redis())
    deployment = private(redis=redis, count=0, **SETTINGS)
    for link in [own(Proxy(redis.port, rate=6_000_000)) for _ in "ab"]:
        deployment.add_instance(redis_url=redis.url(link.port))
    desktop, phone = await pair(deployment)
    sender, target = await bulk_pair(deployment, deployment.a)

    transferring, round_trips = asyncio.create_task(transfer(sender, target, chunks=60)), 0
    while not transferring.done():
        await desktop.reaches(phone)
        await phone.reaches(desktop)
        round_trips += 1
    await transferring
    assert round_trips >= 3  # Behind the whole transfer there would be time for one.
    assert_undisturbed(deployment)
