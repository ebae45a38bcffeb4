"""Running an endpoint command: its own endpoint, and an exit code for each way it can fail."""

import asyncio
import io
import logging
import sqlite3
import sys
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from time import monotonic
from typing import Any

from bridge import cli, client
from bridge.cli import CommandError
from bridge.cli.shared.client_output import presence
from bridge.client import Agent, BridgeError, printable
from bridge.client._internal.access import Access
from bridge.client.agent import CLOSE_TIMEOUT
from bridge.client.identity import client_folder, host_name, unusable_folder

# So many commands of one kind can run at once, and so many endpoints are all that they ever take.
SLOTS = 4

_EXIT_BY_TYPE: dict[type[BridgeError], int] = {
    client.Misconfigured: cli.EXIT_USAGE,
    client.UnknownTarget: cli.EXIT_NO_TARGET,
    client.NotDelivered: cli.EXIT_NOT_DELIVERED,
    client.OutcomeUnknown: cli.EXIT_OUTCOME_UNKNOWN,
    client.RemoteError: cli.EXIT_REMOTE_ERROR,
    client.Unreachable: cli.EXIT_UNREACHABLE,
}
_EXIT_BY_CODE = {
    "invalid_request": cli.EXIT_USAGE,
    "unauthorized": cli.EXIT_LOGIN,
    "forbidden": cli.EXIT_LOGIN,
    "not_found": cli.EXIT_NO_TARGET,
    "not_a_bridge": cli.EXIT_UNREACHABLE,
    "endpoint_revoked": cli.EXIT_ENDPOINT_REFUSED,
    "endpoint_limit_exceeded": cli.EXIT_ENDPOINT_REFUSED,
    "replaced": cli.EXIT_ENDPOINT_REFUSED,
}


class Deadline:
    """The end of a command's `--timeout`."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self._end = seconds, monotonic() + seconds

    @property
    def remaining(self) -> float:
        """Never zero, so that a last step such as the close frame is still attempted."""
        return max(self._end - monotonic(), 0.05)


class _DaemonThreads(ThreadPoolExecutor):
    """A DNS lookup cannot be cancelled, and Python would wait for a pool's thread as it exits."""

    def submit(self, call: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                future.set_result(call(*arguments, **options))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        return future


def _report_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # When a proxy hangs up, websockets 17 reports it properly and then raises this in a callback.
    if not isinstance(context.get("exception"), EOFError):
        loop.default_exception_handler(context)


def run_command(command: Coroutine[Any, Any, None]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("bridge.client").setLevel(logging.ERROR)
    try:
        with asyncio.Runner() as runner:
            runner.get_loop().set_default_executor(_DaemonThreads())
            runner.get_loop().set_exception_handler(_report_loop_error)
            runner.run(command)
        print(end="", flush=True)
    except BridgeError as error:
        status = _EXIT_BY_TYPE.get(type(error)) or _EXIT_BY_CODE.get(error.code, cli.EXIT_FAILURE)
        raise CommandError("\n".join(map(printable, _explain(error))), status) from None
    except BrokenPipeError:
        raise
    except OSError as error:  # The library lets none through, so this is a full disk or the like.
        sys.stdout = None  # Or Python would try again as it exits.
        raise CommandError(f"cannot write the output: {error.strerror}") from None
    return 0


def _explain(error: BridgeError) -> list[str]:
    match error:
        case client.Misconfigured():
            return [error.message]
        case client.UnknownTarget(candidates=[]):
            return [f"{error.message}; see `bridge endpoints list`"]
        case client.UnknownTarget():
            rows = (
                f"  {view.machine_id}  {presence(view):7}  {view.display_name}"
                for view in error.candidates
            )
            return [f"{error.message}; name one by its machine id:", *rows]
        case client.OutcomeUnknown():
            return [f"{error}; its message id was {error.message_id}"]
        case client.NotDelivered():
            return [f"not delivered: {error}"]
        case client.RemoteError():
            return [f"the target answered: {error}"]
    return [str(error)]


@asynccontextmanager
async def connected_agent(deadline: Deadline) -> AsyncIterator[Agent]:
    """The agent of `call` and `send`. Its turn, connecting and closing all count as their time."""
    async with own_agent("cli", deadline.remaining) as agent:
        try:
            async with asyncio.timeout(deadline.remaining):
                await agent.__aenter__()
        except TimeoutError:
            why = f"not connected to the bridge within {deadline.seconds:g} s; nothing was sent"
            raise client.Unreachable(why) from None
        try:
            yield agent
        finally:
            await agent.close(min(deadline.remaining, CLOSE_TIMEOUT))


@asynccontextmanager
async def own_agent(kind: str, wait: float) -> AsyncIterator[Agent]:
    """An agent, not yet entered, whose machine id no other running command has."""
    Access(None, None, None)  # A missing setting is reported before anything is written.
    async with _free_slot(kind, wait) as name:
        agent = Agent(f"bridge-{name}", device_name=f"{name}@{host_name()}", fail_fast=True)
        try:
            yield agent
        except client.Stopped as stopped:
            if stopped.code == "endpoint_revoked":
                stopped.message = (
                    "this command's own endpoint is revoked; "
                    f"run `bridge endpoints restore {agent.machine_id}`"
                )
            raise


@asynccontextmanager
async def _free_slot(kind: str, wait: float) -> AsyncIterator[str]:
    deadline = monotonic() + wait
    while True:
        for name in kind, *(f"{kind}-{number}" for number in range(2, SLOTS + 1)):
            if lock := _try_lock(name):
                with closing(lock):
                    yield name
                return
        if monotonic() >= deadline:
            why = f"{SLOTS} commands like this one are running already; end one of them"
            raise CommandError(why, cli.EXIT_ENDPOINT_REFUSED)
        await asyncio.sleep(0.05)


def _try_lock(name: str) -> sqlite3.Connection | None:
    """SQLite is the standard library's one file lock for every system. It ends with its process."""
    folder = client_folder()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = sqlite3.connect(folder / f"bridge-{name}.lock", timeout=0)
        lock.execute("BEGIN IMMEDIATE")
    except OSError as error:
        raise unusable_folder(folder, error.strerror) from None
    except sqlite3.Error as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
            raise unusable_folder(folder, error) from None
        lock.close()
        return None
    return lock
