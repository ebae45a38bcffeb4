"""Streams between two Python clients in two processes, under the default limits."""

import asyncio
import statistics
import subprocess
import sys
import time

from benchmarks.agents import running, user_of
from benchmarks.relays import DefaultLimits
from bridge.client import Agent

ROUNDS = 5
# How many items, and the characters in each. The large ones are far more than a burst allows.
LOADS = {"10,000 lines of 60 characters": (10_000, 60), "300 items of 200 kB": (300, 200_000)}


async def streams():
    command = sys.executable, "-m", "benchmarks.streams"
    with DefaultLimits() as relay, user_of(relay) as (_, env), running([*command, "produce"], env):
        for line in subprocess.check_output([*command, "read"], env=env, text=True).splitlines():
            yield line.split("\t")


async def _produce():
    agent = Agent("producer", device_name="producer")

    @agent.on_stream("items")
    async def items(request):
        text = "x" * request.payload["size"]
        for _ in range(request.payload["count"]):
            yield {"line": text}

    @agent.on_stream("clock")
    async def clock(request):
        for _ in range(200):
            await asyncio.sleep(0.02)
            yield {"at": time.monotonic()}

    @agent.on_request("cpu")
    async def cpu(request):
        return {"seconds": time.process_time()}

    async with agent:
        await agent.serve_forever()


async def _read():
    async def clocks():
        producer = await agent.request("producer", "cpu")
        return time.monotonic(), producer["seconds"], time.process_time()

    async with Agent("reader") as agent:
        for name, (count, size) in LOADS.items():
            samples = []
            for _ in range(ROUNDS):
                before = await clocks()
                stream = agent.stream("producer", "items", {"count": count, "size": size})
                assert sum([len(item["line"]) async for item in stream]) == count * size
                samples.append([b - a for a, b in zip(before, await clocks(), strict=True)])
            wall, producer, reader = (
                statistics.median(s) / count for s in zip(*samples, strict=True)
            )
            print(f"{name}\t{1 / wall:,.0f} items a second, {size / wall / 1e6:.1f} MB/s")
            cpu = f"{producer * 1e6:,.1f} µs to produce, {reader * 1e6:,.1f} µs to read"
            print(f"CPU for each of them\t{cpu}")
        delays = [time.monotonic() - item["at"] async for item in agent.stream("producer", "clock")]
        p50, p99 = (statistics.quantiles(delays, n=100)[at] * 1000 for at in (49, 98))
        print(f"A lone item, from its yield to the reader's loop\t{p50:.2f} ms, p99 {p99:.2f} ms")


if __name__ == "__main__":
    asyncio.run({"produce": _produce, "read": _read}[sys.argv[1]]())
