"""`Bridge`, for use in tests. Its methods run on the test's thread, and the server on another."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self
from uuid import uuid4

from bridge.client import Agent, Backoff, State, Stopped
from bridge.installed import NEEDS_SERVER, has_server

_QUICK_BACKOFF = Backoff(first=0.05, longest=1.0)


@dataclass(frozen=True)
class User:
    """One login session of a user."""

    id: str
    cookie: str = field(repr=False)


class Bridge:
    """A real bridge on loopback, for as long as its `with` or `async with` block lasts.

    `settings` are those of `bridge dev`, such as `max_endpoints=2`. The environment is not read.
    """

    def __init__(self, **settings: object) -> None:
        if not has_server():
            raise ImportError(f"bridge.testing.Bridge {NEEDS_SERVER}")
        # Imported here, so that `make_message` works where only the client is installed.
        from bridge.testing.server import ServerThread

        self._server = ServerThread(settings)
        self._agents: dict[Agent, User] = {}

    def __enter__(self) -> Self:
        self._server.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.stop()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()

    @property
    def url(self) -> str:
        return self._server.running.url

    def login(self, user: User | None = None) -> User:
        """Log a new user in, or give `user` another session."""
        session = User(user.id if user else str(uuid4()), str(uuid4()))
        self._server.running.sessions.add(session.cookie, session.id)
        return session

    async def logout(self, user: User) -> None:
        """End this session, and wait until its online agents from `agent()` have stopped."""
        agents = [agent for agent, owner in self._agents.items() if owner == user]
        online = [agent for agent in agents if agent.state is State.ONLINE]
        await self._server.call(lambda running: running.end_session(user.cookie))
        for agent in online:
            with suppress(Stopped):
                await agent.serve_forever()

    def agent(self, user: User, name: str | None = None, **options: Any) -> Agent:
        """A new endpoint of `user`, to enter with `async with`. `options` are those of `Agent`."""
        defaults: dict[str, Any] = {
            "device_name": name or f"agent-{len(self._agents) + 1}",
            "machine_id": str(uuid4()),  # Given one, the agent stores no file.
            "backoff": _QUICK_BACKOFF,
            "fail_fast": True,
        }
        agent = Agent("test", url=self.url, cookie=user.cookie, **defaults | options)
        self._agents[agent] = user
        return agent

    async def drop(self, agent: Agent | str) -> None:
        """Cut a link with no close frame, and wait until the agent has noticed. It reconnects.

        For an endpoint in another process, give its machine id.
        """
        if isinstance(agent, str):
            await self._cut(agent.lower(), None)
            return
        if agent.state is not State.ONLINE:
            raise LookupError(f"the agent has no link to drop: it is {agent.state}")
        before = agent.connections
        await self._cut(agent.machine_id, self._agents.get(agent))
        with suppress(Stopped):
            await agent.wait_for(lambda: (agent.state, agent.connections) != (State.ONLINE, before))

    async def _cut(self, machine_id: str, user: User | None) -> None:
        """Several users can have one machine id, so the user is matched too if it is known."""
        await self._server.call(lambda running: running.cut(machine_id, user.id if user else None))
