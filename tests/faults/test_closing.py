"""An endpoint's close is answered only after the errors for its last messages."""

import json

import pytest

from tests.support.deployment import DEFAULT_TIMING, NO_PONG_DEADLINE
from tests.support.raw import CLOSE, TEXT, RawClient, fill, frame, stalled_pair
from tests.support.wire import Endpoint, eventually, message, new_id, open_link


async def send_and_close(client, target_id, size=0):
    """The codes of the errors that name the message, and the code that answers the close."""
    sent = message(target_id, {"pad": "x" * size})
    client.write(frame(sent) + frame((1000).to_bytes(2), CLOSE))
    codes = []
    while (found := await client.read_frame())[0] != CLOSE:
        if found[0] == TEXT and (error := json.loads(found[1])).get("reply_to"):
            assert error["reply_to"] == sent["message_id"]
            codes.append(error["error"]["code"])
    return codes, int.from_bytes(found[1])


async def test_each_kind_of_refusal_comes_before_the_answer(rig):
    deployment = rig(**DEFAULT_TIMING, stall_timeout=600)
    user = deployment.login()
    desktop, stalled = await stalled_pair(deployment, user)
    await fill(desktop, stalled.id, 200_000)
    deployment.redis_link.delay = 0.005

    async def outcome(instance, target_id, size=0):
        return await send_and_close(await RawClient.join(instance, user), target_id, size)

    assert await outcome(deployment.b, desktop.id) == ([], 1000)
    assert await outcome(deployment.a, new_id()) == (["target_unavailable"], 1000)
    for instance in deployment.instances:
        assert await outcome(instance, stalled.id, 250_000) == (["target_busy"], 1000)
    deployment.b.kill()
    codes, close_code = await outcome(deployment.a, stalled.id)
    assert (codes, close_code) in [(["target_unavailable"], 1000), ([], 1013)]


@pytest.mark.parametrize("then_dies", [False, True], ids=["frozen", "killed"])
async def test_a_close_whose_messages_cannot_be_settled_is_answered_with_1013(private, then_dies):
    deployment = private(**NO_PONG_DEADLINE)
    phone = await Endpoint.join(deployment.b, user := deployment.login())
    desktop, laptop = [await RawClient.join(deployment.a, user) for _ in range(2)]
    await open_link(deployment.a, user, phone)
    deployment.b.freeze()
    desktop.write(frame(message(phone.id)))
    await eventually(lambda: deployment.a.metric("bridge_messages_total", result="forwarded") == 2)
    if then_dies:
        deployment.b.kill()
    # The user's other connections have nothing to do with that.
    assert await send_and_close(laptop, desktop.id) == ([], 1000)
    assert await send_and_close(desktop, new_id()) == (["target_unavailable"], 1013)


async def test_a_message_to_a_connection_that_has_since_ended_does_not_hold_up_a_close(private):
    deployment = private(**NO_PONG_DEADLINE)
    phone = await Endpoint.join(deployment.b, user := deployment.login())
    desktop = await RawClient.join(deployment.a, user)
    await open_link(deployment.a, user, phone)
    deployment.b.freeze()
    desktop.write(frame(message(phone.id)))
    await Endpoint.join(deployment.a, user, phone.id)
    assert await send_and_close(desktop, phone.id) == ([], 1000)
