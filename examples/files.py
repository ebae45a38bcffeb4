"""Share a folder with your other endpoints, and fetch files from it.

    python examples/files.py share ~/Public --name desktop
    python examples/files.py list desktop
    python examples/files.py fetch desktop notes/plan.md

The methods are this example's own; the bridge knows nothing of files.

    files.list  {path, start}   ->  {entries: [{name, size}], next}    A folder's size is null.
    files.stat  {path}          ->  {size, sha256}
    files.read  {path, offset}  ->  {data}                             One chunk, in Base64.
"""

import argparse
import asyncio
import base64
import hashlib
import os
import stat
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO, TypeVar

import msgspec
from msgspec import Struct
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress

from bridge.client import Agent, BridgeError, Message, Payload, RemoteError, printable

MAX_FILE_BYTES = 5 * 1024 * 1024
CHUNK_BYTES = 180 * 1024  # 240 KiB in Base64, which leaves room in a frame.
CHUNKS_IN_FLIGHT = 8
PAGE_ENTRIES = 150  # A page fits a frame even if every name is 255 escaped characters.

T = TypeVar("T")


class Query(Struct):
    path: str = "."
    start: int = 0
    offset: int = 0


class Entry(Struct):
    name: str
    size: int | None


class Page(Struct):
    entries: list[Entry]
    next: int | None


class FileInfo(Struct):
    size: int
    sha256: str


def parse(payload: Payload, shape: type[T]) -> T:
    try:
        return msgspec.convert(payload, shape)
    except ValueError:
        raise RemoteError("bad_payload", f"the payload is not a valid {shape.__name__}") from None


def check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise RemoteError("too_large", "the file is over 5 MiB")


# The side that shares.


class SharedFolder:
    def __init__(self, root: Path) -> None:
        self._root = root.resolve(strict=True)

    def list(self, query: Query) -> Page:
        folder = self._inside(query.path)
        names, end = sorted(os.listdir(folder)), query.start + PAGE_ENTRIES
        entries = []
        for name in names[query.start : end]:
            with suppress(OSError, RemoteError):  # An entry that cannot be fetched is not listed.
                info = self._inside(folder / name).stat()
                entries.append(Entry(name, None if stat.S_ISDIR(info.st_mode) else info.st_size))
        return Page(entries, end if end < len(names) else None)

    def stat(self, query: Query) -> FileInfo:
        with self._open(query.path) as file:
            data = file.read(MAX_FILE_BYTES)
        return FileInfo(len(data), hashlib.sha256(data).hexdigest())

    def read(self, query: Query) -> Payload:
        with self._open(query.path) as file:
            file.seek(min(query.offset, MAX_FILE_BYTES))
            return {"data": base64.b64encode(file.read(CHUNK_BYTES)).decode()}

    def _inside(self, path: str | Path) -> Path:
        # Links are followed before the check, and the answer is the same whether or not it exists.
        real = Path(os.path.realpath(self._root / path))
        if not real.is_relative_to(self._root):
            raise RemoteError("outside_folder", "the path leaves the shared folder")
        # `realpath` stops at a loop of links, and leaves any links after it unresolved.
        if Path(os.path.realpath(real, strict=True)) != real:
            raise RemoteError("outside_folder", "the path leaves the shared folder")
        return real

    @contextmanager
    def _open(self, path: str) -> Iterator[BinaryIO]:
        real = self._inside(path)
        if not real.is_file():  # Opening a named pipe would wait for ever.
            raise RemoteError("not_a_file", "that is not a regular file")
        with real.open("rb") as file:
            check_size(os.fstat(file.fileno()).st_size)
            yield file


def share(agent: Agent, folder: Path) -> None:
    def handler(work: Callable[[Query], object]) -> Callable[[Message], Awaitable[object]]:
        async def handle(request: Message) -> object:
            try:
                return await asyncio.to_thread(work, parse(request.payload, Query))
            except OSError as error:
                raise RemoteError("unreadable", str(error.strerror)) from None
            except ValueError:
                raise RemoteError("bad_payload", "that is not a path") from None

        return handle

    shared = SharedFolder(folder)
    agent.on_request("files.list")(handler(shared.list))
    agent.on_request("files.stat")(handler(shared.stat))
    agent.on_request("files.read")(handler(shared.read))


# The side that fetches.


async def entries(agent: Agent, owner: str, path: str) -> AsyncIterator[Entry]:
    start: int | None = 0
    while start is not None:
        page = parse(await agent.request(owner, "files.list", Query(path, start)), Page)
        for entry in page.entries:
            yield entry
        start = page.next


async def fetch(
    agent: Agent, owner: str, path: str, on_progress: Callable[[int, int], object]
) -> bytes:
    info = parse(await agent.request(owner, "files.stat", Query(path)), FileInfo)
    check_size(info.size)
    chunks: dict[int, bytes] = {}
    offsets = iter(range(0, info.size, CHUNK_BYTES))

    async def fetch_chunks() -> None:
        for offset in offsets:  # The tasks share this iterator, so each offset is fetched once.
            answer = await agent.request(owner, "files.read", Query(path, offset=offset))
            chunks[offset] = base64.b64decode(answer["data"])
            on_progress(sum(map(len, chunks.values())), info.size)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(CHUNKS_IN_FLIGHT):
                group.create_task(fetch_chunks())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    data = b"".join(chunks[offset] for offset in sorted(chunks))
    if hashlib.sha256(data).hexdigest() != info.sha256:
        raise RemoteError("bad_checksum", "the file changed while it was being fetched")
    return data


# The command line.


async def run_share(arguments: argparse.Namespace) -> None:
    os.scandir(arguments.folder).close()  # This fails at once if the folder cannot be read.
    agent = Agent("example-share", device_name=arguments.name)
    share(agent, arguments.folder)
    async with agent:
        print(f"Sharing as {printable(arguments.name)} ({agent.machine_id})", flush=True)
        await agent.serve_forever()


async def run_list(arguments: argparse.Namespace) -> None:
    async with Agent("example-fetch", device_name="fetch", fail_fast=True) as agent:
        async for entry in entries(agent, arguments.owner, arguments.path):
            size = "folder" if entry.size is None else entry.size
            print(f"{size:>9}  {printable(entry.name)}")


async def run_fetch(arguments: argparse.Namespace) -> None:
    output = arguments.output or Path(PurePosixPath(arguments.path).name)
    async with Agent("example-fetch", device_name="fetch", fail_fast=True) as agent:
        with Progress(BarColumn(), DownloadColumn(True), console=Console(stderr=True)) as progress:
            bar = progress.add_task("", total=None)
            data = await fetch(
                agent,
                arguments.owner,
                arguments.path,
                lambda done, size: progress.update(bar, completed=done, total=size),
            )
    with output.open("xb") as file:  # Mode "x" refuses to overwrite an existing file.
        file.write(data)
    print(f"{hashlib.sha256(data).hexdigest()}  {printable(str(output))}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Share a folder, or fetch from one.")
    commands = parser.add_subparsers(required=True, metavar="share | list | fetch")
    command = commands.add_parser("share", help="share a folder until interrupted")
    command.add_argument("folder", type=Path)
    command.add_argument("--name", default="files", help="this endpoint's name (default: files)")
    command.set_defaults(run=run_share)
    command = commands.add_parser("list", help="list a shared folder")
    command.add_argument("owner", help="the endpoint that shares")
    command.add_argument("path", nargs="?", default=".")
    command.set_defaults(run=run_list)
    command = commands.add_parser("fetch", help="fetch a file and print its SHA-256")
    command.add_argument("owner", help="the endpoint that shares")
    command.add_argument("path")
    command.add_argument("output", nargs="?", type=Path, help="default: its name, in this folder")
    command.set_defaults(run=run_fetch)
    arguments = parser.parse_args()
    try:
        asyncio.run(arguments.run(arguments))
    except (BridgeError, OSError) as error:
        sys.exit(printable(str(error)))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
