"""The Python client, the commands and the file example, as their users run them."""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks.machine import cpu_seconds, on_server_core
from benchmarks.relays import BridgeRelay, DefaultLimits
from bridge.client import Agent
from tests.support.process import BRIDGE, environment

FILES = sys.executable, Path(__file__).parents[1] / "examples/files.py"
IN_FLIGHT, REQUESTS_EACH = 64, 500


@contextmanager
def user_of(relay):
    """A scratch folder, and the environment of a logged-in user who keeps their ids there."""
    with tempfile.TemporaryDirectory() as folder:
        access = {"url": relay.deployment.a.url, "cookie": relay.new_user().cookie}
        yield Path(folder), environment(**access, client_dir=folder)


@contextmanager
def running(command, env):
    with on_server_core():
        process = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL)
    try:
        time.sleep(2)
        yield process
    finally:
        process.kill()
        process.wait()


def _own_part(name, *arguments):
    return [sys.executable, "-m", "benchmarks.agents", name, *map(str, arguments)]


async def client():
    with (
        BridgeRelay() as relay,
        user_of(relay) as (_, env),
        running(_own_part("echo"), env) as echo,
    ):
        rates = subprocess.check_output(_own_part("call", echo.pid), env=env, text=True).split()
        for role, rate in zip(("sends and awaits", "answers"), rates, strict=True):
            yield f"Pipelined requests that the client {role}", f"{int(rate):,} a CPU second"


async def commands():
    def median_of_five(*command):
        times = []
        for _ in range(5):
            started = time.monotonic()
            subprocess.run(command, env=env, check=True, capture_output=True)
            times.append(time.monotonic() - started)
            (folder / "copy").unlink(missing_ok=True)
            time.sleep(1)  # For the rate limits to refill.
        return f"{statistics.median(times) * 1000:.0f} ms"

    with DefaultLimits() as relay, user_of(relay) as (folder, env):
        (folder / "file").write_bytes(os.urandom(5 << 20))
        share = [*FILES, "share", folder, "--name", "desktop"]
        with running(_own_part("echo"), env), running(share, env):
            for words in ["--help"], ["call", "echo", "ping", "{}"], ["endpoints", "list"]:
                yield f"`bridge {' '.join(words)}`", median_of_five(*BRIDGE, *words)
            fetch = *FILES, "fetch", "desktop", "file", folder / "copy"
            yield "The file example fetching 5 MiB, start-up included", median_of_five(*fetch)


async def _echo():
    agent = Agent("echo", device_name="echo")

    @agent.on_request("*")
    async def answer(request):
        return request.payload

    async with agent:
        await agent.serve_forever()


async def _call(echo_pid):
    async def keep_asking():
        for _ in range(REQUESTS_EACH):
            assert await agent.request(target, "task.output", payload) == payload

    async with Agent("caller") as agent:
        target, payload, costs = agent.find("echo"), {"data": "x" * 190}, []
        for _ in range(5):
            before = time.process_time(), cpu_seconds([int(echo_pid)])
            await asyncio.gather(*(keep_asking() for _ in range(IN_FLIGHT)))
            costs.append(
                (time.process_time() - before[0], cpu_seconds([int(echo_pid)]) - before[1])
            )
    for side in zip(*costs, strict=True):
        print(round(IN_FLIGHT * REQUESTS_EACH / statistics.median(side)))


if __name__ == "__main__":
    asyncio.run({"echo": _echo, "call": _call}[sys.argv[1]](*sys.argv[2:]))
