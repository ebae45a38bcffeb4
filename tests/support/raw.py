"""A WebSocket client of bare bytes, for what a well-behaved library will not do."""

import asyncio
import json
import socket
import struct

from tests.support import wire

CONTINUATION, TEXT, BINARY, CLOSE, PING, PONG = 0x0, 0x1, 0x2, 0x8, 0x9, 0xA


def header(size, opcode=TEXT, *, fin=True, rsv=0, masked=True):
    """With a mask of zeros, which leaves the payload as it is."""
    first, mask_bit = fin << 7 | rsv << 4 | opcode, masked << 7
    if size < 126:
        head = struct.pack("!BB", first, mask_bit | size)
    elif size < 1 << 16:
        head = struct.pack("!BBH", first, mask_bit | 126, size)
    else:
        head = struct.pack("!BBQ", first, mask_bit | 127, size)
    return head + bytes(4 * masked)


def frame(payload=b"", opcode=TEXT, **bits):
    payload = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
    return header(len(payload), opcode, **bits) + payload


async def read_frame(reader):
    """The opcode and payload of a server's frame."""
    first, size = await reader.readexactly(2)
    if size >= 126:
        size = int.from_bytes(await reader.readexactly(2 if size == 126 else 8))
    return first & 0xF, await reader.readexactly(size)


def upgrade_request(cookie, **headers):
    headers = {
        "Host": "127.0.0.1",
        "Upgrade": "websocket",
        "Connection": "Upgrade",
        "Sec-WebSocket-Version": "13",
        "Sec-WebSocket-Key": "YnJpZGdlLXRlc3Qta2V5IQ==",
        "Cookie": f"monkeycode_ai_session={cookie}",
    } | {name.replace("_", "-"): value for name, value in headers.items()}
    lines = [f"GET {wire.API}/connect HTTP/1.1", *map(": ".join, headers.items()), "", ""]
    return "\r\n".join(lines).encode()


class RawClient:
    """Reads only when asked to, and answers no ping unless asked to."""

    def __init__(self, reader, writer):
        self.reader, self.writer, self.transport = reader, writer, writer.transport
        self.write = writer.write
        wire.open_sockets.append(self)

    @classmethod
    async def dial(cls, instance, port=None):
        bare = socket.socket()
        bare.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * 1024)
        bare.connect(("127.0.0.1", port or instance.port))
        tls = {"ssl": instance.tls, "server_hostname": "localhost"} if instance.tls else {}
        return cls(*await asyncio.open_connection(sock=bare, **tls))

    @classmethod
    async def open(cls, instance, user, port=None):
        client = await cls.dial(instance, port)
        client.write(upgrade_request(user.cookie))
        assert await client.status() == 101
        return client

    @classmethod
    async def join(cls, instance, user, port=None, machine_id=None):
        client = await cls.open(instance, user, port)
        client.id = machine_id or wire.new_id()
        client.write(frame(wire.hello(client.id)))
        assert [(await client.read_json())["type"] for _ in "12"] == [
            "welcome",
            "directory.snapshot",
        ]
        return client

    async def status(self):
        async with asyncio.timeout(wire.PATIENCE):
            return int((await self.reader.readuntil(b"\r\n\r\n")).split()[1])

    async def read_frame(self):
        async with asyncio.timeout(wire.PATIENCE):
            return await read_frame(self.reader)

    async def read_json(self):
        """The next text frame. Pings before it are answered."""
        while True:
            opcode, payload = await self.read_frame()
            assert opcode != CLOSE, f"closed with {int.from_bytes(payload[:2])}"
            if opcode == TEXT:
                return json.loads(payload)
            if opcode == PING:
                self.write(frame(payload, PONG))

    async def close_code(self):
        """Read on to the close frame. 1006 if the link ends without one."""
        try:
            while (found := await self.read_frame())[0] != CLOSE:
                pass
        except (asyncio.IncompleteReadError, ConnectionError):
            return 1006
        return int.from_bytes(found[1][:2])


async def stalled_pair(deployment, user):
    """A sender on one instance and, on the other, a target that is not reading."""
    sender = await wire.Endpoint.join(deployment.a, user)
    stalled = await RawClient.join(deployment.b, user)
    await sender.sees(stalled.id)
    return sender, stalled


async def fill(sender, target_id, size):
    """Send to a target that does not read, until a message is refused. Returns the ids."""
    sent = []
    while sender.inbox.empty():
        assert len(sent) * size < 100e6, "the queue has no bound"
        sent.append(await sender.send(target_id, {"pad": "x" * size}))
        await asyncio.sleep(0.002 if size > 10_000 else 0)
    return sent
