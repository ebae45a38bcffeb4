"""`bridge serve --workers`, seen through its ports, its log and the process table."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from itertools import pairwise

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.deployment import UNLIMITED
from tests.support.process import BRIDGE, run_bridge
from tests.support.scenes import actors, get
from tests.support.servers import PASSWORD, free_port, freeze, is_listening, wait_until
from tests.support.wire import Endpoint, eventually, http, is_ready, upgrade

EXPIRY = "bridge_tls_certificate_expiry_timestamp_seconds"


@pytest.fixture
def start(private):
    """Gives a deployment of one instance, with two workers unless the test says otherwise."""
    return lambda **settings: private(**{"count": 1, "workers": 2} | UNLIMITED | settings)


def worker(instance, number):
    records = wait_until(lambda: instance.records("worker.started", worker=number), "its record")
    return psutil.Process(records[-1]["pid"])


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def worker_of(instance):
    rows = actors(instance, kind="connection", limit=1000)
    return {row["machine_id"]: row["worker"] for row in rows}


async def one_on_each(deployment, user=None):
    """Two endpoints of one user: on worker 1, and on worker 2."""
    user, placed = user or deployment.login(), {}
    while len(placed) < 2:
        endpoint = await Endpoint.join(deployment.a, user)
        placed.setdefault(worker_of(deployment.a)[endpoint.id], endpoint)
    await placed[1].sees(placed[2])
    await placed[2].sees(placed[1])
    return placed[1], placed[2]


def series(instance, *types):
    families = text_string_to_metric_families(get(instance, "/metrics").text)
    chosen = (family for family in families if family.type in types)
    return {(s.name, *sorted(s.labels.items())): s.value for f in chosen for s in f.samples}


async def test_workers_share_the_port_evenly_and_the_operations_port_shows_them_all(start):
    deployment = start(workers=3)
    instance = deployment.a
    await asyncio.gather(*(Endpoint.join(instance, deployment.login()) for _ in range(45)))
    for _ in range(45):
        await Endpoint.join(instance, deployment.login())
    spread = Counter(worker_of(instance).values())
    assert spread.keys() == {1, 2, 3} and min(spread.values()) >= 20, spread
    assert instance.metric("bridge_connections") == 90
    assert instance.metric("bridge_handshakes_total", outcome="welcomed") == 90
    assert instance.metric("bridge_workers") == instance.metric("bridge_workers_answering") == 3
    report = get(instance, "/actors?kind=connection&limit=7").json()
    assert (report["connections"], report["matched"], len(report["actors"])) == (90, 90, 7)

    state, _, headings, *rows = run_bridge(
        "top", instance.ops_url, "--limit=999"
    ).stdout.splitlines()
    assert "serving" in state and "workers: 3" in state and headings.endswith("WORKER")
    assert Counter(int(row.split()[-1]) for row in rows if row.startswith("connection")) == spread
    assert len(instance.records("schema.migrated")) == len(instance.records("bridge.started")) == 1
    assert Counter(r["worker"] for r in instance.records("endpoint.registered")) == spread


async def test_an_idle_instance_has_the_same_gauges_with_workers_as_without(start, certificate):
    limits = {"max_connections": 101, "instance_queue_bytes": 10**8 + 1}
    deployment = start(tls=certificate, **limits)
    pooled, single = deployment.a, deployment.add_instance(workers=1)
    assert not psutil.Process(single.process.pid).children()
    kinds = "counter", "histogram", "gauge"
    assert series(pooled, *kinds).keys() == series(single, *kinds).keys()

    def differences():
        ours, theirs = series(pooled, "gauge"), series(single, "gauge")
        names = {key[0] for key in ours if ours[key] != theirs[key]}
        return {name for name in names if not name.startswith("bridge_process_")}

    # A new gauge that fails here needs a rule in `bridge.http.ops.combining`.
    sums = {"bridge_actors", "bridge_workers", "bridge_workers_answering"}
    with suppress(AssertionError):
        await eventually(lambda: differences() == sums)
    assert differences() == sums
    assert pooled.metric(EXPIRY) > time.time()

    pooled.process.send_signal(signal.SIGHUP)
    await eventually(lambda: {r["worker"] for r in pooled.records("tls.reloaded")} == {1, 2})


async def test_a_dead_worker_is_replaced_and_no_counter_goes_back(start):
    deployment = start()
    instance, user = deployment.a, deployment.login()
    doomed, survivor = await one_on_each(deployment, user)
    for _ in range(5):
        await survivor.reaches(doomed)
    started_at = instance.metric("bridge_process_start_time_seconds")
    readings = [series(instance, "counter", "histogram")]

    def is_replaced(times):
        readings.append(series(instance, "counter", "histogram"))
        return len(instance.records("worker.started", worker=1)) > times

    for times in 1, 2:
        worker(instance, 1).kill()
        assert await is_ready(instance)
        await eventually(lambda times=times: is_replaced(times), 40)
    assert await doomed.ending() == (None, 1006)
    for earlier, later in pairwise(readings):
        assert all(later[key] >= value for key, value in earlier.items())
    assert instance.metric("bridge_messages_total", result="delivered") == 5
    assert instance.metric("bridge_task_crashes_total", task="worker") == 2
    assert instance.metric("bridge_process_start_time_seconds") == started_at
    first, second = instance.records("worker.ended", worker=1)
    assert first["replaced_in"] < second["replaced_in"] and "signal 9" in first["reason"]

    returned = await Endpoint.join(instance, user, doomed.id)
    await returned.reaches(survivor)
    await survivor.reaches(returned)


async def test_the_operations_port_outlasts_all_workers(start):
    instance = start().a
    before = series(instance, "gauge").keys()
    for number in 1, 2:
        worker(instance, number).kill()
    await eventually(lambda: instance.metric("bridge_workers_answering") == 0)
    assert series(instance, "gauge").keys() == before
    assert get(instance, "/actors").status_code == 200
    await eventually(lambda: instance.metric("bridge_workers_answering") == 2, 40)
    assert await is_ready(instance)


async def test_a_frozen_worker_keeps_its_figures_gets_no_connection_and_is_replaced(start):
    deployment = start()
    instance = deployment.a
    stuck, _ = await one_on_each(deployment)
    connections = instance.metric("bridge_connections")
    freeze(frozen := worker(instance, 1))
    assert instance.metric("bridge_workers_answering") == 1
    assert instance.metric("bridge_connections") == connections
    assert instance.metric("bridge_handshakes_total", outcome="welcomed") == connections
    assert "degraded" in (top := run_bridge("top", instance.ops_url).stdout)
    assert "not answering: worker 1" in top
    for _ in range(10):
        await Endpoint.join(instance, deployment.login())
        assert await is_ready(instance)
    await eventually(lambda: has_ended(frozen), 40)
    assert await stuck.ending() == (None, 1006)
    await eventually(lambda: get(instance, "/actors").json()["missing_workers"] == [], 40)
    assert [record["worker"] for record in instance.records("worker.frozen")] == [1]


async def test_the_connection_limit_is_for_all_workers_together(start):
    deployment = start(max_connections=7)
    for _ in range(7):
        await Endpoint.join(deployment.a, deployment.login())
        await asyncio.sleep(0.15)  # A worker posts its load ten times a second.
    for _ in range(4):
        assert (await upgrade(deployment.a, deployment.login())).status_code == 503
    assert (await http(deployment.a, "GET", "/healthz")).status_code == 200


async def test_a_drain_reaches_every_worker_and_one_that_starts_later(start):
    deployment = start(drain_seconds=1)
    instance, endpoints = deployment.a, await one_on_each(deployment)
    instance.process.send_signal(signal.SIGUSR1)
    assert [await endpoint.ending() for endpoint in endpoints] == [(None, 1012)] * 2
    worker(instance, 1).kill()
    await eventually(lambda: len(instance.records("bridge.draining", worker=1)) == 2, 40)
    for _ in range(5):
        assert not await is_ready(instance)
        assert (await upgrade(instance, deployment.login())).status_code == 503
    assert instance.metric("bridge_draining") == 1
    assert get(instance, "/actors").json()["state"] == "draining"
    assert len(instance.records("worker.ended")) == 1


async def test_sigterm_ends_everything_in_time_even_with_a_frozen_worker(start):
    deployment = start()
    _, healthy = await one_on_each(deployment)
    workers = [worker(deployment.a, number) for number in (1, 2)]
    freeze(workers[0])
    deployment.a.process.terminate()
    assert await asyncio.to_thread(deployment.a.process.wait, 10) == 0
    await eventually(lambda: all(map(has_ended, workers)))  # Even SIGKILL takes a moment.
    assert await healthy.ending() == (None, 1012)


async def test_ctrl_c_reaches_the_whole_group_and_stops_it_quietly(start):
    in_own_group = "import os, sys; os.setsid(); os.execv(sys.argv[1], sys.argv[1:])"
    deployment = start(command=[sys.executable, "-c", in_own_group, *BRIDGE])
    endpoints, starting = await one_on_each(deployment), deployment.launch()
    wait_until(psutil.Process(starting.process.pid).children, "a worker to be spawned")
    for instance in starting, deployment.a:
        os.killpg(instance.process.pid, signal.SIGINT)
        assert await asyncio.to_thread(instance.process.wait, 15) == 0
        assert not instance.records("worker.ended")
    assert [await endpoint.ending() for endpoint in endpoints] == [(None, 1012)] * 2


def test_no_worker_outlives_a_killed_parent(start):
    deployment = start()
    workers = [worker(deployment.a, number) for number in (1, 2)]
    assert not any(PASSWORD in " ".join(each.cmdline()) for each in workers)
    if sys.platform == "linux":
        freeze(workers[0])
    deployment.a.kill()
    wait_until(lambda: all(map(has_ended, workers)), "the workers to end")
    wait_until(lambda: not is_listening(deployment.a.port), "the port to close")


def test_start_up_errors_are_reported_once(start):
    deployment = start()
    wrong_password = deployment.settings["redis_url"].replace(PASSWORD, "wrong")
    for name, value in [
        ("port", deployment.a.port),
        ("redis_url", wrong_password),
        ("max_connections", 1),
        ("workers", 0),
        ("workers", "many"),
    ]:
        done = run_bridge("serve", **deployment.settings | {"port": 0, "ops_port": 0, name: value})
        (line,) = done.stderr.splitlines()
        assert done.returncode != 0 and f"BRIDGE_{name.upper()}" in line


def test_an_error_that_only_the_workers_meet_is_reported_once(start):
    deployment, port = start(count=0), free_port()
    # Both binds succeed, and the second to listen fails.
    done = run_bridge(
        "serve", **deployment.settings | {"port": port, "ops_port": port, "log_level": "error"}
    )
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and "BRIDGE_PORT" in line


def test_long_records_of_several_processes_do_not_mix_in_a_pipe(tmp_path):
    script = """if True:
        import sys
        from bridge import logs
        logs.share_output(int(sys.argv[1]), worker=sys.argv[2])
        writer = logs.configure("info")
        for _ in range(200):
            logs.log.info("long", text="x" * 20_000)
        sys.stdin.read()
    """
    reading, writing = os.pipe()
    with (tmp_path / "lock").open("w") as lock, open(reading) as lines:
        options = {"stdin": subprocess.PIPE, "stderr": writing, "pass_fds": [lock.fileno()]}
        command = [sys.executable, "-c", script, str(lock.fileno())]
        with (
            subprocess.Popen([*command, "a"], **options),
            subprocess.Popen([*command, "b"], **options),
        ):
            os.close(writing)
            time.sleep(1)  # Both fill the pipe meanwhile.
            names = Counter(json.loads(lines.readline())["worker"] for _ in range(400))
    assert names == {"a": 200, "b": 200}
