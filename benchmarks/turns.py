"""Comparing on a machine whose speed drifts: all stay connected, and take short turns."""

import gc
import time
from collections import defaultdict
from contextlib import ExitStack
from typing import NamedTuple

from benchmarks.generator import Generator
from benchmarks.machine import cpu_seconds

# Seconds of uncounted load before each turn. Caches have gone cold, and idle links have closed.
LEAD_IN = 0.05


class Usage(NamedTuple):
    messages: int
    seconds: float
    cpu_seconds: float  # Of all the relay's processes, its stores included.

    @property
    def microseconds_per_message(self):
        return self.cpu_seconds / self.messages * 1e6


def run_load(generator, seconds):
    """Nothing is in flight afterwards, so the relay does no work in another's turn."""
    if generator.workload.rate:
        generator.keep_pace(seconds)
    else:
        generator.start()
        generator.keep_going(seconds)
        generator.finish()


def usage(generator, seconds):
    """One turn. It counts whole messages, from the first send to the last arrival."""
    pids = generator.relay.pids()

    def totals():
        return generator.arrived, time.monotonic(), cpu_seconds(pids)

    run_load(generator, LEAD_IN)
    before = totals()
    run_load(generator, seconds)
    return Usage(*(now - then for now, then in zip(totals(), before, strict=True)))


def in_turn(contestants, rounds):
    """Every second round runs backwards, so that a steady drift favours nobody."""
    for number in range(rounds):
        yield from reversed(contestants) if number % 2 else contestants


class Turns(ExitStack):
    """A generator for each relay and workload, connected while this is entered."""

    def __init__(self, relays, workloads):
        super().__init__()
        self._relays, self._workloads = relays, workloads
        self._generators = defaultdict(list)

    def __enter__(self):
        with ExitStack() as undo:
            undo.push(self)
            for relay in self._relays:
                for workload in self._workloads:
                    self._generators[relay].append(self.enter_context(Generator(relay, workload)))
                    self._answer_pings()
            undo.pop_all()
        return self

    def take(self, measure, rounds, seconds):
        """The results of `measure(*generators, seconds)`, by relay and then by round."""
        results = defaultdict(list)
        gc.disable()  # A collection here would count as the relay's delay.
        try:
            for relay in in_turn(self._relays, rounds):
                results[relay].append(measure(*self._generators[relay], seconds))
                self._answer_pings()
        finally:
            gc.enable()
        return results

    def warm_up(self, seconds):
        self.take(lambda first, *_: run_load(first, seconds), 1, seconds)

    def _answer_pings(self):
        for generators in self._generators.values():
            for generator in generators:
                generator.answer_pings()
