"""`--workers auto`, and the workers' shares of the limits."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge.server.workers.sizing import share_of, usable_cores, worker_count
from bridge.settings import Settings
from tests.support.process import BRIDGE

V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (None, {}, 16),
        ("0::/", {"cpu.max": "max 100000\n"}, 16),
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/", {"cpu.max": "6400000 100000\n"}, 16),
        ("0::/a/b", {"a/cpu.max": "200000 100000\n", "a/b/cpu.max": "400000 100000\n"}, 2),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/1", V1 | {"cpu/cpu.cfs_quota_us": "400000\n"}, 4),
        ("2:cpu,cpuacct:/", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, 16),
    ],
)
def test_the_least_of_affinity_and_quotas_counts(monkeypatch, tmp_path, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


def test_auto_on_one_core_is_one_process(private):
    if not hasattr(os, "sched_getaffinity"):
        pytest.skip("this system has no CPU affinity")
    assert worker_count(Settings.from_text({"workers": " AUTO "})) == usable_cores()
    pinned = ["taskset", "--cpu-list", min(os.sched_getaffinity(0)), *BRIDGE]
    instance = private(count=1, workers="auto", command=pinned).a
    assert instance.metric("bridge_workers") == 1 and not instance.records("worker.started")


@given(st.integers(1, 256), st.integers(256, 10**6))
def test_the_shares_add_up_to_the_limit(workers, limit):
    settings = Settings(workers=workers, max_connections=limit)
    shares = [share_of(settings, n).max_connections for n in range(1, workers + 1)]
    assert sum(shares) == limit and max(shares) - min(shares) <= 1
