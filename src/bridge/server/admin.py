"""What `bridge admin` does. It reaches the fleet through the stores, and writes to no table."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, contextmanager
from time import monotonic
from typing import NoReturn

from msgspec import Struct

from bridge.actors.directory import rules
from bridge.settings import Settings
from bridge.store.admin import (
    ENTRY_SECONDS,
    MOST_TRACES,
    REFRESH_SECONDS,
    STATES_WORST_FIRST,
    Command,
    Record,
)
from bridge.store.postgres.database import Database
from bridge.store.postgres.registry import PostgresRegistry
from bridge.store.production import redis_server
from bridge.store.redis.admin import RedisAdmin
from bridge.store.redis.partitions import open_partition, partition_clients

_LAPSED = "the trace lapsed while this command was stopped or its output unread; write it to a file"


class CannotDo(Exception):
    """Its text says why, and quotes no argument."""


class InstanceView(Struct):
    instance: str
    version: str
    state: str
    connections: int
    workers: int
    ops_url: str
    started_at: int


class EndpointFacts(Struct):
    machine_id: str
    status: str  # online, offline or revoked
    alias: str | None
    device_name: str
    platform: str
    os_version: str
    arch: str
    client_version: str
    created_at: int
    last_seen_at: int
    instance: str | None = None
    worker: int | None = None
    connected_at: int | None = None


class UserView(Struct):
    user: str
    endpoints: list[EndpointFacts]
    history: list[Record]


class Admin:
    """Every method may raise `StoreUnavailable`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @contextmanager
    def connected(self) -> Iterator["Admin"]:
        settings = self._settings
        with partition_clients(redis_server(settings, "redis"), settings.redis_prefix) as clients:
            self._store = RedisAdmin(clients)
            yield self

    async def instances(self) -> list[InstanceView]:
        by_instance = defaultdict(list)
        for status in (await self._store.processes()).values():
            by_instance[status.instance].append(status)
        views = []
        for name, statuses in sorted(by_instance.items()):
            states, first = {status.state for status in statuses}, statuses[0]
            state = next((each for each in STATES_WORST_FIRST if each in states), first.state)
            connections = sum(status.connections for status in statuses)
            workers = len({status.worker for status in statuses})
            facts = connections, workers, first.ops_url, first.started_at
            views.append(InstanceView(name, first.version, state, *facts))
        return views

    async def user(self, user: str) -> UserView:
        async with aclosing(await Database.open(self._settings.database_url)) as database:
            roster = await PostgresRegistry(database).load(user, revoked=True)
        keys, client = self._store.partition_of(user)
        presence = await open_partition(client, keys, self._settings.lease_ttl).leases.read(user)
        processes, endpoints = await self._store.processes(), []
        for machine, row in roster.endpoints.items():
            lease = presence.leases.get(machine)
            facts = {name: getattr(row, name, None) for name in EndpointFacts.__struct_fields__}
            facts["last_seen_at"] = max(row.last_seen_at, lease.seen_at if lease else 0)
            if lease and rules.is_online(roster, machine, lease):
                process = lease.instance.partition("-")[0]
                facts |= {"status": "online", "connected_at": lease.since}
                if status := processes.get(process):
                    facts |= {"instance": status.instance, "worker": status.worker}
                else:
                    facts["instance"] = f"{process} (ended)"
            elif row.status == "active":
                facts["status"] = "offline"
            endpoints.append(EndpointFacts(**facts))  # type: ignore[arg-type]
        return UserView(user, endpoints, await self._store.history(user))

    async def drain(self, name: str) -> InstanceView:
        """Returns once the instance has begun. `name` may be the start of one."""
        views = await self.instances()
        found = [view for view in views if view.instance == name]
        found = found or [view for view in views if name and view.instance.startswith(name)]
        if len(found) != 1:
            which = f"{len(found)} instances begin with" if found else "no live instance has"
            raise CannotDo(f"{which} that name; see `bridge admin instances`")
        name = found[0].instance
        await self._store.put_command(secrets.token_hex(8), Command(drain=name))
        for _ in range(round(ENTRY_SECONDS / 0.1)):
            for view in await self.instances():
                if view.instance == name and view.state in ("draining", "stopping"):
                    return view
            await asyncio.sleep(0.1)
        raise CannotDo("the instance has not confirmed the drain; it may be frozen or gone")

    async def trace(
        self, user: str, on_live: Callable[[int, int], None], show: Callable[[Record], None]
    ) -> NoReturn:
        """Runs until cancelled, and the instances then stop within seconds.

        `on_live` is told once how many processes feed the trace, and how many there are.
        """
        store, trace = self._store, secrets.token_hex(8)
        if sum(bool(command.trace) for command in (await store.commands()).values()) >= MOST_TRACES:
            raise CannotDo(f"{MOST_TRACES} traces are running, which is the limit")

        async def keep_alive() -> None:
            while True:
                renewed_at = monotonic()
                await store.put_command(trace, Command(trace=user))
                await asyncio.sleep(REFRESH_SECONDS)
                # The instances have stopped tracing by now, so going on would hide a gap.
                if monotonic() - renewed_at > ENTRY_SECONDS:
                    raise CannotDo(_LAPSED)

        async def announce() -> None:
            for _ in range(round(ENTRY_SECONDS / 0.1)):
                await asyncio.sleep(0.1)
                feeds = [trace in status.traces for status in (await store.processes()).values()]
                if all(feeds):
                    break
            on_live(sum(feeds), len(feeds))

        async def pass_on(records: AsyncIterator[Record]) -> None:
            async for record in records:
                show(record)

        try:
            async with store.following(trace) as records, asyncio.TaskGroup() as tasks:
                for work in keep_alive(), announce(), pass_on(records):
                    tasks.create_task(work)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        raise AssertionError("the tasks never end")
