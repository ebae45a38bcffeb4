"""How many workers to run, and each one's share of the instance's limits."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bridge.settings import MOST_WORKERS, Settings

_SHARED_LIMITS = "max_connections", "instance_queue_bytes", "instance_read_bytes"


def worker_count(settings: Settings) -> int:
    return settings.workers or min(usable_cores(), settings.max_connections or MOST_WORKERS)


def share_of(settings: Settings, number: int) -> Settings:
    """The settings of one worker, counted from 1. The shares add up to exactly the limit."""
    count = worker_count(settings)
    shares = {name: (getattr(settings, name) + count - number) // count for name in _SHARED_LIMITS}
    return replace(settings, workers=1, **shares)


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, or its CPU quota rounded up if that is less."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return min(cores, MOST_WORKERS, *map(math.ceil, _cpu_quotas(root)))


def _cpu_quotas(root: Path) -> Iterator[float]:
    """In cores. The quota of each cgroup above ours applies too."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:  # It is not Linux.
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:
            mount, files = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):  # Version 1 of cgroups.
            mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in own, *own.parents:
            # A group without a quota has no such file, or has `max` or -1 in it.
            with suppress(OSError, ValueError):
                text = " ".join((root / mount / group / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota / period
