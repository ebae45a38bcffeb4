"""An installation's identity: a random machine id on disk, and a profile from the system."""

import os
import platform
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import platformdirs

from bridge import __version__
from bridge.client.errors import Misconfigured
from bridge.protocol.frames import Profile
from bridge.protocol.rules import MAX_DEVICE_NAME, MAX_PROFILE_TEXT, is_uuid

_PLATFORMS = {"Darwin": "macos", "Windows": "windows", "iOS": "ios", "Android": "android"}
_is_app_name = re.compile(r"\w[\w .-]{0,59}").fullmatch


def client_folder() -> Path:
    chosen = os.environ.get("BRIDGE_CLIENT_DIR", "").strip()
    usual = platformdirs.user_data_path("monkeycode-bridge", appauthor=False) / "client"
    return Path(os.path.expanduser(chosen or usual))


def installed_id(app: str, folder: Path | None = None) -> str:
    """Return the machine id of this installation of `app`. The first call creates it."""
    if not _is_app_name(app):
        raise Misconfigured("an app's name is up to 60 letters, digits, spaces, dots and hyphens")
    path = (folder or client_folder()) / f"{app}.machine-id"
    try:
        if not path.exists():
            _create(path)
        machine_id = path.read_text("utf-8-sig", "replace").strip()
    except OSError as error:
        raise unusable_folder(path.parent, error.strerror) from None
    if not is_uuid(machine_id):
        raise Misconfigured(f"{path} holds no machine id; delete it to become a new endpoint")
    return machine_id.lower()


def unusable_folder(folder: Path, reason: object) -> Misconfigured:
    return Misconfigured(f"cannot keep a machine id in {folder}: {reason}; set BRIDGE_CLIENT_DIR")


def _create(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # A hard link is atomic and never overwrites, so two simultaneous first runs get the same id.
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(uuid4(), file=draft, flush=True)
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            os.link(draft.name, path)


def host_name() -> str:
    return platform.node().strip() or "unnamed"


def system_profile(device_name: str | None, client_version: str | None = None) -> Profile:
    system = platform.system()
    os_version = platform.version() if system == "Windows" else platform.mac_ver()[0]
    return Profile(
        device_name=(device_name or host_name()[:MAX_DEVICE_NAME]),
        platform=_PLATFORMS.get(system, "linux"),
        os_version=(os_version or platform.release())[:MAX_PROFILE_TEXT],
        arch=platform.machine()[:MAX_PROFILE_TEXT],
        client_version=client_version or __version__,
    )
