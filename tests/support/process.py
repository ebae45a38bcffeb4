"""A bridge as its users run it: a process, seen through its output and its ports."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.servers import freeze, wait_until

BRIDGE = (sys.executable, "-m", "bridge")


def environment(**settings):
    """The caller's environment, with these as its only `BRIDGE_` variables."""
    inherited = {name: text for name, text in os.environ.items() if not name.startswith("BRIDGE_")}
    ours = {f"BRIDGE_{name.upper()}": str(v) for name, v in settings.items() if v is not None}
    return inherited | ours


def run_bridge(*arguments, **settings):
    """Run a command to its end."""
    command = [*BRIDGE, *map(str, arguments)]
    env = environment(**settings)
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)


class Bridge:
    def __init__(self, *arguments, command=BRIDGE, cwd=None, **settings):
        self.arguments, self.settings = arguments, settings
        self.tls = None  # An SSL context that trusts this instance, for clients.
        self._folder = tempfile.TemporaryDirectory(prefix="bridge-")
        self._out, self._err = Path(self._folder.name, "out"), Path(self._folder.name, "err")
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.process = subprocess.Popen(
                [*map(str, command), *map(str, arguments)],
                env=environment(**{"port": 0, "ops_port": 0} | settings),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                cwd=cwd,
            )

    def wait_until_started(self):
        def started():
            assert self.process.poll() is None, self.stderr()
            return self.records("bridge.started")

        record = wait_until(started, "the bridge to start")[0]
        self.url, self.ops_url = record["url"], record["ops_url"]
        self.port = int(self.url.rpartition(":")[2])
        return self

    def exports(self):
        """What `bridge dev` printed."""
        wait_until(lambda: "BRIDGE_COOKIE" in self.stdout(), "the exports")
        return dict(re.findall(r"^export (\w+)=(\S+)$", self.stdout(), re.MULTILINE))

    def stdout(self):
        return self._out.read_text()

    def stderr(self, start=0):
        with self._err.open("rb") as output:
            output.seek(start)
            return output.read().decode(errors="replace")

    def records(self, event, **facts):
        lines = self.stderr().split("\n")[:-1]
        found = (json.loads(line) for line in lines if f'"{event}"' in line)
        return [r for r in found if r["event"] == event and facts.items() <= r.items()]

    def metric(self, name, **labels):
        """The sum of the matching series."""
        text = httpx.get(f"{self.ops_url}/metrics", trust_env=False, verify=False, timeout=15).text
        samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
        values = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
        assert values, f"no series {name} {labels}"
        return sum(values)

    def resident_bytes(self):
        return psutil.Process(self.process.pid).memory_info().rss

    def freeze(self):
        freeze(psutil.Process(self.process.pid))

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def stop(self):
        self.process.terminate()
        return self.process.wait(15)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        try:
            return self.wait_until_started()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_):
        self.kill()
