"""The shared connection to Redis gives each call its own reply."""

import asyncio
import random
import time
from contextlib import closing

import pytest

from bridge.settings import Settings
from bridge.store.production import redis_server
from bridge.store.redis.client import RedisClient, Refusal


@pytest.mark.parametrize("loop_turns", range(6))
async def test_a_reply_from_before_a_close_never_answers_a_later_call(redis, loop_turns):
    with closing(RedisClient(redis_server(Settings(redis_url=redis.url()), "redis"))) as client:
        await client.call("ECHO", "connected")
        earlier = client.pipeline([("ECHO", "earlier")])
        for _ in range(loop_turns):
            await asyncio.sleep(0)
            time.sleep(0.02)  # A busy event loop, so that the reply is waiting for its next turn.
        client.close()
        assert await client.call("ECHO", "later") == b"later"
        await asyncio.gather(earlier, return_exceptions=True)


async def test_replies_of_any_size_and_refusals_stay_in_step(redis):
    dice = random.Random(1)
    texts = [dice.randbytes(dice.choice([0, 1, 100, 70_000, 900_000])) for _ in range(40)]
    with closing(RedisClient(redis_server(Settings(redis_url=redis.url()), "redis"))) as client:
        calls = [client.pipeline([("ECHO", text), ("ECHO",), ("GET", "none")]) for text in texts]
        calls[0].cancel()
        for text, call in zip(texts[1:], calls[1:], strict=True):
            echo, refusal, nothing = await call
            assert (echo == text, isinstance(refusal, Refusal), nothing) == (True, True, None)
