"""Streams in both clients, beside the nearest job in Socket.IO's client. They take turns.

The producer is a process on the servers' core, and the reader is one on the other core.
"""

import json
import os
import select
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from statistics import median
from typing import NamedTuple

from benchmarks import report
from benchmarks.agents import user_of
from benchmarks.machine import cpu_seconds, on_server_core, percentile
from benchmarks.relays import PEERS, BridgeRelay, DefaultLimits, SocketIO
from benchmarks.turns import in_turn
from tests.support.servers import program

HEADINGS = (
    *("Stream", "Client", "Items a second", "MB a second"),
    *("CPU µs an item: producer", "Reader", "Relay", "From yield to reader, ms"),
)


class Load(NamedTuple):
    count: int
    size: int  # The characters in an item.
    gap: float = 0  # The seconds before each item.
    is_repeated: bool = True


LOADS = {
    DefaultLimits: {
        "10,000 lines of 60 characters": Load(10_000, 60),
        "A lone item, every 20 ms": Load(30, 60, gap=0.02),
        # This is far more than a burst allows, so it times the rate limit, which does not drift.
        "300 items of 200 kB": Load(300, 200_000, is_repeated=False),
    },
    BridgeRelay: {"100 items of 200 kB, with the rate limits raised": Load(100, 200_000)},
}


class Sample(NamedTuple):
    """The times are seconds for each item."""

    delays: list[float]
    wall: float
    producer: float
    reader: float
    relay: float


class Pair(ExitStack):
    """A producer and a reader, running while this is entered. See stream_client.py."""

    def __init__(self, name, relay, command, env):
        super().__init__()
        self.name, self._relay, self._command, self._env = name, relay, command, env

    def __enter__(self):
        with ExitStack() as undo:
            undo.push(self)
            with on_server_core():
                self._producer = self._start("producer")
            self._reader = self._start("reader")
            undo.pop_all()
        return self

    def _start(self, role):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = self.enter_context(
            subprocess.Popen([*self._command, role], env=self._env, **pipes)
        )
        self.callback(process.kill)
        self._answer(process)
        return process

    def _answer(self, process):
        assert select.select([process.stdout], [], [], 60)[0], f"{self.name} did not answer"
        line = process.stdout.readline()
        assert line, f"{self.name} has ended"
        return json.loads(line)

    def stream(self, load):
        sides = [self._producer.pid], [self._reader.pid], self._relay.pids()

        def clocks():
            return time.monotonic(), *map(cpu_seconds, sides)

        before = clocks()
        print(json.dumps(load._asdict()), file=self._reader.stdin, flush=True)
        answer = self._answer(self._reader)
        times = [(now - then) / load.count for now, then in zip(clocks(), before, strict=True)]
        assert answer["characters"] == load.count * load.size, "items were lost"
        return Sample(answer["delays"], *times)


def _start_pairs(stack, kind):
    bridge, socket_io = stack.enter_context(kind()), stack.enter_context(SocketIO())
    python = sys.executable, "-m", "benchmarks.stream_client"
    node = program("node"), PEERS / "stream_clients.js"
    # Both Node clients are built on `ws`. This lets each find `bufferutil`, which masks in C.
    modules = {"NODE_PATH": str(PEERS / "node_modules")}
    (_, first_user), (_, second_user) = (stack.enter_context(user_of(bridge)) for _ in "12")
    url = f"http://127.0.0.1:{socket_io.ports[0]}"
    pairs = [
        Pair("Python", bridge, python, first_user),
        Pair("TypeScript", bridge, [*node, "bridge"], second_user | modules),
        Pair("Socket.IO", socket_io, [*node, url], os.environ | modules),
    ]
    return [stack.enter_context(pair) for pair in pairs]


def _cells(load, samples):
    _, *times = zip(*samples, strict=True)
    wall, *costs = map(median, times)
    rates, delay = [f"{1 / wall:,.0f}", report.figure(load.size / wall / 1e6)], ""
    if delays := [delay * 1000 for sample in samples for delay in sample.delays]:
        rates, delay = ["", ""], f"{median(delays):.2f}, p99 {percentile(delays, 0.99):.2f}"
    return *rates, *(report.figure(cost * 1e6) for cost in costs), delay


def table(rounds):
    rows = []
    for kind, loads in LOADS.items():
        with ExitStack() as stack:
            pairs = _start_pairs(stack, kind)
            for name, load in loads.items():
                if load.is_repeated:  # Node compiles as it runs.
                    for pair in in_turn(pairs, 2):
                        pair.stream(load)
                samples = defaultdict(list)
                for pair in in_turn(pairs, rounds if load.is_repeated else 1):
                    samples[pair].append(pair.stream(load))
                rows += [(name, pair.name, *_cells(load, samples[pair])) for pair in pairs]
    return report.markdown(HEADINGS, rows)
