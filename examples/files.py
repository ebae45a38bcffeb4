"""Share a folder with your other endpoints, and fetch files from it.

    python examples/files.py share ~/Public --name desktop
    python examples/files.py list desktop
    python examples/files.py fetch desktop notes/plan.md

The methods are this example's own; the bridge knows nothing of files.

    stream  files.list  {path}  ->  {name, size} for each entry. A folder's size is null.
    stream  files.read  {path}  ->  {size, sha256}, then {data} for each chunk, in Base64.
"""

import argparse
import asyncio
import os
import sys
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress

from bridge.client import Agent, BridgeError, Message, Payload, RemoteError, printable

MAX_FILE_BYTES = 5 * 1024 * 1024
CHUNK_BYTES = 12 * 1024  # Small chunks let other messages through on a slow link.


def inside(root: Path, path: str | Path) -> Path:
    real = Path(os.path.realpath(root / path))
    # `realpath` stops at a loop of links unless it is strict. Strict comes second, so that the
    # answer for a path outside the folder is the same whether or not it exists.
    if not real.is_relative_to(root) or Path(os.path.realpath(real, strict=True)) != real:
        raise RemoteError("outside_folder", "the path leaves the shared folder")
    return real


def list_folder(root: Path, path: str) -> list[Payload]:
    entries: list[Payload] = []
    for entry in sorted(inside(root, path).iterdir()):
        with suppress(OSError, RemoteError):  # An entry that cannot be fetched is not listed.
            size = None if inside(root, entry).is_dir() else entry.stat().st_size
            entries.append({"name": entry.name, "size": size})
    return entries


def read_file(root: Path, path: str) -> list[Payload]:
    if not (real := inside(root, path)).is_file():  # Opening a named pipe would wait for ever.
        raise RemoteError("not_a_file", "that is not a regular file")
    with real.open("rb") as file:
        if len(data := file.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
            raise RemoteError("too_large", "the file is over 5 MiB")
    chunks = (data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES))
    header = {"size": len(data), "sha256": sha256(data).hexdigest()}
    return [header, *({"data": b64encode(chunk).decode()} for chunk in chunks)]


def share(agent: Agent, folder: Path) -> None:
    root = folder.resolve(strict=True)
    os.scandir(root).close()  # This fails at once if the folder cannot be read.

    @agent.on_stream("files.list")
    @agent.on_stream("files.read")
    async def serve(request: Message) -> AsyncIterator[Payload]:
        work = list_folder if request.method == "files.list" else read_file
        try:
            for item in await asyncio.to_thread(work, root, request.payload.get("path", ".")):
                yield item
        except OSError as error:
            raise RemoteError("unreadable", str(error.strerror)) from None
        except (TypeError, ValueError):
            raise RemoteError("bad_payload", "that is not a path") from None


async def fetch(agent: Agent, owner: str, path: str) -> bytes:
    items = agent.stream(owner, "files.read", {"path": path})
    header, data = await anext(items), bytearray()
    with Progress(BarColumn(), DownloadColumn(True), console=Console(stderr=True)) as progress:
        bar = progress.add_task("", total=header["size"])
        async for chunk in items:
            data += b64decode(chunk["data"])
            if len(data) > MAX_FILE_BYTES:
                raise RemoteError("too_large", "the file is over 5 MiB")
            progress.update(bar, completed=len(data))
    if sha256(data).hexdigest() != header["sha256"]:
        raise RemoteError("bad_checksum", "the file is not the one that was announced")
    return bytes(data)


async def run(arguments: argparse.Namespace) -> None:
    if arguments.command == "share":
        share(agent := Agent("example-share", device_name=arguments.name), arguments.folder)
        async with agent:
            print(f"Sharing as {printable(arguments.name)} ({agent.machine_id})", flush=True)
            await agent.serve_forever()
    async with Agent("example-fetch", device_name="fetch", fail_fast=True) as agent:
        if arguments.command == "list":
            async for e in agent.stream(arguments.owner, "files.list", {"path": arguments.path}):
                print(printable(f"{'folder' if e['size'] is None else e['size']:>9}  {e['name']}"))
            return
        data = await fetch(agent, arguments.owner, arguments.path)
    output = arguments.output or Path(Path(arguments.path).name)
    with output.open("xb") as file:  # Mode "x" refuses to overwrite an existing file.
        file.write(data)
    print(f"{sha256(data).hexdigest()}  {printable(str(output))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Share a folder, or fetch from one.")
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("share", help="share a folder until interrupted")
    command.add_argument("folder", type=Path)
    command.add_argument("--name", default="files", help="this endpoint's name (default: files)")
    command = commands.add_parser("list", help="list a shared folder")
    command.add_argument("owner", help="the endpoint that shares")
    command.add_argument("path", nargs="?", default=".")
    command = commands.add_parser("fetch", help="fetch a file and print its SHA-256")
    command.add_argument("owner", help="the endpoint that shares")
    command.add_argument("path")
    command.add_argument("output", nargs="?", type=Path, help="default: its name, in this folder")
    try:
        asyncio.run(run(parser.parse_args()))
    except (BridgeError, OSError) as error:
        sys.exit(printable(str(error)))
    except KeyboardInterrupt:
        sys.exit(130)
