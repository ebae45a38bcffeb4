"""Storing this process's status each second, and carrying out the commands of `bridge admin`."""

import asyncio
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple, Self

from bridge import __version__
from bridge.actors.supervisor import Supervisor
from bridge.protocol.rules import unix_ms
from bridge.server.ports import url_of
from bridge.store.admin import REFRESH_SECONDS, AdminStore, ProcessStatus
from bridge.store.errors import StoreUnavailable


class Identity(NamedTuple):
    """What all processes of one instance say of it."""

    instance: str
    ops_url: str
    started_at: int
    worker: int | None = None

    @classmethod
    def new(cls, ops: socket.socket) -> Self:
        name, (host, port, *_) = socket.gethostname(), ops.getsockname()
        url = f"http://{_address_of(name)}:{port}" if host in ("0.0.0.0", "::") else url_of(ops)
        return cls(f"{name.lower()}-{secrets.token_hex(3)}", url, unix_ms())


def is_on_this_host(instance: str) -> bool:
    return instance.rpartition("-")[0] == socket.gethostname().lower()


def _address_of(host_name: str) -> str:
    """A container's name is known only inside it, but its address can be reached from outside."""
    with suppress(OSError):
        if not ip_address(address := socket.gethostbyname(host_name)).is_loopback:
            return address
    return host_name


async def keep_reporting(
    store: AdminStore, identity: Identity, supervisor: Supervisor, drain: Callable[[], None]
) -> None:
    traces: list[str] = []
    while True:
        status = ProcessStatus(
            **identity._asdict(),
            version=__version__,
            state=supervisor.state,
            connections=len(supervisor.connections),
            traces=traces,
        )
        with suppress(StoreUnavailable):
            commands = await store.report(supervisor.process_id, status)
            wanted = {key: command.trace for key, command in commands.items() if command.trace}
            traces = supervisor.journal.set_traces(wanted)
            is_asked = any(command.drain == identity.instance for command in commands.values())
            if is_asked and not supervisor.is_draining:
                drain()
            if (traces, supervisor.state) != (status.traces, status.state):
                continue  # `bridge admin` is waiting to hear of it.
        await asyncio.sleep(REFRESH_SECONDS)
