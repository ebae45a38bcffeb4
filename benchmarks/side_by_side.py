"""The bridge and its peers in turn, round after round: cost for each message, and latency."""

import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from itertools import product
from typing import NamedTuple

from benchmarks.generator import Generator, keep_pace_together
from benchmarks.machine import percentile
from benchmarks.relays import UNDER_DEFAULT_LIMITS
from benchmarks.turns import LEAD_IN, Turns, run_load, usage
from benchmarks.workloads import OCCASIONAL_ROUND_TRIP, ROUND_TRIP, WORKLOADS, Workload
from tests.support.deployment import Certificate

# The rows that are not costs, and their headings.
UNITS = {
    "round trip": "round trip, µs",
    "tokens p99": "one-way p99 under tokens, ms",
    "busy round trip": "round trip beside tokens, µs",
}


class Trial(NamedTuple):
    rows: list[str]
    workloads: list[Workload]  # The first decides the limits and TLS.
    measure: Callable  # Takes their generators and the seconds. Returns a figure for each row.


def microseconds_per_message(relay, workload, seconds):
    """One relay by itself."""
    with Generator(relay, workload) as generator:
        run_load(generator, seconds / 2)
        return usage(generator, seconds).microseconds_per_message


def _cost(generator, seconds):
    return [usage(generator, seconds).microseconds_per_message]


def _round_trip(generator, seconds):
    """The median for one request and its response, with nothing else going on."""
    run_load(generator, LEAD_IN)
    samples, deadline = [], time.monotonic() + seconds
    while (started := time.monotonic()) < deadline:
        for flow in generator.flows:
            generator.send({flow: 1})
            generator.finish()
        samples.append(time.monotonic() - started)
    return [statistics.median(samples) * 1e6]


def _delays_under_tokens(tokens, bystander, seconds):
    """A turn is four times as long, or its p99 would miss a pause that comes once a second."""
    keep_pace_together([tokens, bystander], LEAD_IN)
    one_way, round_trips = keep_pace_together([tokens, bystander], 4 * seconds)
    return [percentile(one_way, 0.99) * 1000, statistics.median(round_trips) * 1e6]


TRIALS = [
    *(Trial([name], [workload], _cost) for name, workload in WORKLOADS.items()),
    Trial(["round trip"], [ROUND_TRIP], _round_trip),
    Trial(
        ["tokens p99", "busy round trip"],
        [WORKLOADS["tokens"], OCCASIONAL_ROUND_TRIP],
        _delays_under_tokens,
    ),
]


def compare(kinds, names, instance_counts, rounds, seconds):
    """Every sample, by row, number of instances and relay, in the order of the rounds."""
    groups = defaultdict(list)  # The trials that can share a set of running relays.
    for trial in TRIALS:
        if set(trial.rows) & set(names):
            groups[trial.workloads[0].fits_default_limits, trial.workloads[0].tls].append(trial)
    samples = defaultdict(dict)
    for instances, ((is_limited, is_secure), trials) in product(instance_counts, groups.items()):
        present = [kind for kind in kinds if instances == 1 or kind.HAS_TWO_INSTANCES]
        if is_limited:
            present = [UNDER_DEFAULT_LIMITS.get(kind, kind) for kind in present]
        tls = Certificate() if is_secure else None
        with ExitStack() as stack:
            relays = [stack.enter_context(kind(instances, tls)) for kind in present]
            for trial in trials:
                with Turns(relays, trial.workloads) as turns:
                    # Node and Bun compile as they run, so a fresh relay needs longer.
                    turns.warm_up(seconds * (6 if trial is trials[0] else 1))
                    results = turns.take(trial.measure, rounds, seconds)
                for relay, by_round in results.items():
                    for row, figures in zip(trial.rows, zip(*by_round, strict=True), strict=True):
                        samples[row, instances][relay.NAME] = list(figures)
                        shown = " ".join(f"{figure:.2f}" for figure in figures)
                        print(f"{row}, {relay.NAME} ×{instances}: {shown}", file=sys.stderr)
    return samples
