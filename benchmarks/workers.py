"""One instance with one worker and with two. No process is pinned to a core."""

from collections import defaultdict
from statistics import mean, median

import psutil

from benchmarks import report
from benchmarks.machine import use_all_cores
from benchmarks.relays import BridgeRelay
from benchmarks.turns import Turns, usage
from benchmarks.workloads import WORKLOADS
from tests.support.scenes import actors

HEADINGS = (
    *("Load", "Workers", "Messages a second", "Server cores in use", "CPU µs a message"),
    *("Pairs on different workers", "MiB of each idle process, the parent first"),
)


class WithWorkers(BridgeRelay):
    def __init__(self, workers, has_default_limits):
        super().__init__()
        self.workers, self._has_default_limits = workers, has_default_limits

    def start(self):
        use_all_cores()
        return super().start()

    def limits(self):
        return ({} if self._has_default_limits else super().limits()) | {"workers": self.workers}

    def bridge_pids(self):
        (parent,) = super().bridge_pids()
        return [parent, *(child.pid for child in psutil.Process(parent).children(recursive=True))]

    def mebibytes(self):
        return [psutil.Process(pid).memory_info().rss >> 20 for pid in self.bridge_pids()]

    def share_of_split_users(self):
        workers = defaultdict(set)
        for connection in actors(self.deployment.a, kind="connection", limit=1000):
            workers[connection["user"]].add(connection.get("worker"))
        return mean(len(own) > 1 for own in workers.values())


def table(rounds, seconds):
    rows = [row for name in ("stream", "sparse") for row in _rows(name, rounds, seconds)]
    return report.markdown(HEADINGS, rows)


def _rows(name, rounds, seconds):
    workload = WORKLOADS[name]
    with (
        WithWorkers(1, workload.fits_default_limits) as one,
        WithWorkers(2, workload.fits_default_limits) as two,
    ):
        use_all_cores()
        memory = {relay: ", ".join(map(str, relay.mebibytes())) for relay in (one, two)}
        with Turns([one, two], [workload]) as turns:
            turns.warm_up(4 * seconds)
            results = turns.take(usage, rounds, seconds)
            split = {relay: relay.share_of_split_users() for relay in results}
    costs = {relay: [each.microseconds_per_message for each in results[relay]] for relay in results}
    for relay, usages in results.items():
        rate = median(each.messages / each.seconds for each in usages)
        cores = median(each.cpu_seconds / each.seconds for each in usages)
        cost = (
            report.with_spread(costs[one])
            if relay is one
            else report.with_ratio(costs[two], costs[one])
        )
        figures = f"{rate:,.0f}", f"{cores:.2f}", cost, f"{split[relay]:.0%}", memory[relay]
        yield name, str(relay.workers), *figures
