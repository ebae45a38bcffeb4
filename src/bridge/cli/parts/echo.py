"""The endpoint that `bridge dev` connects, so that a new user has one to call."""

import os
import shlex
import shutil
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from bridge.client import Agent, BridgeError, Message
from bridge.client.identity import installed_id


@asynccontextmanager
async def echoing(url: str, cookie: str, folder: Path) -> AsyncIterator[str]:
    """Yield a line for the shell: a command to try, or a comment that says why there is none."""

    async def echo(request: Message) -> bytes:
        return request.raw

    async with AsyncExitStack() as stack:
        try:
            agent = Agent(
                "echo",
                url=url,
                cookie=cookie,
                device_name="echo",
                machine_id=installed_id("echo", folder),
                fail_fast=True,
            )
            agent.on_request("*")(echo)
            await stack.enter_async_context(agent)
            # If it was renamed, or another endpoint has the same name, only its id finds it.
            named = [view.machine_id for view in agent.directory if view.display_name == "echo"]
            target = "echo" if named == [agent.machine_id] else agent.machine_id
            line = f"""{_own_command()} call {target} hello '{{"text": "Hello"}}'"""
        except BridgeError as error:  # It may be revoked. The bridge still works without it.
            line = f"# echo is not connected: {error}"
        yield line


def _own_command() -> str:
    """Return how to run `bridge` in another terminal, where its virtualenv may not be active."""
    script = os.path.abspath(sys.argv[0])
    if os.path.basename(script) != "bridge":
        return shlex.join([sys.executable, "-m", "bridge"])
    is_global = shutil.which("bridge") == script and "VIRTUAL_ENV" not in os.environ
    return "bridge" if is_global else shlex.quote(script)
