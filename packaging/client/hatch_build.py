"""Puts the client's share of the repository's `src` folder into a wheel or an sdist."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCES = (
    "bridge/__init__.py",
    "bridge/__main__.py",
    "bridge/cli",
    "bridge/client",
    "bridge/installed.py",
    "bridge/network_errors.py",
    "bridge/protocol",
    "bridge/py.typed",
    "bridge/testing",
    "bridge/variables.py",
    "pytest_monkeycode_bridge.py",
)


class ClientSources(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # It would install copies, which no edit would reach.
            raise ValueError("for an editable install, use the repository's root")
        root = Path(self.root)
        is_unpacked_sdist = (root / "PKG-INFO").exists()
        folder = (root if is_unpacked_sdist else root.parents[1]) / "src"
        prefix = "src/" if self.target_name == "sdist" else ""
        build_data["force_include"] |= {str(folder / name): prefix + name for name in SOURCES}
