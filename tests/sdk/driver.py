"""Carries out the steps of a scenario with the Python client. typescript/driver.ts is its twin.

Each line of input is a step, and each line of output is what one step gave or raised.
"""

import asyncio
import json
import sys
from contextlib import aclosing

import msgspec

from bridge.client import Agent, Backoff, Management, RemoteError


def padded(n, size):
    return {"n": n, "pad": "x" * (size or 0)}


def describe(error):
    return vars(error) | {"type": type(error).__name__}


class Actor:
    def __init__(self, step):
        self.access = {"url": step["url"], "cookie": step["cookie"]}
        self.agent = agent = Agent(
            "driver",
            **self.access,
            machine_id=step["machine_id"],
            device_name=step["name"],
            client_version=step.get("client_version"),
            fail_fast=step.get("fail_fast", False),
            backoff=Backoff(first=step["backoff"]),
        )
        self.seen = seen = {"notes": [], "refused": [], "states": [], "items": []}
        seen |= {"hanging": 0, "produced": 0, "finished": 0}
        self.resumed = asyncio.Event()

        @agent.on_request("echo")
        async def echo(request):
            return request.payload

        @agent.on_request("source")
        async def source(request):
            return {"source": request.source, "message_id": request.message_id}

        @agent.on_request("ask.back")
        async def ask_back(request):
            return await agent.request(request.source, "echo", request.payload)

        @agent.on_request("list")
        async def not_an_object(_):
            return [1]

        @agent.on_request("fail")
        async def fail(_):
            raise RemoteError("no_such_task", "it has ended")

        @agent.on_request("crash")
        async def crash(request):
            raise ValueError(request.payload)

        @agent.on_request("hang")
        async def hang(_):
            seen["hanging"] += 1
            await asyncio.Event().wait()

        @agent.on_event("note")
        async def note(event):
            n = event.payload["n"]
            if n % 50 == 0:
                await asyncio.sleep(0.005)  # A later event would overtake this one if it could.
            if n < 0:
                raise ValueError("a bad note")
            seen["notes"].append(n)

        @agent.on_stream("count")
        async def count(request):
            payload = request.payload
            try:
                for n in range(payload["count"]):
                    seen["produced"] += 1
                    yield padded(n, payload.get("size"))
                if payload.get("ending") == "fail":
                    raise RemoteError("disk_full", "no room")
                if payload.get("ending") == "crash":
                    raise ValueError(payload)
                if payload.get("ending") == "hang":
                    await asyncio.Event().wait()
            finally:
                seen["finished"] += 1

    async def start(self, **_):
        await self.agent.__aenter__()

    async def leave(self, **_):
        await self.agent.__aexit__(None, None, None)

    async def close(self, **_):
        return await self.agent.close()

    async def serve(self, **_):
        await self.agent.serve_forever()

    async def resume(self, **_):
        self.resumed.set()

    async def set_cookie(self, cookie, **_):
        self.agent.set_cookie(cookie)

    async def on_refused(self, **_):
        self.agent.on_refused(lambda error: self.seen["refused"].append(error.code))

    async def find(self, name, **_):
        return self.agent.find(name)

    async def manage(self, call, arguments=(), **_):
        async with Management(**self.access) as api:
            return await getattr(api, call)(*arguments)

    async def request(self, to, method, payload=None, timeout=None, message_id=None, **_):
        return await self.agent.request(to, method, payload, timeout=timeout, message_id=message_id)

    async def send(self, to, method, payload=None, message_id=None, **_):
        return await self.agent.send(to, method, payload, message_id=message_id)

    async def requests(self, to, count, size=0, **_):
        calls = (self.agent.request(to, "echo", padded(n, size)) for n in range(count))
        return [response["n"] for response in await asyncio.gather(*calls)]

    async def notes(self, to, count, size=0, **_):
        for n in range(count):
            await self.agent.send(to, "note", padded(n, size))

    async def stream(self, to, method, payload=None, take=None, pause=False, timeout=None, **_):
        self.seen["items"] = items = []
        async with aclosing(self.agent.stream(to, method, payload, timeout=timeout)) as stream:
            async for item in stream:
                items.append(item["n"])
                if len(items) == take:
                    break
                if pause:
                    await self.resumed.wait()
        return items

    async def streams(self, count, **step):
        return await asyncio.gather(*(self.stream(**step) for _ in range(count)))

    async def watch(self, **_):
        async for state in self.agent.changes():
            if self.seen["states"][-1:] != [state]:
                self.seen["states"].append(state)

    async def look(self, **_):
        agent = self.agent
        return self.seen | {
            "state": agent.state,
            "reason": agent.reason and describe(agent.reason),
            "connections": agent.connections,
            "endpoints": {each.device_name: each for each in agent.directory},
            "listed": len(agent.directory),
            "discarded": dict(agent.discarded),
            "refusals": agent.discarded["refused_by_bridge"],
        }


async def perform(actors, step):
    try:
        if step["who"] not in actors:
            actors[step["who"]] = Actor(step)
        outcome = {"gives": await getattr(actors[step["who"]], step["do"])(**step)}
    except Exception as error:
        outcome = {"raises": describe(error)}
    print(json.dumps({"id": step["id"]} | outcome, default=msgspec.to_builtins), flush=True)


async def main():
    actors = {}
    async with asyncio.TaskGroup() as tasks:
        while line := await asyncio.to_thread(sys.stdin.readline):
            tasks.create_task(perform(actors, json.loads(line)))


if __name__ == "__main__":
    asyncio.run(main())
