"""Fixtures for the tests of the client, the commands and the examples, such as a scripted bridge.

pyproject.toml loads this module as a pytest plugin.
"""

import asyncio
import gc
import json
import subprocess
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

from bridge.client import Agent, Backoff
from tests.support.deployment import COOKIE_MARKER, MARKER
from tests.support.process import environment
from tests.support.wire import MAX_FRAME, PATIENCE, PROFILE, eventually, new_id

COOKIE = COOKIE_MARKER + new_id()[8:]
PEER = "0a0a0a0a-0000-4000-8000-000000000001"
OTHER = "0b0b0b0b-0000-4000-8000-000000000002"
BRISK = Backoff(first=0.01, longest=0.05)


def view(machine_id, name="peer", **facts):
    usual = {"alias": None, "protocol_version": 1, "online": True, "last_seen_at": None}
    return PROFILE | usual | {"machine_id": machine_id, "display_name": name} | facts


class Line:
    """The scripted bridge's end of one connection."""

    def __init__(self, socket, hello):
        self.socket, self.hello, self.id = socket, hello, hello["machine_id"]

    async def send(self, frame):
        await self.socket.send(json.dumps(frame) if isinstance(frame, dict) else frame)

    async def receive(self):
        async with asyncio.timeout(PATIENCE):
            return json.loads(await self.socket.recv())

    async def welcome(self, version=1, interval_ms=30_000, timeout_ms=10_000, **limits):
        heartbeat = {"interval_ms": interval_ms, "timeout_ms": timeout_ms}
        limits = {"max_frame_bytes": MAX_FRAME, "max_endpoints": 20} | limits
        terms = {"protocol_version": version, "heartbeat": heartbeat, "limits": limits}
        await self.send({"type": "welcome", "server_time": 1} | terms)
        await self.show(view(self.id, "me"), view(PEER))

    async def show(self, *views):
        await self.send({"type": "directory.snapshot", "endpoints": views})

    def envelope(self, type, payload=None, **fields):
        route = {"message_id": new_id(), "source": PEER, "target": self.id, "routed_at": 1}
        return {"type": type, **route, "payload": payload or {}} | fields

    async def deliver(self, type, method, payload=None, **fields):
        await self.send(frame := self.envelope(type, payload, method=method, **fields))
        return frame["message_id"]

    async def respond(self, request, payload=None, **fields):
        fields = {"reply_to": request["message_id"]} | fields
        await self.send(self.envelope("response", payload, **fields))

    async def refuse(self, message_id, code, **facts):
        problem = {"code": code, "message": "scripted", "retryable": True} | facts
        await self.send({"type": "error", "error": problem, "reply_to": message_id})

    async def sync(self):
        """Check that the agent has read all that was sent, and has sent nothing itself."""
        asked = await self.deliver("request", "nobody.handles.this", source=OTHER)
        assert (await self.receive()).get("reply_to") == asked


class ScriptedBridge:
    def __init__(self):
        self.refusals = []  # A status, headers and perhaps a body for each of the next upgrades.
        self.upgrades = []
        self.terms = {}  # For `Line.welcome`; None leaves the welcome to the test.
        self._lines = asyncio.Queue()

    def _upgrade(self, socket, request):
        self.upgrades.append(request)
        if self.refusals:
            status, headers, *body = self.refusals.pop(0)
            response = socket.respond(status, "".join(body))
            response.headers.update(headers)
            return response
        return None

    async def _serve(self, socket):
        try:
            line = Line(socket, json.loads(await socket.recv()))
            if self.terms is not None:
                await line.welcome(**self.terms)
        except ConnectionClosed:
            return
        self._lines.put_nowait(line)
        await socket.wait_closed()

    async def line(self):
        async with asyncio.timeout(PATIENCE):
            return await self._lines.get()

    def agent(self, **options):
        return Agent("test", **{"url": self.url, "cookie": COOKIE, "backoff": BRISK} | options)


@pytest.fixture
async def scripted():
    bridge = ScriptedBridge()
    options = {"ping_interval": None, "max_queue": None, "close_timeout": 1}
    async with serve(
        bridge._serve, "127.0.0.1", 0, process_request=bridge._upgrade, **options
    ) as server:
        bridge.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        yield bridge


@pytest.fixture
async def enter():
    """Enters an async context manager for the rest of the test."""
    async with AsyncExitStack() as stack:
        yield stack.enter_async_context


@pytest.fixture
async def wired(scripted, enter):
    """An agent that is online, and the bridge's end of its connection."""
    return await enter(scripted.agent()), await scripted.line()


@pytest.fixture
def join(enter, certificate):
    """Connects an agent to a real instance."""

    async def connect(instance, user, name, **options):
        access = {"url": instance.url, "cookie": user.cookie, "ca_file": certificate.ca}
        return await enter(Agent(name, device_name=name, **access | {"backoff": BRISK} | options))

    return connect


async def sees(agent, peer):
    async with asyncio.timeout(PATIENCE):
        online = getattr(peer, "machine_id", peer), True
        await agent.wait_for(lambda: online in [(v.machine_id, v.online) for v in agent.directory])


@pytest.fixture(autouse=True)
def _isolate_client_tests(request):
    if request.path.parent.name in ("client", "cli", "examples"):
        request.getfixturevalue("_own_folder_and_no_secret_in_the_log")


@pytest.fixture(scope="module")
def _no_garbage_of_other_files():
    """asyncio logs a task's lost exception when it is collected, in whichever test is running."""
    gc.collect()


@pytest.fixture
def _own_folder_and_no_secret_in_the_log(_no_garbage_of_other_files, tmp_path, monkeypatch, caplog):
    for name in "URL", "COOKIE", "CA_FILE":
        monkeypatch.delenv(f"BRIDGE_{name}", raising=False)
    monkeypatch.setenv("BRIDGE_CLIENT_DIR", str(tmp_path / "client"))
    caplog.set_level("DEBUG")
    yield
    # The `websockets` loggers here are those of the tests' own sockets.
    records = [r for r in caplog.get_records("call") if not r.name.startswith("websockets.")]
    text = "\n".join(map(caplog.handler.format, records))
    assert MARKER not in text and COOKIE_MARKER not in text
    assert not [r for r in records if r.name == "asyncio" and r.levelname == "ERROR"], text


class Program:
    """A process whose output can be read while it runs."""

    def __init__(self, command, env, **options):
        self._folder = tempfile.TemporaryDirectory(prefix="bridge-")
        self._out, self._err = Path(self._folder.name, "out"), Path(self._folder.name, "err")
        with self._out.open("wb") as out, self._err.open("wb") as err:
            streams = {"stdin": subprocess.PIPE, "stdout": out, "stderr": err}
            self.process = subprocess.Popen([*map(str, command)], env=env, **streams | options)

    @property
    def out(self):
        return self._out.read_bytes().decode(errors="replace")

    @property
    def err(self):
        return self._err.read_bytes().decode(errors="replace")

    def type(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    async def shows(self, text):
        await eventually(lambda: self.process.poll() is not None or text in self.out, 60)
        assert text in self.out, self.err

    async def ends(self, status=0):
        await eventually(lambda: self.process.poll() is not None, 60)
        assert self.process.returncode == status and "Traceback" not in self.err, self.err
        assert COOKIE_MARKER not in self.out + self.err
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.kill()


@pytest.fixture
def start(own, certificate, tmp_path):
    """Starts a program with the environment of a user who is logged in at an instance."""

    def program(instance, user, *command, env=(), **options):
        access = {"url": instance.url, "cookie": user.cookie, "ca_file": certificate.ca}
        usual = environment(**access, client_dir=tmp_path / "client")
        return own(Program(command, usual | dict(env), **{"cwd": tmp_path} | options))

    return program
