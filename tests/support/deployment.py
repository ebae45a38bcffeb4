"""Instances with their stores and logged-in users, on either set of back ends."""

import json
import sqlite3
import ssl
import tempfile
import uuid
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import trustme

from tests.support.process import Bridge
from tests.support.servers import PASSWORD

# In every payload that the test client sends, unless a test passes its own.
MARKER = "payload-marker-5e3c"
# Cookies begin with this, so that one search finds any of them in the output.
COOKIE_MARKER = "c00c1e5e"
PUBLIC_URL = "https://monkeycode.example.com"

BRISK = {"heartbeat_interval": 0.5, "heartbeat_timeout": 1.5, "lease_ttl": 3}
DEFAULT_TIMING = dict.fromkeys(BRISK)
# Unlike `BRISK`, this closes nobody when the test's own process is slow to answer a ping.
FREQUENT_HEARTBEAT = {"heartbeat_interval": 0.5}
# For clients that answer no ping. Even by default the first may come at once, and allows 10 s.
NO_PONG_DEADLINE = {"heartbeat_timeout": 600, "lease_ttl": 700}
UNLIMITED = {
    "endpoint_message_rate": 1e9,
    "user_message_rate": 1e9,
    "endpoint_byte_rate": "1000GiB",
    "user_byte_rate": "1000GiB",
    "user_connect_rate": 1e6,
    "user_request_rate": 1e6,
}


@dataclass(frozen=True)
class User:
    id: str
    cookie: str

    @classmethod
    def new(cls, id=None):
        return cls(id or str(uuid.uuid4()), COOKIE_MARKER + str(uuid.uuid4())[8:])

    @property
    def headers(self):
        return {"Cookie": f"monkeycode_ai_session={self.cookie}"}


def log_in(redis, user, **session):
    """Write a session as MonkeyCode's backend does. `redis` is a client or a pipeline."""
    session = {"id": user.id, "name": "test", "role": "individual", "is_blocked": False} | session
    redis.hset(f"monkeycode_ai_session:{user.id}", user.cookie, json.dumps(session))
    redis.set(f"lookup:monkeycode_ai_session:{user.cookie}", user.id)
    return user


class Certificate:
    """A private CA, and a certificate from it for loopback."""

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="bridge-")
        self.ca, self.cert, self.key = (Path(self._folder.name, n) for n in ("ca", "cert", "key"))
        authority = trustme.CA()
        issued = authority.issue_cert("127.0.0.1", "localhost")
        authority.cert_pem.write_to_path(self.ca)
        issued.cert_chain_pems[0].write_to_path(self.cert)
        issued.private_key_pem.write_to_path(self.key)
        self.context = ssl.create_default_context(cafile=self.ca)


class Deployment:
    def __init__(self):
        self.instances = []
        self._checked = {}

    @property
    def a(self):
        return self.instances[0]

    @property
    def b(self):
        """Another instance, where there is one."""
        return self.instances[min(1, len(self.instances) - 1)]

    def records(self, event, **facts):
        return [record for each in self.instances for record in each.records(event, **facts)]

    def check_output(self, crashes_allowed=False):
        """Nothing secret, and no crash, in what the instances have written since the last check."""
        for instance in self.instances:
            output = instance.stderr(self._checked.get(instance, 0))
            self._checked[instance] = self._checked.get(instance, 0) + len(output)
            forbidden = [MARKER, COOKIE_MARKER, PASSWORD, "Traceback"]
            forbidden += [] if crashes_allowed else ['"exception"']
            for word in forbidden:
                at = output.find(word)
                assert at < 0, output[max(0, at - 200) : at + 2000]

    def close(self):
        for instance in self.instances:
            instance.kill()


class Production(Deployment):
    """`bridge serve`, over WSS with `tls` and otherwise over plain loopback."""

    def __init__(self, postgres, redis, *, count=2, tls=None, sessions=None, **settings):
        super().__init__()
        self.postgres, self.redis, self.sessions = postgres, redis, sessions or redis
        self.tls = tls
        self.database = postgres.new_database()
        self.prefix = f"bridge-{uuid.uuid4().hex[:8]}"
        self.settings = {
            "database_url": postgres.url(self.database),
            "redis_url": redis.url(),
            "session_redis_url": sessions and sessions.url(),
            "redis_prefix": self.prefix,
            "public_url": PUBLIC_URL,
            "allow_insecure_loopback": not tls,
            "tls_cert": tls and tls.cert,
            "tls_key": tls and tls.key,
            "log_level": "debug",
        } | settings
        try:
            for instance in [self.launch() for _ in range(count)]:
                instance.wait_until_started()
        except BaseException:
            self.close()
            raise

    def launch(self, **settings):
        self.instances.append(instance := Bridge("serve", **self.settings | settings))
        instance.tls = self.tls and self.tls.context
        return instance

    def add_instance(self, **settings):
        return self.launch(**settings).wait_until_started()

    def login(self, id=None, **session):
        return log_in(self.sessions.client, User.new(id), **session)

    def logout(self, user):
        self.sessions.client.hdel(f"monkeycode_ai_session:{user.id}", user.cookie)
        self.sessions.client.delete(f"lookup:monkeycode_ai_session:{user.cookie}")


class Development(Deployment):
    """`bridge dev`: one instance, which is both `a` and `b`."""

    def __init__(self, **settings):
        super().__init__()
        self._folder = tempfile.TemporaryDirectory(prefix="bridge-")
        instance = Bridge(
            "dev", "--data-dir", self._folder.name, **{"log_level": "debug"} | settings
        )
        self.instances.append(instance.__enter__())

    def login(self, id=None):
        user = User.new(id)
        self._sql("INSERT INTO sessions VALUES (?, ?)", user.cookie, user.id)
        return user

    def logout(self, user):
        self._sql("DELETE FROM sessions WHERE cookie = ?", user.cookie)

    def _sql(self, statement, *values):
        with closing(sqlite3.connect(Path(self._folder.name, "bridge.sqlite3"))) as sql, sql:
            sql.execute(statement, values)
