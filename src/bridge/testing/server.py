"""The server behind `Bridge`, on a thread and an event loop of its own.

That way it needs no async test plugin, keeps serving while a test blocks, and leaves no task or
timer on the test's loop.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import fields
from socket import IPPROTO_TCP, TCP_NODELAY
from typing import Any, cast

from bridge import logs
from bridge.actors.connection.socket import Socket
from bridge.actors.messages import Close
from bridge.actors.runtime import Actor
from bridge.actors.supervisor import Supervisor
from bridge.http.transport.http_sockets import file_limit
from bridge.http.transport.websocket import WebSocket
from bridge.protocol import problems
from bridge.protocol.codes import CloseCode
from bridge.server.main_port import serving
from bridge.server.ports import bind, url_of
from bridge.settings import PRODUCTION_ONLY, Settings
from bridge.store.local.database import LocalDatabase
from bridge.store.local.stores import local_stores

_LOGGER = logging.getLogger("bridge.server")


class MemorySessions:
    def __init__(self) -> None:
        self._users: dict[str, str] = {}

    def add(self, cookie: str, user: str) -> None:
        self._users[cookie] = user

    def remove(self, cookie: str) -> None:
        self._users.pop(cookie, None)

    async def users(self, cookies: Sequence[str]) -> dict[str, str | None]:
        return {cookie: self._users.get(cookie) for cookie in cookies}


class ControlledSupervisor(Supervisor):
    """Notes each connection's socket and cookie, so that a test can end it."""

    def __init__(self, settings: Settings, database: LocalDatabase, url: str) -> None:
        self.url, self.sessions = url, MemorySessions()
        self._links: dict[Actor[Any], tuple[WebSocket, str]] = {}
        super().__init__(settings, local_stores(database, self.sessions))

    def connect(self, socket: Socket, user: str, cookie: str, debts: dict[str, float]) -> None:
        super().connect(socket, user, cookie, debts)
        new = cast(WebSocket, socket), cookie
        self._links = {each: self._links.get(each, new) for each in self.connections}

    def end_session(self, cookie: str) -> None:
        """Close its connections now, as the next heartbeat would."""
        self.sessions.remove(cookie)
        for connection in self.connections:
            if self._links[connection][1] == cookie:
                connection.tell(Close(CloseCode.SESSION_ENDED, problems.UNAUTHORIZED))

    def cut(self, machine_id: str, user: str | None) -> None:
        found = [c for c in self.connections if c.machine == machine_id and user in (None, c.user)]
        if not found:
            raise LookupError(f"{machine_id} is not connected to this bridge")
        for connection in found:
            self._links[connection][0].abort()

    def cut_all(self) -> None:
        for connection in self.connections:
            self._links[connection][0].abort()

    def _is_idle(self) -> bool:
        """A shutdown need not wait for writes to stores that end with it."""
        return not self.connections


class ServerThread:
    def __init__(self, settings: Mapping[str, object]) -> None:
        self._settings = _read_settings(settings)
        self._thread = threading.Thread(target=self._run, name="bridge.testing", daemon=True)
        self._started: Future[ControlledSupervisor] = Future()
        self._stop_requested: Future[None] = Future()
        self._ended: Future[None] = Future()

    @property
    def running(self) -> ControlledSupervisor:
        if not self._started.done() or self._stop_requested.done():
            raise RuntimeError("this Bridge is not running; use it inside its `with` block")
        return self._started.result()

    def start(self) -> None:
        if self._thread.ident:
            raise RuntimeError("a Bridge can be entered only once")
        self._thread.start()
        try:
            self._started.result()
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        self._stop_requested.set_result(None)
        self._thread.join()
        self._ended.result()

    async def call(self, action: Callable[[ControlledSupervisor], None]) -> None:
        """Run `action` on the server's thread."""
        running = self.running

        async def act() -> None:
            logs.redirect(_LOGGER)  # This task has the caller's context, not the server's.
            action(running)

        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(act(), running.scheduler.loop))

    def _run(self) -> None:
        try:
            # Naming the loop keeps the program's event loop policy out of it.
            with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
                runner.run(self._serve())
        except BaseException as error:
            (self._ended if self._started.done() else self._started).set_exception(error)
        if not self._ended.done():
            self._ended.set_result(None)

    async def _serve(self) -> None:
        logs.redirect(_LOGGER)
        settings = self._settings
        with bind(settings, "host", settings.port) as bound, closing(LocalDatabase(None)) as db:
            # Accepted sockets inherit this. uvloop sets it by itself, but this loop does not.
            bound.setsockopt(IPPROTO_TCP, TCP_NODELAY, 1)
            supervisor = ControlledSupervisor(settings, db, url_of(bound))
            async with serving(supervisor, bound):
                self._started.set_result(supervisor)
                await asyncio.wrap_future(self._stop_requested)
                # The test's thread is waiting for us, so its agents could not answer a close.
                supervisor.cut_all()


def _read_settings(given: Mapping[str, object]) -> Settings:
    """Raises `BadSetting` for a bad value, as `bridge dev` would."""
    known = {setting.name for setting in fields(Settings)} - PRODUCTION_ONLY
    if unknown := given.keys() - known:
        raise TypeError(f"a test bridge has no setting {', '.join(sorted(unknown))}")
    defaults = {"port": 0, "allow_insecure_loopback": "on", "max_connections": file_limit()}
    return Settings.from_text({name: _text(value) for name, value in {**defaults, **given}.items()})


def _text(value: object) -> str:
    return ",".join(value) if isinstance(value, list | tuple) else str(value)
