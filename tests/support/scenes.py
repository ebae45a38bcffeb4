"""Trouble for an SRE to find, and the means of looking."""

import os
import pty
import subprocess
import termios
from contextlib import suppress

import httpx

from tests.support.deployment import MARKER, UNLIMITED
from tests.support.process import BRIDGE, environment
from tests.support.raw import RawClient
from tests.support.servers import wait_until
from tests.support.wire import PATIENCE, Endpoint

# A silent client stays connected for as long as any test looks at it.
PATIENT = UNLIMITED | {
    "tls": False,
    "log_level": "info",
    "stall_timeout": 600,
    "hello_timeout": 600,
}


async def frozen_phone(deployment, instance=None):
    """A user, and their phone, which reads nothing and whose send queue has overflowed."""
    user, instance = deployment.login(), instance or deployment.a
    phone = await RawClient.join(instance, user)
    desktop = await Endpoint.join(instance, user)
    for _ in range(1000):
        await desktop.send(phone, {"secret": MARKER, "pad": "x" * 100_000})
        await desktop.send(desktop)  # Its return paces the sender.
        if (frame := await desktop.receive())["type"] == "error":
            assert frame["error"]["code"] == "target_busy"
            return user, phone
    raise AssertionError("the queue never filled")


def get(instance, path, **options):
    url = instance.ops_url + path
    return httpx.get(url, trust_env=False, verify=False, timeout=PATIENCE, **options)


def actors(instance, **query):
    response = get(instance, "/actors", params=query)
    assert response.status_code == 200, response.text
    return response.json()["actors"]


class Terminal:
    """A `bridge` command on a pseudo-terminal."""

    def __init__(self, *arguments, columns=160, **settings):
        self._ours, self.device = pty.openpty()
        os.set_blocking(self._ours, False)
        termios.tcsetwinsize(self.device, (30, columns))
        plain = environment(**settings) | {"TERM": "xterm", "COLUMNS": str(columns), "LINES": "30"}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.device)
        self.process = subprocess.Popen([*BRIDGE, *map(str, arguments)], env=plain, **streams)
        self._written = b""

    def text(self):
        with suppress(BlockingIOError):
            self._written += os.read(self._ours, 1 << 16)
        return self._written.decode(errors="replace")

    def shows(self, text):
        wait_until(lambda: text in self.text(), f"{text!r} on the terminal")
        return self.text()

    def press(self, key):
        self._written = b""
        os.write(self._ours, key.encode())

    def exit_status(self):
        wait_until(lambda: (self.text(), self.process.poll())[1] is not None, "the command to end")
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        os.close(self._ours)
        os.close(self.device)
        self.process.wait()
