"""Runs an endpoint command: gives it an endpoint of its own, and turns errors into exit codes."""

import asyncio
import io
import logging
import sys
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from time import monotonic
from typing import Any

import filelock

from bridge import cli, client
from bridge.cli import CommandError
from bridge.cli.shared.client_output import presence
from bridge.client import Agent, BridgeError, printable
from bridge.client.agent import CLOSE_TIMEOUT
from bridge.client.identity import client_folder, host_name, unusable_folder

# This many commands of one kind can run at once. Each slot has a lock file and a machine id.
SLOTS = 4

_EXIT_BY_TYPE: dict[type[BridgeError], int] = {
    client.Misconfigured: cli.EXIT_USAGE,
    client.UnknownTarget: cli.EXIT_NO_TARGET,
    client.NotDelivered: cli.EXIT_NOT_DELIVERED,
    client.OutcomeUnknown: cli.EXIT_OUTCOME_UNKNOWN,
    client.StreamBroken: cli.EXIT_OUTCOME_UNKNOWN,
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
        """This is never zero, so that a last step such as the close frame is still attempted."""
        return max(self._end - monotonic(), 0.05)


class _DaemonThreads(ThreadPoolExecutor):
    """Runs DNS lookups, which cannot be cancelled, in threads that do not delay Python's exit."""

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
    except OSError as error:  # The library raises no OSError, so writing the output failed.
        sys.stdout = None  # Otherwise Python would try to flush it again as it exits.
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
    """Connect the agent of `call` or `send`. The deadline covers waiting for a slot and closing."""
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
    """Yield an agent, not yet entered, whose machine id no other running command is using."""

    def new_agent(slot: str) -> Agent:
        return Agent(f"bridge-{slot}", device_name=f"{slot}@{host_name()}", fail_fast=True)

    new_agent(kind)  # This reports bad settings before any waiting, and creates the folder.
    slot, lock = await _lock_free_slot(kind, wait)
    with lock:
        agent = new_agent(slot)
        with explain_revoked(agent):
            yield agent


@contextmanager
def explain_revoked(agent: Agent) -> Iterator[None]:
    try:
        yield
    except client.Stopped as stopped:
        if stopped.code == "endpoint_revoked":
            stopped.message = (
                "this command's own endpoint is revoked; "
                f"run `bridge endpoints restore {agent.machine_id}`"
            )
        raise


async def _lock_free_slot(kind: str, wait: float) -> tuple[str, AbstractContextManager[object]]:
    folder, deadline = client_folder(), monotonic() + wait
    while True:
        for slot in kind, *(f"{kind}-{number}" for number in range(2, SLOTS + 1)):
            try:
                return slot, filelock.FileLock(folder / f"bridge-{slot}.lock").acquire(timeout=0)
            except filelock.Timeout:
                continue
            except OSError as error:
                raise unusable_folder(folder, error.strerror) from None
        if monotonic() >= deadline:
            why = f"{SLOTS} commands like this one are running already; end one of them"
            raise CommandError(why, cli.EXIT_ENDPOINT_REFUSED)
        await asyncio.sleep(0.05)
