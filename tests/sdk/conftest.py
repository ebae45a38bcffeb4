"""Every test here uses the TypeScript client as `npm pack` ships it, in a project of its own."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.sdk import npm
from tests.sdk.stage import Driver

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def tarball(tmp_path_factory):
    return npm.pack(tmp_path_factory.mktemp("pack"))


@pytest.fixture(scope="session")
def drivers(tarball, tmp_path_factory):
    project = npm.new_project(
        tmp_path_factory.mktemp("drivers"), tarball, "ws", "@types/ws", "@types/node"
    )
    shutil.copytree(HERE / "typescript", project, dirs_exist_ok=True)
    npm.compile_strictly(project, "--skipLibCheck", "--lib", "es2022", "driver.ts")
    running = {
        "python": Driver(sys.executable, HERE / "driver.py"),
        "node": Driver("node", project / "driver.js"),
        "phone": Driver("node", project / "driver.js", "phone"),
    }
    yield running
    for driver in running.values():
        driver.close()
