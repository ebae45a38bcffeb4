"""The shared connection to Redis gives each call its own reply."""

import asyncio
import random
import time
from contextlib import closing, suppress

import pytest

from bridge.settings import Settings
from bridge.store.errors import StoreUnavailable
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


@pytest.mark.parametrize("connects", [True, False])
async def test_a_connect_that_outlives_a_close_leaves_later_calls_alone(redis, connects):
    server, is_late = redis_server(Settings(redis_url=redis.url()), "redis"), asyncio.Event()
    connect = server.connect

    async def connect_despite_cancellation():
        server.connect = connect
        with suppress(asyncio.CancelledError):
            await asyncio.Future()
        await is_late.wait()
        if not connects:
            raise StoreUnavailable("refused")
        return await connect()

    server.connect = connect_despite_cancellation
    with closing(RedisClient(server)) as client:
        client.send([("PING",)], lambda _: None)
        await asyncio.sleep(0)
        client.close()
        await client.call("PING")
        slow = client.pipeline([("BLPOP", "no such list", 0.2)])
        is_late.set()
        await asyncio.sleep(0.1)
        assert await asyncio.gather(slow, client.call("ECHO", "mine")) == [[None], b"mine"]


async def test_a_server_that_turns_us_away_at_once_is_believed():
    def refuse(_reader, writer):
        writer.write(b"-ERR max number of clients reached\r\n")
        writer.write_eof()
        writers.append(writer)

    writers = []
    async with await asyncio.start_server(refuse, "127.0.0.1", 0) as listener:
        url = f"redis://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        for _ in range(20):
            with (
                closing(RedisClient(redis_server(Settings(redis_url=url), "redis"))) as client,
                pytest.raises(StoreUnavailable, match="too many clients"),
            ):
                await client.call("PING")
        for writer in writers:
            writer.close()
