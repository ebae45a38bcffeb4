"""Keeps the workers running, passes signals on to them, and gathers their figures."""

import asyncio
import signal
import socket
from contextlib import suppress

from prometheus_client.core import Metric

from bridge import metrics
from bridge.actors.incidents import Incidents
from bridge.actors.restarts import CrashHistory
from bridge.actors.supervisor import SHUTDOWN_SECONDS
from bridge.http.ops.actor_report import Query, Report
from bridge.http.ops.combining import combine_metrics, combine_reports, zeroed
from bridge.http.ops.prometheus import as_text, read_counts, read_gauges_of_process, worker_gauges
from bridge.logs import log
from bridge.server.fleet import Identity
from bridge.server.workers.balancing import UNAVAILABLE, LoadTable
from bridge.server.workers.channel import Assignment
from bridge.server.workers.child import Child
from bridge.server.workers.sizing import share_of, worker_count
from bridge.settings import Settings

# This leaves the parent time to exit within the 10 s that an instance may take.
STOP_SECONDS = SHUTDOWN_SECONDS + 1


class WorkerFailed(Exception):
    """A worker ended, or could not be started."""


class Pool:
    def __init__(self, settings: Settings, identity: Identity, main: socket.socket) -> None:
        self._settings, self._identity, self._main = settings, identity, main
        self.size = worker_count(settings)
        self.loads = LoadTable.create(self.size)
        self.any_started, self.all_started = asyncio.Event(), asyncio.Event()
        self._children: dict[int, Child] = {}
        self._is_draining = False
        self._stopping = asyncio.Event()
        self._ended_counts: list[Metric] = []  # What the workers that have ended had counted.
        self._gauges: list[Metric] = []
        self._incidents = Incidents()

    async def run(self) -> None:
        """Runs until cancelled. Raises the cause if a worker ends before any has started."""
        tasks = [asyncio.create_task(self._keep_running(n)) for n in range(1, self.size + 1)]
        try:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            ended.pop().result()
        finally:
            self._stopping.set()
            self.send_signal(signal.SIGTERM)
            await asyncio.wait(tasks, timeout=STOP_SECONDS)
            self.send_signal(signal.SIGKILL)
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 0.3)

    def send_signal(self, number: int) -> None:
        for child in self._children.values():
            child.process.send_signal(number)

    def drain(self) -> None:
        self._is_draining = True
        self.send_signal(signal.SIGUSR1)

    async def _keep_running(self, number: int) -> None:
        history = CrashHistory()
        while not self._stopping.is_set():
            cause = await self._run_once(number)
            if self._stopping.is_set():
                return
            if not self.any_started.is_set():
                raise cause
            delay = history.note_crash()
            metrics.task_crashes.of("worker").value += 1
            self._incidents.add("worker.ended", None, str(cause))
            log.error("worker.ended", worker=number, reason=str(cause), replaced_in=delay)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), delay)

    async def _run_once(self, number: int) -> Exception:
        """Returns why the worker ended."""
        settings = share_of(self._settings, number)
        try:
            files = self._main.fileno(), self.loads.file
            child = Child(Assignment(number, settings, self._identity, *files))
        except OSError as error:
            return WorkerFailed(f"worker {number} cannot be started: {error.strerror}")
        self._children[number] = child
        if self._is_draining:
            child.process.send_signal(signal.SIGUSR1)
        status = await child.watch(self._note_start)
        self.loads.post(number, UNAVAILABLE)
        # No scrape can come between these two lines, so none misses the counts or has them twice.
        del self._children[number]
        self._ended_counts = combine_metrics([self._ended_counts, child.counts])
        how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        return child.failure or WorkerFailed(f"worker {number} {how}")

    def _note_start(self) -> None:
        self.any_started.set()
        if sum(child.has_started for child in self._children.values()) == self.size:
            self.all_started.set()

    async def scrape(self) -> bytes:
        own = await read_gauges_of_process()
        asked = [child.refresh_metrics() for child in self._children.values()]
        own += worker_gauges(self.size, answering=sum(await asyncio.gather(*asked)))
        gauges = combine_metrics([own, *(child.gauges for child in self._children.values())])
        # While no worker runs, the series that only workers have stay, at zero.
        present = {family.name for family in gauges}
        gauges += [zeroed(family) for family in self._gauges if family.name not in present]
        self._gauges = gauges
        return as_text(gauges + self._counts())

    def _counts(self) -> list[Metric]:
        living = (child.counts for child in self._children.values())
        return combine_metrics([read_counts(), self._ended_counts, *living])

    async def report(self, query: Query) -> Report:
        children = dict(self._children)
        answers = await asyncio.gather(*(child.report(query) for child in children.values()))
        reports = dict.fromkeys(range(1, self.size + 1)) | dict(zip(children, answers, strict=True))
        return combine_reports(reports, self._counts(), self._incidents.listed(), query)
