"""The bridge and its peers in turn, round after round: cost for each message, and latency."""

import gc
import statistics
import sys
import time
from collections import defaultdict, deque
from contextlib import ExitStack
from itertools import product

from benchmarks.generator import Generator
from benchmarks.machine import cpu_seconds, percentile
from benchmarks.relays import BridgeRelay, DefaultLimits
from benchmarks.workloads import ROUND_TRIP, WORKLOADS
from tests.support.deployment import Certificate

STEADY_RATE = 20_000


def microseconds_per_message(relay, workload, seconds):
    with Generator(relay, workload) as generator:
        run = generator.keep_pace if workload.rate else generator.keep_going
        generator.start()
        run(seconds / 2)
        pids = relay.pids()
        arrived, used = generator.arrived, cpu_seconds(pids)
        run(seconds)
        arrived, used = generator.arrived - arrived, cpu_seconds(pids) - used
        generator.finish()
    return used / arrived * 1e6


def round_trip_microseconds(relay, seconds):
    """The median for one request and its response, with nothing else going on."""
    with Generator(relay, ROUND_TRIP) as generator:
        samples, deadline = [], time.monotonic() + 1.5 * seconds
        while (started := time.monotonic()) < deadline:
            for flow in generator.flows:
                generator.send({flow: 1})
                while not generator.receive(1):
                    pass
            samples.append(time.monotonic() - started)
    return statistics.median(samples[len(samples) // 3 :]) * 1e6


def steady_p99_milliseconds(relay, seconds):
    """Open loop: a message's delay counts from when it was due, whether or not it left then."""
    with Generator(relay, WORKLOADS["stream"]) as generator:
        flows, due_times, delays = generator.flows, defaultdict(deque), []
        started, sent, total = time.monotonic(), 0, int(STEADY_RATE * 1.5 * seconds)
        gc.disable()
        while len(delays) < total:
            due = min(total, int((time.monotonic() - started) * STEADY_RATE), sent + len(flows))
            for n in range(sent, due):
                due_times[flows[n % len(flows)]].append(started + n / STEADY_RATE)
            generator.send({flows[n % len(flows)]: 1 for n in range(sent, due)})
            sent = due
            arrivals, now = generator.receive(0), time.monotonic()
            for flow, count in arrivals.items():
                delays += [now - due_times[flow].popleft() for _ in range(count)]
            assert now - started < 60 * seconds, "messages were lost"
        gc.enable()
    return percentile(delays[len(delays) // 3 :], 0.99) * 1000


def compare(kinds, names, instance_counts, rounds, seconds):
    """Every sample, by row, number of instances and relay."""
    samples = defaultdict(lambda: defaultdict(list))
    secure = [name for name in names if name in WORKLOADS and WORKLOADS[name].tls]
    paced = [name for name in names if name in WORKLOADS and WORKLOADS[name].rate]
    plain = [name for name in names if name not in secure + paced]
    groups = [(paced, None), (plain, None), (secure, Certificate())]
    for instances, (group, tls) in product(instance_counts, groups):
        rows = [name for name in group if name != "steady" or instances == 2]
        present = [kind for kind in kinds if rows and (instances == 1 or kind.HAS_TWO_INSTANCES)]
        if group is paced:
            present = [DefaultLimits if kind is BridgeRelay else kind for kind in present]
        with ExitStack() as stack:
            relays = [stack.enter_context(kind(instances, tls)) for kind in present]
            for relay in relays:  # Node compiles as it runs.
                warm_up = WORKLOADS[rows[0] if group is paced else "stream"]
                microseconds_per_message(relay, warm_up, seconds)
            for _, name, relay in product(range(rounds), rows, relays):
                if (sample := _measure(relay, name, seconds)) is not None:
                    samples[name, instances][relay.NAME].append(sample)
                    print(f"{name}, {relay.NAME} ×{instances}: {sample:.2f}", file=sys.stderr)
    return samples


def _measure(relay, name, seconds):
    time.sleep(0.3)  # The relay before this one is still closing its connections.
    if name == "round trip":
        return round_trip_microseconds(relay, seconds)
    if name == "steady":  # The peers cannot all keep up with this rate.
        return steady_p99_milliseconds(relay, 2 * seconds) if relay.NAME == "bridge" else None
    return microseconds_per_message(relay, WORKLOADS[name], seconds)
