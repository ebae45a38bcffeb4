"""The relays under test: how to start each, join it, and address a message in its own protocol."""

import json
import re
import socket
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import httpx
from websockets.frames import Frame, Opcode

from benchmarks.machine import on_server_core
from tests.support import raw, wire
from tests.support.deployment import UNLIMITED, Production, User
from tests.support.redis_cluster import RedisCluster
from tests.support.servers import Postgres, Redis, Server, free_port, program, wait_until

PEERS = Path(__file__).parent / "peers"


def client_frame(payload, opcode=Opcode.TEXT):
    return Frame(opcode, payload).serialize(mask=True)


class Relay(ExitStack):
    """One or two instances, running while this is entered."""

    HAS_TWO_INSTANCES = True
    PING = PONG = None  # A heartbeat in the relay's own protocol, and the frame that answers it.

    def __init__(self, instances=1, tls=None):
        super().__init__()
        self.instances, self.tls = instances, tls
        self.servers = []

    def __enter__(self):
        with ExitStack() as undo, on_server_core():
            undo.push(self)
            self.ports = self.start()
            undo.pop_all()
        return self

    def own(self, server):
        self.servers.append(self.enter_context(server))
        return server

    def pids(self):
        return [process.pid for server in self.servers for process in server.processes()]

    def new_user(self):
        return User.new()

    def join(self, instance, user, machine):
        """A blocking socket on which this endpoint can send and receive."""
        link = socket.create_connection(("127.0.0.1", self.ports[instance % self.instances]))
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self.tls:
            link = self.tls.context.wrap_socket(link, server_hostname="localhost")
        link.sendall(
            raw.upgrade_request(user.cookie).replace(wire.API.encode() + b"/connect", self.PATH)
        )
        for awaited, answer in self.greeting(user, machine):
            heard = b""
            while awaited not in heard or not heard.endswith((b"}", b"\n")):
                heard += (more := link.recv(65536))
                assert more, heard
                if ping := re.search(rb"\x89.(\d+\.[0-9a-f]+)\Z", heard, re.DOTALL):
                    link.sendall(client_frame(ping[1], Opcode.PONG))
                    heard = heard[: ping.start()]
            link.sendall(answer)
        return link

    def wait_until_routable(self):
        """Wait for the news of the last endpoint to reach the other instance."""
        time.sleep(0.1)


class BridgeRelay(Relay):
    """`bridge serve` with every check and metric on. Only its rate limits are raised."""

    NAME, PATH = "bridge", f"{wire.API}/connect".encode()

    def start(self):
        postgres, self.redis = self.own(Postgres(durable=True)), self.start_redis()
        options = {"count": self.instances, "tls": self.tls, "log_level": "info"}
        options["sessions"] = self.own(Redis())  # Logins must outlast a fault of the other.
        self.deployment = Production(postgres, self.redis, **options | self.limits())
        self.callback(self.deployment.close)
        return [instance.port for instance in self.deployment.instances]

    def start_redis(self):
        return self.own(Redis())

    def limits(self):
        return UNLIMITED

    def bridge_pids(self):
        return [instance.process.pid for instance in self.deployment.instances]

    def pids(self):
        return super().pids() + self.bridge_pids()

    def new_user(self):
        return self.deployment.login()

    def greeting(self, user, machine):
        hello = client_frame(json.dumps(wire.hello(machine)).encode())
        return [(b"\r\n\r\n", hello), (b"directory.snapshot", b"")]

    def frame(self, user, target, envelope):
        return client_frame(envelope)


class DefaultLimits(BridgeRelay):
    def limits(self):
        return {}


class OnCluster(DefaultLimits):
    """Three masters and three replicas."""

    NAME = "bridge on Cluster"

    def start_redis(self):
        cluster = self.enter_context(RedisCluster())
        self.servers += cluster.nodes
        return cluster


class UnlimitedOnCluster(OnCluster):
    def limits(self):
        return UNLIMITED


class _Script(Server):
    def __init__(self, *words, after_port):
        super().__init__()
        self.command = lambda: [*words, self.port, *after_port]


class SocketIO(Relay):
    NAME, PATH = "Socket.IO", b"/socket.io/?EIO=4&transport=websocket"
    PING, PONG = b"2", client_frame(b"3")

    def script(self):
        return program("node"), PEERS / "socket_io.js"

    def start(self):
        redis_url = self.own(Redis()).url() if self.instances > 1 else ""
        options = redis_url, *((self.tls.cert, self.tls.key) if self.tls else ("", ""))
        scripts = [_Script(*self.script(), after_port=options) for _ in range(self.instances)]
        return [self.own(script).port for script in scripts]

    def greeting(self, user, machine):
        auth = json.dumps({"user": user.id, "machine": machine}).encode()
        return [(b'0{"sid"', client_frame(b"40" + auth)), (b'40{"sid"', b"")]

    def frame(self, user, target, envelope):
        return client_frame(b'42["message",%b]' % envelope)


class PythonSocketIO(SocketIO):
    NAME = "python-socketio"
    HAS_TWO_INSTANCES = False  # With its Redis manager it needs ten cores to keep up with `tokens`.

    def script(self):
        return sys.executable, PEERS / "python_socketio.py"


class Bun(SocketIO):
    NAME, PATH = "Bun", b"/"
    HAS_TWO_INSTANCES = False

    def script(self):
        return PEERS / "node_modules/.bin/bun", PEERS / "bun.js"

    def greeting(self, user, machine):
        hello = json.dumps({"user": user.id, "machine": machine}).encode()
        return [(b"\r\n\r\n", client_frame(hello)), (b"welcome", b"")]

    def frame(self, user, target, envelope):
        return client_frame(envelope)


class _NatsServer(Server):
    def __init__(self, tls, is_clustered, seed=None):
        super().__init__()
        self.route_port, self._monitor_port = free_port(), free_port()
        security = (
            f'tls {{cert_file: "{tls.cert}", key_file: "{tls.key}"}}' if tls else "no_tls: true"
        )
        lines = [
            f"listen: 127.0.0.1:{free_port()}",
            f"websocket {{listen: 127.0.0.1:{self.port}, {security}}}",
        ]
        if is_clustered:
            routes = f'"nats://127.0.0.1:{seed.route_port}"' if seed else ""
            lines += [
                f"http: 127.0.0.1:{self._monitor_port}",
                f"cluster {{name: bench, listen: 127.0.0.1:{self.route_port}, routes: [{routes}]}}",
            ]
        (self.folder / "nats.conf").write_text("\n".join(lines))

    def command(self):
        return [program("nats-server"), "--config", "nats.conf"]

    def routes(self):
        """Its connections to the other server, each with the subjects subscribed to there."""
        url = f"http://127.0.0.1:{self._monitor_port}/routez?subs=1"
        return httpx.get(url, trust_env=False, verify=False).json()["routes"]

    def has_route_to(self, subject):
        return any(subject in route.get("subscriptions_list", ()) for route in self.routes())


class Nats(Relay):
    """Two instances are a cluster of two servers, with a direct route and no store."""

    NAME, PATH = "NATS", b"/"
    PING, PONG = b"PING\r\n", client_frame(b"PONG\r\n", Opcode.BINARY)

    def start(self):
        self._last_subjects = {}
        first = self.own(_NatsServer(self.tls, is_clustered=self.instances > 1))
        if self.instances > 1:
            second = self.own(_NatsServer(self.tls, is_clustered=True, seed=first))
            wait_until(lambda: first.routes() and second.routes(), "the route between NATS servers")
        return [server.port for server in self.servers]

    def join(self, instance, user, machine):
        link = super().join(instance, user, machine)
        self._last_subjects[instance % self.instances] = f"{user.id}.{machine}"
        return link

    def wait_until_routable(self):
        """NATS drops a message for a subject that it has not heard of. It hears them in order."""
        if self.instances > 1:
            for instance, subject in self._last_subjects.items():
                is_known = partial(self.servers[1 - instance].has_route_to, subject)
                wait_until(is_known, "a subscription to reach the other NATS server")

    def greeting(self, user, machine):
        commands = f'CONNECT {{"verbose":false}}\r\nSUB {user.id}.{machine} 1\r\nPING\r\n'
        return [(b"INFO", client_frame(commands.encode(), Opcode.BINARY)), (b"PONG", b"")]

    def frame(self, user, target, envelope):
        head = f"PUB {user.id}.{target} {len(envelope)}\r\n".encode()
        return client_frame(head + envelope + b"\r\n", Opcode.BINARY)


RELAYS = BridgeRelay, SocketIO, PythonSocketIO, Nats, Bun
UNDER_DEFAULT_LIMITS = {BridgeRelay: DefaultLimits, UnlimitedOnCluster: OnCluster}
