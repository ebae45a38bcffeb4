"""Packs the TypeScript client, and installs it as its README says."""

import json
import shutil
import subprocess
from pathlib import Path

SDK = Path(__file__).parents[2] / "sdk" / "typescript"
TOOLS = SDK / "node_modules"  # `ops/test` installs them.
PACKAGE = json.loads((SDK / "package.json").read_text())


def run(folder, *command, **options):
    done = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, timeout=100, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pack(folder):
    """It builds in a copy, since several test processes may do this at once."""
    shutil.copytree(
        SDK, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("node_modules", "dist")
    )
    (folder / "node_modules").symlink_to(TOOLS)
    run(folder, "npm", "pack")
    [tarball] = folder.glob("*.tgz")
    return tarball


def new_project(folder, tarball, *others):
    (folder / "package.json").write_text('{"type": "module"}')
    pinned = [f"{name}@{PACKAGE['devDependencies'][name]}" for name in others]
    run(folder, "npm", "install", "--prefer-offline", "--no-audit", "--no-fund", tarball, *pinned)
    return folder


def compile_strictly(project, *arguments):
    run(
        project,
        TOOLS / ".bin/tsc",
        "--strict",
        "--skipDefaultLibCheck",
        "--module",
        "nodenext",
        *arguments,
    )
