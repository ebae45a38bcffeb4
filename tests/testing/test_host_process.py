"""`bridge.testing` in other people's processes and pytest runs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

GUIDE = (Path(__file__).parents[2] / "docs/testing.md").read_text()
[EXAMPLE] = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)

LEAVES_NO_TRACE = """
import asyncio, gc, logging, resource, signal, threading
import psutil, structlog
from bridge.testing import Bridge

resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
logging.getLogger("uvicorn.access").addHandler(logging.StreamHandler())
logging.getLogger("uvicorn.access").setLevel(logging.INFO)

def state():
    loggers = map(logging.getLogger, ["", "uvicorn", "uvicorn.access", "bridge.server"])
    return (
        [signal.getsignal(number) for number in signal.valid_signals()],
        gc.get_freeze_count(), gc.get_threshold(), gc.isenabled(), gc.callbacks[:],
        resource.getrlimit(resource.RLIMIT_NOFILE),
        [(each.level, each.handlers[:], each.propagate) for each in loggers],
        logging.getLevelNamesMapping(), structlog.is_configured(),
        asyncio.all_tasks(), threading.enumerate(), psutil.Process().num_fds(),
    )

async def main():
    before = state()
    for _ in range(2):
        with Bridge() as bridge:
            user = bridge.login()
            address = bridge.url.removeprefix("http://").split(":")
            reader, idle = await asyncio.open_connection(*address)
            idle.write(b"GET /healthz HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n")
            assert b"200" in await reader.readline()
            async with bridge.agent(user):
                await bridge.logout(user)
            left_open = await bridge.agent(bridge.login()).__aenter__()
        await left_open.close()
        await reader.read()
        idle.close()
        await idle.wait_closed()
    assert state() == before, (before, state())

logging.getLogger("bridge.client").setLevel(logging.ERROR)
asyncio.run(main())
"""


def python(folder, *arguments):
    environment = {"HOME": str(folder), "PATH": os.environ["PATH"]}
    command = sys.executable, *arguments
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_the_process_is_left_as_it_was_found(tmp_path):
    assert python(tmp_path, "-W", "error::ResourceWarning", "-c", LEAVES_NO_TRACE) == ""
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("plugin", "absent"), [("asyncio", "anyio"), ("anyio", "asyncio")])
def test_the_guide_passes_with_no_configuration(tmp_path, plugin, absent):
    (tmp_path / "test_guide.py").write_text(EXAMPLE.replace("mark.asyncio", f"mark.{plugin}"))
    assert "2 passed" in python(tmp_path, "-m", "pytest", "-p", f"no:{absent}")


def test_a_project_with_its_own_bridge_module_is_not_disturbed(tmp_path):
    (tmp_path / "bridge.py").write_text("SPAN = 3")
    (tmp_path / "test_other.py").write_text(
        "import sys\n"
        "def test_it():\n"
        "    assert 'pytest_monkeycode_bridge' in sys.modules and 'bridge' not in sys.modules\n"
        "    import bridge\n"
        "    assert bridge.SPAN == 3\n"
    )
    assert "1 passed" in python(tmp_path, "-m", "pytest")
