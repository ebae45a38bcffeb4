"""`python -m tests.http.transport.autobahn PYTHON2`: the Autobahn suite against our transport.

The suite needs Python 2.7 with pip, and is installed into a temporary folder.
"""

import argparse
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

from tests.support.servers import Server

SECTIONS = (1, 2, 3, 4, 5, 6, 7, 10)
PASSES = {"OK", "NON-STRICT", "INFORMATIONAL"}


class EchoServer(Server):
    def command(self):
        root = Path(__file__).parents[3]
        return [
            "env",
            f"PYTHONPATH={root}",
            sys.executable,
            "-m",
            "tests.http.transport.echo",
            self.port,
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python2", help="a Python 2.7 interpreter")
    python2 = parser.parse_args().python2
    with EchoServer() as server:
        suite, reports, spec = (server.folder / name for name in ("suite", "reports", "spec.json"))
        install = [python2, "-m", "pip", "install", "--quiet", "--target", suite]
        subprocess.run([*install, "autobahntestsuite"], check=True)
        (suite / "zope/__init__.py").touch()  # A --target folder gets no namespace packages.
        plan = {
            "outdir": str(reports),
            "servers": [{"agent": "bridge", "url": f"ws://127.0.0.1:{server.port}"}],
            "cases": [f"{section}.*" for section in SECTIONS],
        }
        spec.write_text(json.dumps(plan))
        subprocess.run(
            [python2, suite / "bin/wstest", "--mode", "fuzzingclient", "--spec", spec],
            env=os.environ | {"PYTHONPATH": str(suite)},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        results = json.loads((reports / "index.json").read_text())["bridge"]

    verdicts = {case: (r["behavior"], r["behaviorClose"]) for case, r in results.items()}
    failed = [case for case, verdict in verdicts.items() if not PASSES.issuperset(verdict)]
    print(dict(Counter(behaviour for behaviour, _ in verdicts.values())))
    print("Non-strict:", *(case for case, verdict in verdicts.items() if "NON-STRICT" in verdict))
    print(f"{len(results)} cases, {len(failed)} failed", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
