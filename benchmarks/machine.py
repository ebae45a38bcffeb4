"""Servers on one core, the generator on another, and the CPU time that processes have used."""

import os
import time
from contextlib import contextmanager, suppress

SERVER_CORE, GENERATOR_CORE = 0, 1
ALL_CORES = os.sched_getaffinity(0)


@contextmanager
def on_server_core():
    """Processes started in here stay on the servers' core."""
    os.sched_setaffinity(0, {SERVER_CORE})
    try:
        yield
    finally:
        os.sched_setaffinity(0, {GENERATOR_CORE})


def use_all_cores():
    """For this process, and those that it starts from now on."""
    os.sched_setaffinity(0, ALL_CORES)


def cpu_seconds(pids):
    """User and system time of all their threads, to the nanosecond."""
    total = 0.0
    for pid in pids:
        with suppress(OSError):
            total += time.clock_gettime(~pid << 3 | 2)  # What clock_getcpuclockid(3) returns.
    return total


def percentile(samples, share):
    return sorted(samples)[int(share * (len(samples) - 1))]
