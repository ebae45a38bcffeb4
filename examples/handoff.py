"""Run a task on the desktop, and follow and control it from a phone.

    python examples/handoff.py desktop -- python examples/countdown.py
    python examples/handoff.py phone desktop

The desktop keeps all the task's output. If the stream breaks, the phone asks for what it lacks.

    stream   task.follow  {task, after}  ->  {task, output} for each piece, then {task, ending}
    request  task.input   {text}         ->  {}
    request  task.cancel  {}             ->  {}
"""

import argparse
import asyncio
import codecs
import os
import sys
import threading
from asyncio.subprocess import PIPE, STDOUT, Process, create_subprocess_exec
from collections.abc import AsyncIterator
from contextlib import suppress
from uuid import uuid4

from bridge import client
from bridge.client import Agent, BridgeError, Message, Payload, RemoteError, printable

PIECE_BYTES = 16 * 1024  # This fits an item even if every byte needs an escape.
MAX_OUTPUT_BYTES = 64 * 1024 * 1024


class Desktop:
    def __init__(self, agent: Agent) -> None:
        self._task, self._appended = str(uuid4()), asyncio.Condition()
        self._journal: list[Payload] = []
        self._process: Process | None = None
        self._ending = ""  # Why this program ended the task, if it did.
        agent.on_stream("task.follow")(self._follow)
        agent.on_request("task.input")(self._control)
        agent.on_request("task.cancel")(self._control)

    async def run(self, command: list[str]) -> None:
        try:
            process = await create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=STDOUT)
        except OSError as error:
            return await self._record(ending=error.strerror)
        self._process, size = process, 0
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        try:
            while process.stdout and (piece := await process.stdout.read(PIECE_BYTES)):
                if (size := size + len(piece)) > MAX_OUTPUT_BYTES:
                    return await self._record(ending="the output is over 64 MiB")
                await self._record(output=decode(piece))
            status = await process.wait()
            await self._record(ending=self._ending or f"exit status {status}")
        finally:
            if process.returncode is None:
                process.kill()
                await process.communicate()

    async def _record(self, **entry: object) -> None:
        async with self._appended:
            self._journal.append({"task": self._task, **entry})
            self._appended.notify_all()

    async def _follow(self, request: Message) -> AsyncIterator[Payload]:
        task, at = request.payload.get("task", self._task), request.payload.get("after", 0)
        if task != self._task or type(at) is not int or not 0 <= at <= len(self._journal):
            raise RemoteError("unknown_task", "the desktop has no such task, or no such place")
        while at == 0 or "ending" not in self._journal[at - 1]:
            async with self._appended:
                while at == len(self._journal):
                    await self._appended.wait()
            yield self._journal[at]
            at += 1

    async def _control(self, request: Message) -> None:
        if not (self._process and self._process.stdin and self._process.returncode is None):
            raise RemoteError("not_running", "the task is not running")
        if request.method == "task.cancel":
            self._ending = "cancelled"
            return self._process.terminate()
        try:
            self._process.stdin.write(f"{request.payload['text']}\n".encode(errors="replace"))
            await self._process.stdin.drain()
        except ConnectionError:
            raise RemoteError("not_reading", "the task takes no more input") from None


async def follow(agent: Agent, desktop: str) -> AsyncIterator[Payload]:
    """Yield each of the task's entries once and in order, whatever happens to the connections."""
    place: Payload = {"after": 0}
    while True:
        with suppress(client.NotDelivered, client.StreamBroken):
            async for entry in agent.stream(desktop, "task.follow", place):
                place = {"task": entry["task"], "after": place["after"] + 1}
                yield entry
            return
        await asyncio.sleep(0.5)
        await agent.wait_for(lambda: agent.state == "online" and agent.find(desktop).online)


async def run_desktop(arguments: argparse.Namespace) -> None:
    desktop = Desktop(agent := Agent("example-desktop", device_name=arguments.name))
    async with agent:  # It stays after the task has ended, since a phone may come later.
        print(f"Running as {printable(arguments.name)} ({agent.machine_id})", flush=True)
        await asyncio.gather(desktop.run(arguments.command), agent.serve_forever())


async def run_phone(arguments: argparse.Namespace) -> None:
    def read_keyboard(loop: asyncio.AbstractEventLoop) -> None:
        # With `sys.stdin`, this thread would still hold its lock while Python exits.
        with open(0, errors="replace", closefd=False) as keyboard, suppress(Exception):
            for line in keyboard:
                method = "task.cancel" if line.strip() == "/cancel" else "task.input"
                request = agent.request(desktop, method, {"text": line.rstrip("\n")})
                if error := asyncio.run_coroutine_threadsafe(request, loop).exception():
                    os.write(2, f"{printable(str(error))}\n".encode())  # It is never retried.

    async with Agent("example-phone", device_name="phone", fail_fast=True) as agent:
        desktop = agent.find(arguments.desktop).machine_id
        threading.Thread(
            None, read_keyboard, args=[asyncio.get_running_loop()], daemon=True
        ).start()
        async for entry in follow(agent, desktop):
            text = entry["output"] if "output" in entry else f"[{entry['ending']}]\n"
            lines = text.replace("\r", "").expandtabs().split("\n")
            print(*map(printable, lines), sep="\n", end="", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run a task, or follow one from elsewhere.")
    roles = parser.add_subparsers(dest="role", required=True)
    role = roles.add_parser("desktop", help="run a command, and stay until interrupted")
    role.add_argument("--name", default="desktop", help="this endpoint's name (default: desktop)")
    role.add_argument("command", nargs="+", help="after --")
    role = roles.add_parser("phone", help="follow it; a typed line is its input, /cancel ends it")
    role.add_argument("desktop", help="the endpoint that runs the task")
    arguments = parser.parse_args()
    try:
        asyncio.run((run_phone if arguments.role == "phone" else run_desktop)(arguments))
    except BridgeError as error:
        sys.exit(printable(str(error)))
    except BrokenPipeError:
        os._exit(141)
    except KeyboardInterrupt:
        sys.exit(130)
