"""An endpoint written from the protocol alone, on `websockets`. It shares no code with ours."""

import asyncio
import inspect
import json
import time
import uuid

import httpx
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.support.deployment import MARKER

API = "/api/v1/endpoints"
MAX_FRAME = 262_144
PATIENCE = 15
PROFILE = {
    "device_name": "Work laptop",
    "platform": "macos",
    "os_version": "15.2",
    "arch": "arm64",
    "client_version": "1.0.0",
}

open_sockets = []  # Aborted after each test.


def new_id():
    return str(uuid.uuid4())


def hello(machine_id, **profile):
    profile = PROFILE | profile
    return {"type": "hello", "protocol_versions": [1], "machine_id": machine_id, "profile": profile}


def message(target, payload=None, **fields):
    payload = {"secret": MARKER} if payload is None else payload
    envelope = {"type": "event", "message_id": new_id(), "target": target, "method": "note"}
    return envelope | fields | {"payload": payload}


async def eventually(condition, seconds=PATIENCE):
    """Poll a function, plain or async, until it returns something true."""
    deadline = time.monotonic() + seconds
    while True:
        result = condition()
        if result := await result if inspect.isawaitable(result) else result:
            return result
        assert time.monotonic() < deadline, f"never came true: {inspect.getsource(condition)}"
        await asyncio.sleep(0.02)


async def open_socket(instance, user=None, *, headers=(), port=None, path="connect", **options):
    scheme = "wss" if instance.tls else "ws"
    socket = await connect(
        f"{scheme}://127.0.0.1:{port or instance.port}{API}/{path}",
        additional_headers={**(user.headers if user else {}), **dict(headers)},
        ssl=instance.tls or None,
        **{"proxy": None, "ping_interval": None, "max_size": MAX_FRAME} | options,
    )
    open_sockets.append(socket)
    return socket


async def upgrade(instance, user=None, **options):
    """The HTTP response to an upgrade."""
    try:
        socket = await open_socket(instance, user, **options)
    except InvalidStatus as refusal:
        return refusal.response
    await socket.close()
    return socket.response


async def http(instance, method, path, **options):
    verify = instance.tls or False
    async with httpx.AsyncClient(verify=verify, trust_env=False, timeout=PATIENCE) as client:
        return await client.request(method, instance.url + path, **options)


async def rest(instance, user, method="GET", path="", *, headers=(), **options):
    headers = {**(user.headers if user else {}), **dict(headers)}
    return await http(instance, method, API + path, headers=headers, **options)


async def listed(instance, user):
    """The management list, by machine id."""
    response = await rest(instance, user)
    assert response.status_code == 200, response.text
    return {view["machine_id"]: view for view in response.json()["data"]}


async def is_ready(instance):
    return (await http(instance, "GET", "/readyz")).status_code == 200


class Endpoint:
    """Reads all the time, and sorts what comes into snapshots and everything else."""

    def __init__(self, socket, machine_id=None):
        self.socket, self.id = socket, machine_id
        self.texts = []  # Every frame, as it came.
        self.snapshots = []
        self.inbox = asyncio.Queue()
        self._reached_by = {self}
        self._reader = asyncio.create_task(self._read())

    @classmethod
    async def greet(cls, instance, user, machine_id=None, *, profile=(), **options):
        """Send a hello, without waiting for the answer."""
        endpoint = cls(await open_socket(instance, user, **options), machine_id or new_id())
        await endpoint.send_frame(hello(endpoint.id, **dict(profile)))
        return endpoint

    @classmethod
    async def join(cls, *arguments, **options):
        endpoint = await cls.greet(*arguments, **options)
        endpoint.welcome = await endpoint.receive()
        assert endpoint.welcome["type"] == "welcome", endpoint.welcome
        await endpoint.sees(endpoint.id.lower())
        return endpoint

    async def _read(self):
        try:
            while True:
                self.texts.append(text := await self.socket.recv())
                frame = json.loads(text)
                if frame["type"] == "directory.snapshot":
                    self.snapshots.append({view["machine_id"]: view for view in frame["endpoints"]})
                else:
                    self.inbox.put_nowait(frame)
        except ConnectionClosed as closed:
            code = closed.rcvd.code if closed.rcvd else 1006
            self.inbox.put_nowait({"type": "closed", "code": code})
            return code

    @property
    def is_open(self):
        return not self._reader.done()

    @property
    def directory(self):
        return self.snapshots[-1] if self.snapshots else {}

    async def send_frame(self, frame):
        await self.socket.send(frame if isinstance(frame, str) else json.dumps(frame))

    async def send(self, target, payload=None, **fields):
        """Send an event, or what `fields` make of it, and return its id."""
        await self.send_frame(frame := message(getattr(target, "id", target), payload, **fields))
        return frame["message_id"]

    async def receive(self):
        """The next frame that is not a snapshot, or a `closed` one."""
        async with asyncio.timeout(PATIENCE):
            return await self.inbox.get()

    def received(self):
        """All that has come so far."""
        return [self.inbox.get_nowait() for _ in range(self.inbox.qsize())]

    async def error(self, reply_to):
        frame = await self.receive()
        assert (frame["type"], frame.get("reply_to")) == ("error", reply_to), frame
        return frame["error"]

    async def ending(self):
        """The code of the error frame just before the close, if any, and the close code."""
        async with asyncio.timeout(PATIENCE):
            code = await asyncio.shield(self._reader)
        last = json.loads(self.texts[-1]) if self.texts else {}
        return (last["error"]["code"] if "error" in last and "reply_to" not in last else None), code

    async def sees(self, peer, **facts):
        """Wait for a snapshot that shows a peer online, or with these facts."""
        machine_id, facts = getattr(peer, "id", peer), facts or {"online": True}
        await eventually(lambda: facts.items() <= self.directory.get(machine_id, {}).items())

    async def reaches(self, peer):
        """Check that a message is the very next thing that the peer gets.

        It is sent as soon as promise 2 applies: once the peer has reached us, or shows online.
        No snapshot tells a new connection from the one it replaced, so let that one send first.
        """
        if peer not in self._reached_by:
            await self.sees(peer.id.lower())
        sent = await self.send(peer)
        frame = await peer.receive()
        assert frame.get("message_id") == sent, (frame, self.received())
        peer._reached_by.add(self)

    def abort(self):
        self.socket.transport.abort()


async def pair(deployment, user=None):
    """A desktop on one instance and a phone on the other, who see each other."""
    user = user or deployment.login()
    desktop = await Endpoint.join(deployment.a, user)
    phone = await Endpoint.join(deployment.b, user, profile={"platform": "ios"})
    await desktop.sees(phone)
    return desktop, phone


async def open_link(instance, user, target):
    """Leave the link from `instance` to the target's instance open, with nothing unsettled.

    For the next 1.75 s a message is then published at once, even if the other end has stopped.
    """
    sender = await Endpoint.join(instance, user)
    await sender.reaches(target)
    await sender.socket.close()  # The answer waits until the message is settled.


async def rejoin(deployment, user, desktop, phone):
    """Once both instances are ready, bring a pair back and check that it talks both ways."""
    for instance in deployment.a, deployment.b:
        await eventually(lambda instance=instance: is_ready(instance))
    desktop = await Endpoint.join(deployment.a, user, desktop.id)
    phone = await Endpoint.join(deployment.b, user, phone.id)
    await phone.reaches(desktop)
    await desktop.reaches(phone)
    return desktop, phone
