"""One worker process as its parent sees it, from its start to its exit."""

import asyncio
import itertools
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from prometheus_client.core import Metric

from bridge.http.ops.actor_report import Query, Report
from bridge.logs import log
from bridge.server.workers.channel import (
    Answer,
    Assignment,
    Channel,
    Counts,
    Failed,
    Question,
    Started,
)

STOP_SIGNALS = signal.SIGTERM, signal.SIGINT
FORWARDED_SIGNALS = signal.SIGHUP, signal.SIGUSR1
# Well within the 3 s that `bridge top` waits for the parent.
ANSWER_SECONDS = 2.0
FROZEN_SECONDS = 20


class Child:
    def __init__(self, assignment: Assignment) -> None:
        """Starts the process. Raises `OSError`."""
        self.number = assignment.number
        self.has_started = False
        self.failure: Exception | None = None
        # The last figures that it sent, which stand in while it does not answer.
        self.counts: list[Metric] = []
        self.gauges: list[Metric] = []
        self._silent_seconds = 0.0
        self._ids = itertools.count()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._end, theirs = socket.socketpair()
        with theirs:
            self.process = _spawn(assignment, theirs.fileno())

    async def watch(self, on_started: Callable[[], None]) -> int:
        """Returns the exit status."""
        self._channel = await Channel.open(self._end)
        watchdog = asyncio.create_task(self._kill_if_frozen())
        with closing(self._channel):
            async for message in self._channel.messages():
                self._silent_seconds = 0
                match message:
                    case Counts(families):
                        self.counts = families
                    case Answer(id, content):
                        if isinstance(content, list):
                            self.gauges = content
                        self._settle(id, content)
                    case Started():
                        self.has_started = True
                        self._channel.send(Question(next(self._ids), None))
                        on_started()
                    case Failed(error):
                        self.failure = error
        self.has_started = False
        for id in self._answers:
            self._settle(id, None)
        while (status := self.process.poll()) is None:
            await asyncio.sleep(0.02)
        watchdog.cancel()
        return status

    async def refresh_metrics(self) -> bool:
        """Bring `counts` and `gauges` up to date. Returns whether the worker answered."""
        return await self._ask(None) is not None

    async def report(self, query: Query) -> Report | None:
        report: Report | None = await self._ask(query)
        return report

    async def _ask(self, query: Query | None) -> Any:
        if not self.has_started:
            return None
        id = next(self._ids)
        self._answers[id] = asyncio.get_running_loop().create_future()
        self._channel.send(Question(id, query))
        try:
            return await asyncio.wait_for(self._answers[id], ANSWER_SECONDS)
        except TimeoutError:
            return None
        finally:
            del self._answers[id]

    def _settle(self, id: int, content: object) -> None:
        if (answer := self._answers.get(id)) and not answer.done():
            answer.set_result(content)

    async def _kill_if_frozen(self) -> None:
        """The other workers pass the liveness probe, so nothing else would end a frozen one."""
        # Counting our own wake-ups, not the clock, spares workers that were paused along with us.
        while self._silent_seconds < FROZEN_SECONDS:
            await asyncio.sleep(1)
            # It sends nothing while Python starts, which on a busy machine takes much longer.
            self._silent_seconds += 1 if self.counts else 0.2
        log.error("worker.frozen", worker=self.number, pid=self.process.pid)
        self.process.kill()


def _spawn(assignment: Assignment, channel: int) -> subprocess.Popen[bytes]:
    # The worker inherits the mask, so a signal waits until the worker has a handler for it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS + FORWARDED_SIGNALS)
    try:
        process = subprocess.Popen(
            # -P keeps files in the current folder from being imported.
            [sys.executable, "-P", "-m", "bridge.server.workers.worker", str(channel)],
            stdin=subprocess.PIPE,
            pass_fds=(channel, assignment.main_port, assignment.load_table),
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    assert process.stdin
    with suppress(BrokenPipeError), process.stdin:
        pickle.dump(assignment, process.stdin)
    return process
