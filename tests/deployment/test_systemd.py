"""The systemd unit: checked by systemd's own tools, and its commands run on a real instance."""

import asyncio
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deployment.programs import OPS
from tests.support.process import Bridge
from tests.support.servers import program
from tests.support.wire import Endpoint, is_ready

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="systemd runs only on Linux")

NAME = "monkeycode-bridge@.service"
UNIT = (OPS / NAME).read_text().replace("/opt/bridge/bin", str(Path(sys.executable).parent))


def values(key):
    return re.findall(rf"^{key}=(.*)", UNIT, re.MULTILINE)


def test_systemd_accepts_it_without_a_warning_and_rates_it_as_hardened(tmp_path):
    (unit := tmp_path / NAME.replace("@", "@1")).write_text(UNIT)

    def analyze(*arguments):
        command = program("systemd-analyze"), *arguments, unit
        return subprocess.run(command, capture_output=True, text=True)

    verified = analyze("verify", "--recursive-errors=no")
    assert (verified.returncode, verified.stdout + verified.stderr) == (0, "")
    rated = analyze("security", "--offline=true", "--threshold=20")  # An exposure of 2.0 in 10.
    assert rated.returncode == 0, rated.stdout + rated.stderr


async def test_its_commands_start_reload_and_drain_workers(private, certificate, own, tmp_path):
    deployment = private(count=0, tls=certificate)
    settings = dict(deployment.settings, session_redis_url=deployment.settings["redis_url"])
    for credential in values("LoadCredential"):
        name = credential.partition(":")[0]
        (tmp_path / name).write_text(settings.pop(name) + "\n")
    for pair in " ".join(values("Environment")).replace("%d", str(tmp_path)).split():
        name, _, value = pair.partition("=")
        settings[name.removeprefix("BRIDGE_").lower()] = value
    start = re.sub(r"\d+%i", "0", *values("ExecStart")).split()
    instance = own(Bridge(command=start, **settings | {"workers": 2, "drain_seconds": 0.2}))
    instance.tls = certificate.context
    assert not instance.records("settings.unknown_variable")

    async def run(key, pid):
        command = shlex.split(values(key)[0].replace("$$", "$"))
        env = {"PATH": "/usr/bin:/bin", "BRIDGE_DRAIN_SECONDS": "0.2", "MAINPID": str(pid)}
        assert await (await asyncio.create_subprocess_exec(*command, env=env)).wait() == 0

    endpoint = await Endpoint.join(instance, user := deployment.login())
    await run("ExecReload", instance.process.pid)
    await run("ExecStop", "")  # As after a crash.
    await endpoint.sees(await Endpoint.join(instance, user))
    await run("ExecStop", instance.process.pid)
    assert await endpoint.ending() == (None, 1012)
    assert not await is_ready(instance)
    assert await asyncio.to_thread(instance.stop) == 0


def test_the_stop_timeout_outlasts_the_drain():
    drain = re.search(r"BRIDGE_DRAIN_SECONDS=(\d+)", UNIT)[1]
    pause = re.search(r"sleep (\d+)", *values("ExecStop"))[1]
    assert int(*values("TimeoutStopSec")) > int(drain) + int(pause)
