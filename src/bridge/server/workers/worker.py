"""A worker process: it serves the main port that it inherits, and answers its parent's questions.

To other workers it is one more instance, which they reach through Redis.
"""

import asyncio
import ctypes
import os
import pickle
import signal
import socket
import sys
from contextlib import suppress

from bridge import logs
from bridge.http.ops.prometheus import read_counts
from bridge.http.ops.source import OwnProcess
from bridge.server.instance import Server
from bridge.server.process import run_until_signalled
from bridge.server.workers.balancing import POST_SECONDS, UNAVAILABLE, LoadTable, may_accept
from bridge.server.workers.channel import (
    Answer,
    Assignment,
    Channel,
    Counts,
    Failed,
    Question,
    Started,
)
from bridge.server.workers.child import FORWARDED_SIGNALS, STOP_SIGNALS
from bridge.settings import BadSetting
from bridge.store.errors import StoreUnavailable
from bridge.store.production import open_stores

COUNTS_SECONDS = 2.0
_PR_SET_PDEATHSIG = 1


class Worker:
    _channel: Channel
    _server: Server
    _figures: OwnProcess

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._loads = LoadTable(assignment.load_table)

    async def run(self, end: socket.socket) -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        self._channel = await Channel.open(end)
        # If one of these tasks crashes, the worker exits and is replaced.
        async with asyncio.TaskGroup() as tasks:
            helpers = [tasks.create_task(self._listen(tasks)), tasks.create_task(self._report())]
            try:
                await self._serve()
            except (BadSetting, StoreUnavailable) as error:
                self._channel.send(Failed(error))
            finally:
                self._channel.send(Counts(read_counts()))
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._channel.flush(), 0.2)
                for task in helpers:
                    task.cancel()

    async def _serve(self) -> None:
        settings = self._assignment.settings
        identity = self._assignment.identity._replace(worker=self._assignment.number)
        self._server = Server(settings, socket.socket(fileno=self._assignment.main_port))
        async with (
            open_stores(settings) as stores,
            self._server.running(stores, identity, self._may_accept) as self._figures,
        ):
            # These have their handlers now. Any that came earlier have been waiting.
            signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED_SIGNALS)
            self._channel.send(Started())
            logs.log.info("worker.started", pid=os.getpid())
            while True:
                self._post_load()
                await asyncio.sleep(POST_SECONDS)

    def _post_load(self) -> float:
        supervisor = self._server.supervisor
        has_room = len(supervisor.connections) < supervisor.settings.max_connections
        is_ready = supervisor.is_serving and not (supervisor.is_draining or supervisor.crashing)
        load = (
            self._server.sockets.count_with_websockets() if has_room and is_ready else UNAVAILABLE
        )
        self._loads.post(self._assignment.number, load)
        return load

    def _may_accept(self, has_waited: bool) -> bool:
        return may_accept(self._post_load(), self._loads.least(), has_waited)

    async def _report(self) -> None:
        while True:
            self._channel.send(Counts(read_counts()))
            await self._channel.flush()
            await asyncio.sleep(COUNTS_SECONDS)

    async def _listen(self, tasks: asyncio.TaskGroup) -> None:
        async for question in self._channel.messages():
            tasks.create_task(self._answer(question))
        os._exit(1)  # The parent was killed, so the port must be free at once for its successor.

    async def _answer(self, question: Question) -> None:
        if question.query:
            answer = Answer(question.id, await self._figures.report(question.query))
        else:
            answer = Answer(question.id, await self._figures.gauges())
        self._channel.send(Counts(read_counts()))
        self._channel.send(answer)


def main() -> None:
    if sys.platform == "linux":  # This ends even a frozen worker, which `_listen` cannot.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    signal.signal(signal.SIGHUP, lambda *_: None)  # With TLS, it later reloads the certificate.
    assignment: Assignment = pickle.load(sys.stdin.buffer)
    end, worker = socket.socket(fileno=int(sys.argv[1])), Worker(assignment)
    logs.share_output(assignment.load_table, worker=assignment.number)
    run_until_signalled(assignment.settings, lambda: worker.run(end))


if __name__ == "__main__":
    main()
