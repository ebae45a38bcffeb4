"""Private PostgreSQL and Redis servers on free loopback ports."""

import atexit
import os
import pwd
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import suppress
from glob import glob
from pathlib import Path

import psutil
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

PASSWORD = "pw-7c1e-never-logged"

_EXTRA_PATHS = (
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
    "/usr/sbin",
)
_PORT_BLOCK = 100
_unused_ports = []


def program(*names):
    """The path of the first of these that is installed. A missing one fails; it never skips."""
    folders = [folder for pattern in _EXTRA_PATHS for folder in sorted(glob(pattern), reverse=True)]
    for name in names:
        if found := shutil.which(name, path=os.pathsep.join([*folders, os.environ["PATH"]])):
            return found
    raise RuntimeError(f"{names[0]} is not installed; the README's test commands install it")


def free_port():
    """A port that no test process is given again, even while nothing listens on it."""
    while True:
        while not _unused_ports:
            _reserve_ports()
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port := _unused_ports.pop()))
            return port


def _reserve_ports():
    """Holding the first port of a block keeps other test processes out of the whole block."""
    # Below the range that the system hands out, so that no outgoing connection takes one.
    first = random.SystemRandom().randrange(15_000, 32_000, _PORT_BLOCK)
    holder = socket.socket()
    atexit.register(holder.close)
    with suppress(OSError):
        holder.bind(("127.0.0.1", first))
        _unused_ports.extend(range(first + 1, first + _PORT_BLOCK))


def wait_until(condition, what, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return result


def freeze(*processes):
    """Send SIGSTOP to these `psutil` processes, and wait for it, since a signal takes a moment."""

    def has_stopped(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
        return True

    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.suspend()
    wait_until(lambda: all(map(has_stopped, processes)), "SIGSTOP to take effect")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Server:
    """A child process with a folder of its own. PostgreSQL and others refuse to run as root."""

    STOP_SIGNAL = signal.SIGKILL

    def __init__(self, unprivileged=False):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="bridge-", dir="/tmp"))
        self.process = None
        self.identity = {}
        if unprivileged and os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self.identity = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)

    def command(self):
        raise NotImplementedError

    def is_ready(self):
        return is_listening(self.port)

    def start(self):
        log = self.folder / "server.log"
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                [str(word) for word in self.command()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self.folder,
                env=os.environ | {"LC_ALL": "C"},
                **self.identity,
            )

        def has_started():
            assert self.process.poll() is None, log.read_text()
            return self.is_ready()

        wait_until(has_started, type(self).__name__)
        return self

    def processes(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def freeze(self):
        freeze(self.processes()[0])  # First, so that it starts no child that we would miss.
        freeze(*self.processes())

    def thaw(self):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.resume()

    def stop(self):
        if self.process and self.process.poll() is None:
            self.thaw()
            self.process.send_signal(self.STOP_SIGNAL)
            self.process.wait(30)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)


class Postgres(Server):
    STOP_SIGNAL = signal.SIGINT

    def __init__(self, durable=False):
        super().__init__(unprivileged=True)
        self.durable = durable
        self.bin = Path(program("initdb")).resolve().parent
        (self.folder / "password").write_text(PASSWORD)
        (self.folder / "password").chmod(0o644)
        options = "-D data -U bridge --pwfile=password -A md5 -E UTF8 --no-locale --no-sync"
        subprocess.run(
            [self.bin / "initdb", *options.split()],
            cwd=self.folder,
            check=True,
            capture_output=True,
            **self.identity,
        )

    def command(self):
        options = f"-D data -h 127.0.0.1 -p {self.port} -k {self.folder} -N 300"
        return [self.bin / "postgres", *options.split(), *([] if self.durable else ["-F"])]

    def is_ready(self):
        check = [self.bin / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(self.port)]
        return subprocess.run(check).returncode == 0

    def url(self, database="postgres", port=None):
        return f"postgresql://bridge:{PASSWORD}@127.0.0.1:{port or self.port}/{database}"

    def sql(self, statement, database="postgres"):
        command = [self.bin / "psql", "-XqAt", "-v", "ON_ERROR_STOP=1", self.url(database)]
        done = subprocess.run(command, input=statement, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def new_database(self):
        name = f"test_{uuid.uuid4().hex}"
        self.sql(f"CREATE DATABASE {name}")
        return name


class Redis(Server):
    """Keeps nothing on disk, so `stop` and `start` make a restart without data."""

    def __init__(self, *options):
        super().__init__()
        self.options = options
        self.client = redis.Redis(
            "127.0.0.1",
            self.port,
            password=PASSWORD,
            decode_responses=True,
            retry=Retry(NoBackoff(), 1),
        )

    def command(self):
        return [
            *(program("redis-server", "valkey-server"), "--bind", "127.0.0.1", "--port", self.port),
            *("--save", "", "--requirepass", PASSWORD, "--masterauth", PASSWORD, *self.options),
        ]

    def url(self, port=None):
        return f"redis://:{PASSWORD}@127.0.0.1:{port or self.port}/0"


class Sentinel(Server):
    def __init__(self, master):
        super().__init__()
        self.client = redis.Redis("127.0.0.1", self.port, password=f"{PASSWORD}-s")
        (self.folder / "sentinel.conf").write_text(f"""
            bind 127.0.0.1
            port {self.port}
            requirepass {PASSWORD}-s
            sentinel monitor main 127.0.0.1 {master.port} 1
            sentinel auth-pass main {PASSWORD}
            sentinel down-after-milliseconds main 2000
        """)

    def command(self):
        return [program("redis-server", "valkey-server"), "sentinel.conf", "--sentinel"]


class PgBouncer(Server):
    def __init__(self, postgres, pool_size=3):
        super().__init__(unprivileged=True)
        (self.folder / "users").write_text(f'"bridge" "{PASSWORD}"\n')
        settings = [
            *("[databases]", f"* = host=127.0.0.1 port={postgres.port}"),
            *("[pgbouncer]", "listen_addr = 127.0.0.1", f"listen_port = {self.port}"),
            *("auth_type = md5", "auth_file = users", "unix_socket_dir ="),
            *(
                "pool_mode = transaction",
                f"default_pool_size = {pool_size}",
                "server_round_robin = 1",
            ),
        ]
        (self.folder / "pgbouncer.ini").write_text("\n".join(settings))

    def command(self):
        return [program("pgbouncer"), "pgbouncer.ini"]
