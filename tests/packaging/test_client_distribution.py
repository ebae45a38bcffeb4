"""`monkeycode-bridge-client`, which packaging/client builds from the same sources."""

import asyncio
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import Distribution, distribution
from pathlib import Path

from packaging.requirements import Requirement

from bridge import __version__
from bridge.testing import Bridge

ROOT = Path(__file__).parents[2]
CLIENT = ROOT / "packaging/client"

USES_THE_LIBRARY = """
import importlib, pkgutil
import bridge.client, python_socks.async_.asyncio, socksio
from bridge.testing import Bridge, make_message

for module in pkgutil.walk_packages(bridge.client.__path__, "bridge.client."):
    importlib.import_module(module.name)
print(make_message({"a": 1}).payload)
Bridge()
"""


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


def test_the_two_distributions_are_in_step():
    whole, client = project(ROOT), project(CLIENT)
    assert client["version"] == __version__
    assert set(client["dependencies"]) < set(whole["dependencies"])
    for key in "requires-python", "scripts", "entry-points":
        assert client[key] == whole[key]


def build(target, source, output):
    command = sys.executable, "-m", "hatchling", "build", "-t", target, "-d", output
    subprocess.run(command, cwd=source, check=True)
    [built] = output.iterdir()
    return built


def link_dependencies(requirements, site, extras=()):
    """Give `site` only these packages and what they require, taken from this environment."""
    for wanted in map(Requirement, requirements):
        if not wanted.marker or any(wanted.marker.evaluate({"extra": e}) for e in ("", *extras)):
            found = distribution(wanted.name)
            for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (site / name).exists():
                    (site / name).symlink_to(found.locate_file(name))
            link_dependencies(found.requires or (), site, wanted.extras)


async def test_the_wheel_works_with_only_its_declared_dependencies(tmp_path):
    wheel = build("wheel", CLIENT, tmp_path / "wheel")
    shutil.unpack_archive(build("sdist", CLIENT, tmp_path / "sdist"), tmp_path / "source")
    [unpacked] = (tmp_path / "source").iterdir()
    assert build("wheel", unpacked, tmp_path / "again").read_bytes() == wheel.read_bytes()
    shutil.unpack_archive(wheel, site := tmp_path / "site", "zip")
    [info] = site.glob("*.dist-info")
    link_dependencies(Distribution.at(info).requires, site)

    with Bridge() as bridge:
        user = bridge.login()
        environment = {"BRIDGE_URL": bridge.url, "BRIDGE_COOKIE": user.cookie}
        environment |= {"PYTHONPATH": str(site), "BRIDGE_CLIENT_DIR": str(tmp_path / "ids")}

        async def python(*arguments):
            command = sys.executable, "-S", *arguments  # -S hides this environment's packages.
            options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
            done = await asyncio.to_thread(subprocess.run, command, **options)
            return done.returncode, done.stdout + done.stderr

        desktop = bridge.agent(user, "desktop")

        @desktop.on_request("double")
        async def double(request):
            return {"n": 2 * request.payload["n"]}

        async with desktop:
            call = "call", "desktop", "double", '{"n": 21}', "--json"
            assert await python("-m", "bridge", *call) == (0, '{"n":42}\n')
        status, output = await python("-m", "bridge", "endpoints", "list")
        assert status == 0 and "desktop" in output, output
        status, output = await python("-m", "bridge", "probe", "--timeout", "60")
        assert status == 0 and output.startswith("ok: "), output

    status, output = await python("-m", "bridge", "dev")
    assert status == 1 and output.startswith("bridge: `bridge dev` needs the server")
    _, output = await python("-c", USES_THE_LIBRARY)
    assert output.startswith("{'a': 1}\n")
    assert "ImportError: bridge.testing.Bridge needs the server" in output
