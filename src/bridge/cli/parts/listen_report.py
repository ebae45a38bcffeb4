"""The endpoint behind `bridge listen`, and its two forms of output."""

import asyncio
import time
from collections.abc import Sequence

from msgspec import Raw

from bridge.cli.shared.client_output import one_line, presence, print_json
from bridge.cli.shared.client_run import own_agent
from bridge.client import Agent, EndpointView, Message, RemoteError, State, printable
from bridge.protocol.frames import Snapshot


class TextReport:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def state(self) -> None:
        reason = self._agent.reason
        detail = reason.message if reason else f"as {self._name(self._agent.machine_id)}"
        self._line("listening" if self._agent.state is State.ONLINE else "lost", detail)

    def directory(self, before: Sequence[EndpointView]) -> None:
        old = {view.machine_id: view for view in before}
        for view in self._agent.directory:
            was = old.pop(view.machine_id, None)
            if was and was.display_name != view.display_name:
                self._line("renamed", f"{_label(view)}, was {was.display_name}")
            if not was or was.online != view.online:
                self._line(presence(view), _label(view))
        for view in old.values():
            self._line("revoked", _label(view))

    def message(self, message: Message) -> None:
        source = self._name(message.source)
        self._line(message.type, f"{message.method} from {source} {one_line(message.raw)}")

    def _name(self, machine_id: str) -> str:
        views = (view for view in self._agent.directory if view.machine_id == machine_id)
        return next(map(_label, views), machine_id)

    def _line(self, kind: str, text: str) -> None:
        print(f"{time.strftime('%H:%M:%S')}  {kind:9}  {printable(text)}", flush=True)


class JsonReport:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def state(self) -> None:
        agent = self._agent
        facts = {"machine_id": agent.machine_id, "reason": agent.reason and agent.reason.message}
        print_json({"type": "state", "state": agent.state} | facts)

    def directory(self, before: Sequence[EndpointView]) -> None:
        print_json(Snapshot(list(self._agent.directory)))

    def message(self, message: Message) -> None:
        names = "type", "message_id", "source", "routed_at", "method"
        print_json({name: getattr(message, name) for name in names} | {"payload": Raw(message.raw)})


async def listen(form: type[TextReport | JsonReport]) -> None:
    async with own_agent("listen", wait=0) as agent:
        report = form(agent)
        unwritable: asyncio.Future[None] = asyncio.Future()

        @agent.on_event("*")
        @agent.on_request("*")
        async def show(message: Message) -> None:
            try:
                report.message(message)
            except OSError as error:
                if not unwritable.done():
                    unwritable.set_exception(error)
            if message.type == "request":
                raise RemoteError("unknown_method", "`bridge listen` only prints requests")

        async def show_changes() -> None:
            state, directory = State.CONNECTING, agent.directory[:0]
            async for now in agent.changes():
                if now is not state:
                    report.state()
                if agent.directory != directory:
                    report.directory(directory)
                state, directory = now, agent.directory

        async with agent:
            await asyncio.gather(show_changes(), unwritable)


def _label(view: EndpointView) -> str:
    return f"{view.display_name} ({view.machine_id[:8]})"
