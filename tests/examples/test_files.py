"""examples/files.py, sharing on one instance and fetching on the other."""

import hashlib
import os
import random
import sys

import pytest

from bridge.client import RemoteError
from examples import files
from tests.support.proxy import Proxy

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


async def names(phone, path="."):
    return [entry["name"] async for entry in phone.stream("desktop", "files.list", {"path": path})]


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
        with pytest.raises(RemoteError, match=code):
            await files.fetch(phone, "desktop", str(path))
    for path, code in ("up", "outside_folder"), (7, "bad_payload"):
        with pytest.raises(RemoteError, match=code):
            await names(phone, path)
    assert await files.fetch(phone, "desktop", "in") == b""
    assert await names(phone) == ["empty", "in", "large", "pipe"]


async def test_a_listing_may_be_longer_than_a_frame(phone, folder):
    expected = [f"{n:03}" + "\1" * 252 for n in range(320)]
    for name in expected:
        (folder / name).touch()
    assert await names(phone) == expected


async def test_a_file_that_differs_from_its_header_fails_its_checksum(phone):
    @phone.on_stream("files.read")
    async def read(request):
        yield {"size": 1, "sha256": hashlib.sha256(b"a").hexdigest()}
        yield {"data": "Yg=="}

    with pytest.raises(RemoteError, match="bad_checksum"):
        await files.fetch(phone, "phone", "any")


async def test_a_file_crosses_a_slow_link(cluster, join, own, folder):
    """50 kB/s with 300 ms each way. Set SLOW_FILE_BYTES to try the full 5 MiB."""
    user, link = cluster.login(), own(Proxy(cluster.b.port))
    data = random.Random(4).randbytes(int(os.environ.get("SLOW_FILE_BYTES", "100000")))
    (folder / "file").write_bytes(data)
    files.share(await join(cluster.a, user, "desktop"), folder)
    phone = await join(cluster.b, user, "phone", url=f"https://127.0.0.1:{link.port}")
    link.delay, link.rate = 0.3, 50_000
    assert await files.fetch(phone, "desktop", "file") == data
    link.delay = 0
