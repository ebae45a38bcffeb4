"""The endpoint of `bridge listen`, and its output as text or JSON."""

import asyncio
import time
from collections.abc import Sequence

from msgspec import Raw

from bridge.cli.shared.client_output import one_line, presence, print_json
from bridge.cli.shared.client_run import own_agent
from bridge.client import Agent, EndpointView, Message, RemoteError, State, printable
from bridge.protocol.frames import Snapshot


async def listen(as_json: bool) -> None:
    async with own_agent("listen", wait=0) as agent:
        # The library only logs a handler's exception, so this passes it on to end the command.
        output_error: asyncio.Future[None] = asyncio.Future()

        @agent.on_event("*")
        @agent.on_request("*")
        async def show(message: Message) -> None:
            try:
                _print_message(agent, message, as_json)
            except OSError as error:
                if not output_error.done():
                    output_error.set_exception(error)
            if message.type == "request":
                raise RemoteError("unknown_method", "`bridge listen` only prints requests")

        async with agent:
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(_print_changes(agent, as_json))
                    await output_error
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None


async def _print_changes(agent: Agent, as_json: bool) -> None:
    state, directory = State.CONNECTING, agent.directory[:0]
    async for new_state in agent.changes():
        reason = agent.reason and agent.reason.message
        if new_state is not state and as_json:
            facts = {"state": new_state, "machine_id": agent.machine_id, "reason": reason}
            print_json({"type": "state"} | facts)
        elif new_state is not state:
            kind = "listening" if new_state is State.ONLINE else "lost"
            _print_line(kind, reason or f"as {_name(agent, agent.machine_id)}")
        if not as_json:
            _print_differences(directory, agent.directory)
        elif agent.directory != directory:
            print_json(Snapshot(list(agent.directory)))
        state, directory = new_state, agent.directory


def _print_differences(before: Sequence[EndpointView], after: Sequence[EndpointView]) -> None:
    old = {view.machine_id: view for view in before}
    for view in after:
        was = old.pop(view.machine_id, None)
        if was and was.display_name != view.display_name:
            _print_line("renamed", f"{_label(view)}, was {was.display_name}")
        if not was or was.online != view.online:
            _print_line(presence(view), _label(view))
    for view in old.values():
        _print_line("revoked", _label(view))


def _print_message(agent: Agent, message: Message, as_json: bool) -> None:
    if as_json:
        names = "type", "message_id", "source", "routed_at", "method"
        print_json({name: getattr(message, name) for name in names} | {"payload": Raw(message.raw)})
    else:
        source = _name(agent, message.source)
        _print_line(message.type, f"{message.method} from {source} {one_line(message.raw)}")


def _print_line(kind: str, text: str) -> None:
    print(f"{time.strftime('%H:%M:%S')}  {kind:9}  {printable(text)}", flush=True)


def _name(agent: Agent, machine_id: str) -> str:
    return next((_label(v) for v in agent.directory if v.machine_id == machine_id), machine_id)


def _label(view: EndpointView) -> str:
    return f"{view.display_name} ({view.machine_id[:8]})"
