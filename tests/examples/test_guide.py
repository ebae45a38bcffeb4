"""The programs in docs/agents.md, exactly as printed there."""

import re
import sys
from pathlib import Path

from tests.support.wire import eventually, listed

GUIDE = (Path(__file__).parents[2] / "docs/agents.md").read_text()
PROGRAMS = dict(re.findall(r"```python\n# (\w+\.py)\n(.*?)```", GUIDE, re.DOTALL))
OUTPUTS = dict(re.findall(r"```console\n\$ python (\w+\.py)\n(.*?)```", GUIDE, re.DOTALL))


async def test_every_program_runs_and_prints_what_the_guide_shows(cluster, start):
    assert len(PROGRAMS) == GUIDE.count("```python")
    assert PROGRAMS.keys() == {"greeter.py", *OUTPUTS}
    user = cluster.login()
    start(cluster.a, user, sys.executable, "-c", PROGRAMS["greeter.py"])

    async def greeter_is_online():
        return any(view["online"] for view in (await listed(cluster.b, user)).values())

    await eventually(greeter_is_online, 60)
    for name, output in OUTPUTS.items():
        program = await start(cluster.b, user, sys.executable, "-c", PROGRAMS[name]).ends()
        assert program.out == output
