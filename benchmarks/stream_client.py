"""A producer or a reader of streams, on the Python client. Its argument says which.

It prints a line once it is connected. Then each line of input is a load in JSON, which it reads as
a stream from the producer, and answers with a line of JSON. It ends when its input does.
"""

import asyncio
import json
import sys
import time

from bridge.client import Agent


async def main(role):
    agent = Agent(role, device_name=role)

    @agent.on_stream("items")
    async def items(request):
        line, gap = "x" * request.payload["size"], request.payload["gap"]
        for _ in range(request.payload["count"]):
            if gap:
                await asyncio.sleep(gap)
            yield {"line": line, "at": time.monotonic()} if gap else {"line": line}

    async with agent:
        print("{}", flush=True)
        while load := await asyncio.to_thread(sys.stdin.readline):
            characters, delays = 0, []
            async for item in agent.stream("producer", "items", json.loads(load)):
                characters += len(item["line"])
                if "at" in item:
                    delays.append(time.monotonic() - item["at"])
            print(json.dumps({"characters": characters, "delays": delays}), flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
