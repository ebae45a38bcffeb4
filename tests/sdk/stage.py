"""Plays the steps of a scenario. The head of scenarios.toml describes them."""

import itertools
import json
import subprocess
import tempfile
import threading
import time
import uuid
from concurrent.futures import Future
from contextlib import ExitStack

from websockets.sync.client import connect

from bridge.protocol.rules import CONNECT_PATH
from tests.support.deployment import COOKIE_MARKER, MARKER, PUBLIC_URL
from tests.support.proxy import Proxy, every_link
from tests.support.wire import hello

PATIENCE = 30


class Driver:
    """A process that holds agents of one client, and carries out steps with them."""

    def __init__(self, *command):
        self._ids, self._answers = itertools.count(), {}
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process = subprocess.Popen(command, **pipes)
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        for line in self._process.stdout:
            answer = json.loads(line)
            self._answers.pop(answer.pop("id")).set_result(answer)
        for answer in self._answers.values():
            answer.set_exception(AssertionError(f"the driver ended: {self.log()[-2000:]}"))

    def begin(self, step):
        self._answers[number := next(self._ids)] = answer = Future()
        self._process.stdin.write(json.dumps(step | {"id": number}).encode() + b"\n")
        self._process.stdin.flush()
        return answer

    def log(self):
        with open(self._log.name) as log:
            return log.read()

    def close(self):
        self._process.kill()
        self._process.wait()
        self._log.close()


class Front(Proxy):
    """A proxy before a real bridge, for the endings that the bridge gives only under a fault."""

    _response = None
    _is_refusing_once = False

    def close_with(self, code):
        frame = b"\x88\x02" + code.to_bytes(2)
        self._on_links(every_link, lambda link: link.writers[0].write(frame))

    def answer_with(self, status, body="", retry_after=0):
        head = f"HTTP/1.1 {status} No\r\nRetry-After: {retry_after}\r\nConnection: close"
        self._response = f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        self.cut()

    def refuse_once(self):
        self._is_refusing_once = True

    def freeze_links(self):
        """The present links pass nothing more, but new ones work."""
        self.black_hole(lambda _: True)

    def limit(self, rate):
        self.rate = rate

    def heal(self):
        self._response = None
        super().heal()

    async def _relay(self, reader, writer):
        if self._is_refusing_once:
            self._is_refusing_once = False
            return writer.transport.abort()
        if (response := self._response) is None:
            return await super()._relay(reader, writer)
        await reader.read(65536)
        writer.write(response)
        writer.close()
        return None


def fits(actual, expected):
    """A table needs only the keys that it names. A few keys compare, as `at_least` does."""
    match expected:
        case {"at_least": least}:
            return actual >= least
        case {"at_most": most}:
            return actual <= most
        case {"holds": part}:
            return part in str(actual)
        case {"exactly": value}:
            return actual == value
        case dict():
            return isinstance(actual, dict) and all(
                key in actual and fits(actual[key], value) for key, value in expected.items()
            )
        case list():
            is_as_long = isinstance(actual, list) and len(actual) == len(expected)
            return is_as_long and all(map(fits, actual, expected))
    return actual == expected


class Stage:
    """One user. Agent `b` uses the second driver and instance, and all others the first."""

    def __init__(self, deployment, front, first, second):
        self.deployment, self.front, self.drivers = deployment, front, (first, second)
        self.user = self._first_login = deployment.login()
        self.names = {name: str(uuid.uuid4()) for name in ("a", "b", "c", "id", "nobody")}
        self.names |= {"secret": MARKER, "surrogate": "\ud800", "null": None}
        self._agents, self._begun = set(), []
        self._raw, self._sockets = None, ExitStack()

    def play(self, steps):
        # The proxy runs in this process, so a pause here would bunch up what a client has paced.
        uses_front = any("front" in step for step in steps)
        self._port = self.front.port if uses_front else self.deployment.a.port
        try:
            for number, step in enumerate(steps, 1):
                try:
                    self._step(self._expand(step))
                except (AssertionError, TimeoutError) as error:
                    error.add_note(f"in step {number}: {step}")
                    raise
        finally:
            self._sockets.close()
            for ending in [self._begin({"who": who, "do": "close"}) for who in self._agents]:
                ending.result(PATIENCE)
        for driver in self.drivers:
            assert MARKER not in (log := driver.log()) and COOKIE_MARKER not in log

    def _step(self, step):
        match step:
            case {"front": action, **arguments}:
                getattr(self.front, action)(**arguments)
            case {"user": "logout"}:
                self.deployment.logout(self.user)
            case {"user": "end_first_login"}:
                self.deployment.logout(self._first_login)
            case {"user": "login"}:
                self.user = self.deployment.login(self.user.id)
            case {"raw": "join"}:
                url = f"ws://127.0.0.1:{self.deployment.b.port}{CONNECT_PATH}"
                socket = connect(url, additional_headers=self.user.headers, proxy=None)
                self._raw = self._sockets.enter_context(socket)
                self._raw.send(json.dumps(hello(self.names["b"], device_name="b")))
            case {"raw": "receive", "method": method}:
                while (frame := json.loads(self._raw.recv(PATIENCE))).get("method") != method:
                    pass
                self.names |= {
                    "request": frame["message_id"],
                    "stream": frame["payload"].get("stream"),
                }
            case {"raw": kind, **fields}:
                ids = {"message_id": str(uuid.uuid4()), "target": self.names["a"]}
                self._raw.send(json.dumps({"type": kind} | ids | fields))
            case {"sleep": seconds}:
                time.sleep(seconds)
            case {"until": expected}:
                deadline = time.monotonic() + PATIENCE
                while not fits(seen := self._look(step), expected):
                    assert time.monotonic() < deadline, str(seen)[-1500:]
                    time.sleep(0.02)
            case {"shows": expected}:
                assert fits(seen := self._look(step), expected), str(seen)[-1500:]
            case {"meanwhile": True}:
                self._begun.append(self._begin(step))
            case _:
                answer = self._begun.pop() if step["do"] == "await" else self._begin(step)
                outcome = answer.result(PATIENCE)
                key = "raises" if "raises" in step else "gives"
                assert key in outcome, str(outcome)[:1500]
                assert key not in step or fits(outcome[key], step[key]), str(outcome)[:1500]

    def _look(self, step):
        return self._begin({"who": step.get("who", "a"), "do": "look"}).result(PATIENCE)["gives"]

    def _begin(self, step):
        who = step.get("who", "a")
        self._agents.add(who)
        defaults = {
            "url": self.deployment.b.url if who == "b" else f"http://127.0.0.1:{self._port}",
            "public_url": PUBLIC_URL,
            "cookie": self.user.cookie,
            "machine_id": self.names.get(who),
            "name": who,
            "backoff": 0.02,
            "to": self.names["a" if who == "b" else "b"],
        }
        return self.drivers[who == "b"].begin(defaults | step | {"who": who + self.user.id})

    def _expand(self, value):
        match value:
            case {"range": count}:
                return list(range(count))
            case {"repeat": text, "times": times}:
                return self._expand(text) * times
            case dict():
                return {key: self._expand(each) for key, each in value.items()}
            case list():
                return [self._expand(each) for each in value]
            case str() if value.startswith("$"):
                return self.names[value[1:]]
        return value
