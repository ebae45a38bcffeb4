"""Delivered against offered load, from below capacity to far past it. Limits are the defaults."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.relays import DefaultLimits, Nats, SocketIO
from tests.support import wire
from tests.support.flood import MARK, Flood

WARM_UP, MEASURED = 2, 4


class Load(NamedTuple):
    size: int  # Of a payload.
    rate: float  # From each user.
    users: tuple[int, ...]


CURVES = {
    "small": Load(200, 450, (250, 600, 1200, 2000, 3000, 5000)),
    "bulk": Load(250_000, 30, (20, 50, 100, 250, 700)),
}
# Single points, for the bridge on one instance.
CROWDS = {
    "20 a second": Load(200, 20, (5000,)),
    "50 a second": Load(200, 50, (2000,)),
    "500 a second": Load(200, 500, (700,)),
}
HEADINGS = (
    *("Load", "Instances", "Relay", "Users", "Offered a second", "Delivered a second", "Errors"),
    *("Closed", "A quiet user's longest wait at the start, ms", "And later"),
    *("MiB", "Backlog gone after, s"),
)


class Point(NamedTuple):
    users: int
    offered: float
    delivered: float
    errors: int
    closed: int
    first_wait: float
    longest_wait: float
    resident: int
    drain_seconds: float | None


def _frame(relay, user, target, size):
    envelope = wire.message(target, {"data": "x" * (size - 12) + MARK})
    return relay.frame(user, target, json.dumps(envelope, separators=(",", ":")).encode())


def _join_pair(relay, size, _):
    user, target = relay.new_user(), wire.new_id()
    links = relay.join(0, user, wire.new_id()), relay.join(1, user, target)
    return *links, _frame(relay, user, target, size)


class Bystander:
    """A quiet user, who sends a small message ten times a second."""

    def __init__(self, relay):
        user, target = relay.new_user(), wire.new_id()
        self._flood, self._frame = Flood(), _frame(relay, user, target, 200)
        self._flood.add(
            relay.join(0, user, wire.new_id()), relay.join(1, user, target), self._frame
        )
        (self._sender,) = self._flood.senders.values()
        self._sent_at, self.waits = 0, []

    def poll(self):
        before, now = self._flood.delivered + self._flood.errors, time.monotonic()
        self._flood.read()
        if self._flood.delivered + self._flood.errors > before:
            self.waits.append(now - self._sent_at)
        is_due = before == self._flood.sent and now > self._sent_at + 0.1
        with suppress(ConnectionError):
            self._sender.write_up_to(self._flood.sent + is_due)
        self._sent_at = now if is_due else self._sent_at

    def longest_wait(self):
        is_waiting = self._flood.delivered < self._flood.sent
        waits, self.waits = [*self.waits, (time.monotonic() - self._sent_at) * is_waiting], []
        return max(waits)


def curve(kind, instances, load):
    """Each point has a fresh relay. There is no point where the relay refuses the users."""
    for users in load.users:
        with kind(instances) as relay, Flood() as flood, suppress(ConnectionError):
            with ThreadPoolExecutor(16) as threads:
                for pair in threads.map(partial(_join_pair, relay, load.size), range(users)):
                    flood.add(*pair)
            yield _measure(relay, flood, load)


def _measure(relay, flood, load):
    bystander, resident, marks, waits = Bystander(relay), [0], [], []
    processes = [psutil.Process(pid) for pid in relay.pids()[-relay.instances :]]
    relay.wait_until_routable()
    started = time.monotonic()

    def observe():
        bystander.poll()
        if (now := time.monotonic()) > started + WARM_UP + len(marks) / 2:
            if not marks:
                waits.append(bystander.longest_wait())
            marks.append((now, flood.delivered))
            with suppress(psutil.Error):
                resident.extend(process.memory_info().rss for process in processes)

    flood.offer(load.rate, WARM_UP + MEASURED, observe)
    ended, (since, before) = time.monotonic(), marks[0]
    delivered = (flood.delivered - before) / (ended - since)
    waits.append(bystander.longest_wait())
    is_drained = flood.drain(60 if relay.NAME == "bridge" else 1)
    drained = time.monotonic() - ended if is_drained else None
    offered = load.rate * len(flood.senders)
    facts = flood.errors, flood.closed, *waits, max(resident), drained
    return Point(len(flood.senders), offered, delivered, *facts)


def compare(relay_names, instance_counts):
    """Print each point as it is measured. Returns the curves, by load, instances and relay."""
    kinds = [kind for kind in (DefaultLimits, SocketIO, Nats) if kind.NAME in relay_names]
    print(f"| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|")
    curves = {}
    for instances, (name, load), kind in product(instance_counts, (CURVES | CROWDS).items(), kinds):
        is_crowd_point = instances == 1 and kind is DefaultLimits
        if (name in CROWDS and not is_crowd_point) or (
            instances == 2 and not kind.HAS_TWO_INSTANCES
        ):
            continue
        for point in curve(kind, instances, load):
            print(row(name, instances, kind.NAME, point), flush=True)
            if name in CURVES:
                curves.setdefault((name, instances), {}).setdefault(kind.NAME, []).append(point)
    return curves


def row(name, instances, relay, point):
    drained = "" if point.drain_seconds is None else f"{point.drain_seconds:.1f}"
    cells = [
        *(name, instances, relay, f"{point.users:,}", f"{point.offered:,.0f}"),
        *(f"{point.delivered:,.0f}", point.errors, point.closed),
        *(f"{wait * 1000:,.0f}" for wait in (point.first_wait, point.longest_wait)),
        *(point.resident >> 20, drained),
    ]
    return f"| {' | '.join(map(str, cells))} |"


class _Patient(DefaultLimits):
    """It closes no stalled endpoint while the load is built up."""

    def limits(self):
        return {"heartbeat_timeout": 300, "stall_timeout": 300, "lease_ttl": 400}


async def worst_memory():
    """Stalled readers, unfinished frames and an overload, all at once."""
    with _Patient() as relay, Flood() as flood, ThreadPoolExecutor(16) as threads:

        def join(count, size):
            return list(threads.map(partial(_join_pair, relay, size), range(count)))

        stalled, unfinished = join(150, 250_000), join(1000, 250_000)
        for pair in join(2000, 200):
            flood.add(*pair)
        for sender, _, frame in stalled:
            sender.sendall(frame * 40)
        for *links, frame in unfinished:
            for link in links:
                link.sendall(frame[:-1])
        flood.offer(450, 5)
        status = Path(f"/proc/{relay.bridge_pids()[0]}/status").read_text()
        peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) >> 10
        load = "150 stalled readers, 2,000 unfinished frames and 2,000 busy users"
        yield f"Peak memory of 6,300 connections with {load}", f"{peak} MiB"
