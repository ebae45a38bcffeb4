"""examples/files.py, sharing on one instance and fetching on the other."""

import asyncio
import hashlib
import os
import random
import sys

import pytest

from bridge.client import RemoteError
from examples import files

FIVE_MIB = 5 * 1024 * 1024


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "public").mkdir()
    return folder


@pytest.fixture
async def phone(cluster, join, folder):
    user = cluster.login()
    files.share(await join(cluster.a, user, "desktop"), folder)
    return await join(cluster.b, user, "phone")


def fetch(phone, path, on_progress=lambda *_: None):
    return files.fetch(phone, "desktop", str(path), on_progress)


async def test_a_5_mib_file_crosses_under_default_limits(cluster, start, folder, tmp_path):
    user, data = cluster.login(), random.Random(3).randbytes(FIVE_MIB)
    (folder / "大 file.bin").write_bytes(data)
    (folder / "\x1b[2J").mkdir()
    script = sys.executable, files.__file__
    await start(cluster.a, user, *script, "share", folder, "--name", "desktop").shows("Sharing")

    listing = await start(cluster.b, user, *script, "list", "desktop").ends()
    assert listing.out == f"   folder  \\u001b[2J\n  {FIVE_MIB}  大 file.bin\n"
    fetched = await start(cluster.b, user, *script, "fetch", "desktop", "大 file.bin").ends()
    assert (tmp_path / "大 file.bin").read_bytes() == data
    assert fetched.out == f"{hashlib.sha256(data).hexdigest()}  大 file.bin\n"
    assert "5.0/5.0 MiB" in fetched.err


async def test_what_is_too_large_or_outside_the_folder_is_refused(phone, folder, tmp_path):
    (secret := tmp_path / "public-not").write_text("secret")
    (folder / "large").write_bytes(bytes(FIVE_MIB + 1))
    (folder / "empty").touch()
    os.mkfifo(folder / "pipe")
    for link, goal in ("out", secret), ("up", tmp_path), ("in", "empty"), ("loop", "loop"):
        (folder / link).symlink_to(goal)

    outside = "../public-not", "../absent", secret, "out", "up/public-not"
    cases = dict.fromkeys(outside, "outside_folder") | {"large": "too_large", "pipe": "not_a_file"}
    cases |= {"absent": "unreadable", "a\0b": "bad_payload", "loop/../out": "outside|unreadable"}
    for path, code in cases.items():
        for method in "files.stat", "files.read":
            with pytest.raises(RemoteError, match=code):
                await phone.request("desktop", method, {"path": str(path)})
    with pytest.raises(RemoteError, match="outside_folder"):
        await phone.request("desktop", "files.list", {"path": "up"})
    assert await fetch(phone, "in") == b""
    names = [entry.name async for entry in files.entries(phone, "desktop", ".")]
    assert names == ["empty", "in", "large", "pipe"]


async def test_a_long_listing_comes_in_pages(phone, folder):
    names = [f"{n:03}" + "\1" * 252 for n in range(320)]
    for name in names:
        (folder / name).touch()
    assert [entry.name async for entry in files.entries(phone, "desktop", ".")] == names


async def test_a_file_that_changes_on_the_way_fails_its_checksum(phone, folder):
    size = files.CHUNK_BYTES * (files.CHUNKS_IN_FLIGHT + 2)
    (file := folder / "log").write_bytes(bytes(size))
    with pytest.raises(RemoteError, match="bad_checksum"):
        await asyncio.wait_for(fetch(phone, "log", lambda *_: file.write_bytes(b"1" * size)), 60)
