"""Run a task on the desktop, and follow and control it from a phone.

    python examples/handoff.py desktop -- python examples/countdown.py
    python examples/handoff.py phone desktop

The desktop numbers the task's events from 1, and keeps them all. A phone attaches with the last
number that it has and is sent the rest, so history and live output are one stream. Messages may be
lost around a reconnect, so the phone accepts only the next number. It attaches again after a gap,
a silence, or a change of the connection or the directory.

    request  task.attach   {task, after}  ->  {task}    `task` is null the first time.
    request  user-input    {text}         ->  {}
    request  user-cancel   {}             ->  {}
    event    task-started  {task, seq}
    event    task-running  {task, seq, output}
    event    task-ended    {task, seq, cancelled}
    event    task-error    {task, seq, error}
"""

import argparse
import asyncio
import codecs
import os
import sys
import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress

from bridge.client import (
    Agent,
    BridgeError,
    Message,
    NotDelivered,
    OutcomeUnknown,
    Payload,
    RemoteError,
    State,
    printable,
)

ENDINGS = ("task-ended", "task-error")
PIECE_BYTES = 16 * 1024  # This fits a frame even if every byte needs an escape.
MAX_OUTPUT_BYTES = 64 * 1024 * 1024
QUIET_SECONDS = 5.0


def is_online(agent: Agent, machine_id: str) -> bool:
    peers = (view.machine_id for view in agent.directory if view.online)
    return agent.state is State.ONLINE and machine_id in peers


class Desktop:
    """Runs one command, and streams its journal to every phone that attaches."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._task = str(uuid.uuid4())
        self._journal: list[tuple[str, Payload]] = []
        self._appended = asyncio.Condition()
        self._streams: dict[str, asyncio.Task[None]] = {}
        self._process: asyncio.subprocess.Process | None = None
        self._is_cancelled = False
        agent.on_request("task.attach")(self._attach)
        agent.on_request("user-input")(self._input)
        agent.on_request("user-cancel")(self._cancel)

    async def run(self, command: Sequence[str]) -> None:
        await self._record("task-started")
        try:
            status = await self._run_to_end(command)
        except OSError as error:
            await self._record("task-error", error=error.strerror)
            return
        if status and not self._is_cancelled:
            await self._record("task-error", error=f"exit status {status}")
        else:
            await self._record("task-ended", cancelled=self._is_cancelled)

    async def _run_to_end(self, command: Sequence[str]) -> int:
        pipe, merged = asyncio.subprocess.PIPE, asyncio.subprocess.STDOUT
        process = self._process = await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, stderr=merged
        )
        assert process.stdout
        decode, size = codecs.getincrementaldecoder("utf-8")("replace").decode, 0
        try:
            while piece := await process.stdout.read(PIECE_BYTES):
                if (size := size + len(piece)) > MAX_OUTPUT_BYTES:
                    raise OSError(0, "the output is over 64 MiB")
                await self._record("task-running", output=decode(piece))
            return await process.wait()
        finally:
            self._process = None
            if process.returncode is None:
                process.kill()
                await process.communicate()

    async def _record(self, method: str, **facts: object) -> None:
        self._journal.append((method, {"task": self._task, "seq": len(self._journal) + 1, **facts}))
        async with self._appended:
            self._appended.notify_all()

    async def _attach(self, request: Message) -> Payload:
        after = request.payload.get("after", 0)
        if request.payload.get("task") not in (None, self._task):
            raise RemoteError("unknown_task", "the desktop no longer has that task")
        if type(after) is not int or not 0 <= after <= len(self._journal):
            raise RemoteError("bad_payload", "after must be 0 or a seq that was sent")
        if earlier := self._streams.get(request.source):
            earlier.cancel()
        self._streams[request.source] = asyncio.create_task(self._stream(request.source, after))
        return {"task": self._task}

    async def _stream(self, phone: str, sent: int) -> None:
        def has_unsent() -> bool:
            return sent < len(self._journal)

        with suppress(NotDelivered):  # The phone will ask again for what it lacks.
            while is_online(self._agent, phone):
                async with self._appended:
                    await self._appended.wait_for(has_unsent)
                await self._agent.send(phone, *self._journal[sent])
                sent += 1

    async def _input(self, request: Message) -> None:
        text, stdin = request.payload.get("text"), self._running().stdin
        if not isinstance(text, str):
            raise RemoteError("bad_payload", "text must be a string")
        assert stdin
        stdin.write(f"{text}\n".encode(errors="replace"))
        try:
            await stdin.drain()
        except ConnectionError:
            raise RemoteError("not_reading", "the task takes no more input") from None

    async def _cancel(self, request: Message) -> None:
        self._running().terminate()
        self._is_cancelled = True

    def _running(self) -> asyncio.subprocess.Process:
        if self._process is None or self._process.returncode is not None:
            raise RemoteError("not_running", "the task is not running")
        return self._process


class Phone:
    """Shows each of a desktop's events once and in order, whatever happens to the connections."""

    def __init__(self, agent: Agent, desktop: str, show: Callable[[str, Payload], object]) -> None:
        self._agent, self._desktop, self._show = agent, agent.find(desktop).machine_id, show
        self._task: str | None = None
        self._seq = 0
        self._asked_after = -1
        self._is_over = False
        self._should_attach = asyncio.Event()
        for method in "task-started", "task-running", *ENDINGS:
            agent.on_event(method)(self._on_event)

    async def follow(self) -> None:
        """Returns when the task is over."""
        watcher = asyncio.create_task(self._attach_after_changes())
        try:
            while not self._is_over:
                self._should_attach.clear()
                if is_online(self._agent, self._desktop):
                    # Attaching twice does no harm, so this is a request that may be tried again.
                    with suppress(NotDelivered, OutcomeUnknown):
                        await self._attach()
                elif self._agent.state is State.STOPPED and self._agent.reason:
                    raise self._agent.reason
                await self._wait_for_reason_to_attach()
        finally:
            watcher.cancel()

    async def type(self, text: str) -> None:
        """This is never retried, since the task might then read the line twice."""
        await self._agent.request(self._desktop, "user-input", {"text": text})

    async def cancel(self) -> None:
        await self._agent.request(self._desktop, "user-cancel")

    async def _attach(self) -> None:
        self._asked_after = self._seq
        place = {"task": self._task, "after": self._seq}
        await self._agent.request(self._desktop, "task.attach", place, timeout=QUIET_SECONDS)

    async def _wait_for_reason_to_attach(self) -> None:
        """Silence is a reason too: if the last event was lost, no later one reveals the gap."""
        seq = -1
        while seq != self._seq and not self._should_attach.is_set():
            seq = self._seq
            with suppress(TimeoutError):
                await asyncio.wait_for(self._should_attach.wait(), QUIET_SECONDS)

    async def _attach_after_changes(self) -> None:
        with suppress(BridgeError):  # `follow` raises the reason for stopping.
            async for _ in self._agent.changes():
                self._should_attach.set()
        self._should_attach.set()

    async def _on_event(self, event: Message) -> None:
        task, seq = event.payload["task"], event.payload["seq"]
        if event.source != self._desktop or self._task not in (None, task):
            return
        if seq == self._seq + 1:
            self._task, self._seq = task, seq
            self._show(event.method, event.payload)
            if event.method in ENDINGS:
                self._is_over = True
                self._should_attach.set()
        elif seq > self._seq and self._asked_after != self._seq:
            self._should_attach.set()  # This is a gap that we have not asked about yet.


# The command line.


async def run_desktop(arguments: argparse.Namespace) -> None:
    agent = Agent("example-desktop", device_name=arguments.name)
    desktop = Desktop(agent)
    async with agent:
        print(f"Running as {printable(arguments.name)} ({agent.machine_id})", flush=True)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(desktop.run(arguments.command))
                await agent.serve_forever()  # A phone may attach after the task has ended.
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None


async def run_phone(arguments: argparse.Namespace) -> None:
    loop = asyncio.get_running_loop()

    def show(method: str, event: Payload) -> None:
        if method == "task-running":
            lines = event["output"].replace("\r", "").expandtabs().split("\n")
            text = "\n".join(map(printable, lines))
        else:
            detail = event.get("error") or ("cancelled" if event.get("cancelled") else "")
            text = f"[{printable(f'{method} {detail}'.strip())}]\n"
        try:
            print(text, end="", flush=True)
        except BrokenPipeError:
            os._exit(141)

    async def send_line(line: str) -> None:
        try:
            await (phone.cancel() if line.strip() == "/cancel" else phone.type(line))
        except BridgeError as error:
            print(printable(str(error)), file=sys.stderr)

    def read_keyboard() -> None:
        # With `sys.stdin`, this thread would still hold its lock while Python exits.
        with open(0, errors="replace", closefd=False) as keyboard, suppress(Exception):
            for line in keyboard:
                asyncio.run_coroutine_threadsafe(send_line(line.rstrip("\n")), loop).result()

    async with Agent("example-phone", device_name="phone", fail_fast=True) as agent:
        phone = Phone(agent, arguments.desktop, show)
        threading.Thread(target=read_keyboard, daemon=True).start()
        await phone.follow()


def main() -> None:
    parser = argparse.ArgumentParser(description="Run a task, or follow one from elsewhere.")
    roles = parser.add_subparsers(required=True, metavar="desktop | phone")
    role = roles.add_parser("desktop", help="run a command, and stay until interrupted")
    role.add_argument("--name", default="desktop", help="this endpoint's name (default: desktop)")
    role.add_argument("command", nargs="+", help="after --")
    role.set_defaults(run=run_desktop)
    role = roles.add_parser("phone", help="follow it; a typed line is its input, /cancel ends it")
    role.add_argument("desktop", help="the endpoint that runs the task")
    role.set_defaults(run=run_phone)
    arguments = parser.parse_args()
    try:
        asyncio.run(arguments.run(arguments))
    except BridgeError as error:
        sys.exit(printable(str(error)))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
