"""The actions of `bridge admin`, and what each prints. Text from endpoints is always escaped."""

import argparse
import asyncio
import sys
from contextlib import suppress
from datetime import UTC, datetime

from bridge.cli.shared.client_output import print_json, print_table
from bridge.client import printable
from bridge.server.admin import Admin, EndpointFacts, InstanceView
from bridge.store.admin import Record


async def instances(admin: Admin, arguments: argparse.Namespace) -> None:
    views = await admin.instances()
    if arguments.json:
        print_json(views)
    elif views:
        _print_instances(views)
    else:
        print("No instance is running on this Redis with this prefix.")


async def drain(admin: Admin, arguments: argparse.Namespace) -> None:
    view = await admin.drain(arguments.instance.strip().lower())
    if arguments.json:
        print_json(view)
    else:
        _print_instances([view])


async def user(admin: Admin, arguments: argparse.Namespace) -> None:
    view = await admin.user(arguments.user)
    if arguments.json:
        print_json(view)
        return
    if view.endpoints:
        headings = "NAME", "MACHINE ID", "SYSTEM", "CLIENT", "STATUS", "WHEN (UTC)", "INSTANCE"
        print_table([headings, *map(_endpoint_row, view.endpoints)])
    else:
        print("This user has no endpoints.")
    print("\nThe last closes and refusals:" if view.history else "\nNo close or refusal in a day.")
    for record in view.history:
        _print_record(record)


async def trace(admin: Admin, arguments: argparse.Namespace) -> None:
    def on_live(feeding: int, running: int) -> None:
        processes = f"{feeding} of {running} processes"
        print(f"Tracing on {processes}, for {arguments.seconds:g} s.", file=sys.stderr, flush=True)

    with suppress(TimeoutError):
        async with asyncio.timeout(arguments.seconds):
            await admin.trace(
                arguments.user, on_live, print_json if arguments.json else _print_record
            )


def _print_instances(views: list[InstanceView]) -> None:
    rows = [("INSTANCE", "VERSION", "STATE", "CONNECTIONS", "WORKERS", "OPERATIONS", "SINCE (UTC)")]
    for view in views:
        counts = str(view.connections), str(view.workers)
        rows.append(
            (view.instance, view.version, view.state, *counts, view.ops_url, _time(view.started_at))
        )
    print_table(rows)


def _endpoint_row(endpoint: EndpointFacts) -> tuple[str, ...]:
    name = f"{endpoint.alias} ({endpoint.device_name})" if endpoint.alias else endpoint.device_name
    system = f"{endpoint.platform} {endpoint.os_version} {endpoint.arch}"
    since = endpoint.connected_at
    when = f"since {_time(since)}" if since else f"last seen {_time(endpoint.last_seen_at)}"
    place = _place(endpoint.instance, endpoint.worker)
    return name, endpoint.machine_id, system, endpoint.client_version, endpoint.status, when, place


def _print_record(record: Record) -> None:
    facts = {name: value for name, value in record.items() if value is not None}
    at, event, reason = facts.pop("at"), facts.pop("event"), facts.pop("reason", "")
    place = _place(facts.pop("instance"), facts.pop("worker", None))
    details = " ".join(f"{name}={value}" for name, value in facts.items())
    line = f"{_time(at, 'milliseconds')}  {place}  {event}  {details}  {reason}"
    print(printable(line.rstrip()), flush=True)


def _place(instance: object, worker: object) -> str:
    return f"{instance or '-'}" + ("" if worker is None else f" worker {worker}")


def _time(unix_ms: object, precision: str = "seconds") -> str:
    moment = datetime.fromtimestamp(float(str(unix_ms)) / 1000, UTC)
    return moment.replace(tzinfo=None).isoformat(" ", precision)
