"""Servers on one core, the generator on another, and the CPU time that processes have used."""

import os
import time
from contextlib import contextmanager, suppress

SERVER_CORE, GENERATOR_CORE = 0, 1


@contextmanager
def on_server_core():
    """Processes started in here stay on the servers' core."""
    os.sched_setaffinity(0, {SERVER_CORE})
    try:
        yield
    finally:
        os.sched_setaffinity(0, {GENERATOR_CORE})


def cpu_seconds(pids):
    """User and system time of all their threads, to the nanosecond."""
    total = 0.0
    for pid in pids:
        with suppress(OSError):
            total += time.clock_gettime(~pid << 3 | 2)  # What clock_getcpuclockid(3) returns.
    return total


def percentile(samples, share):
    return sorted(samples)[int(share * (len(samples) - 1))]
