"""What a rolling restart of two instances does to requests, with a drain and with SIGTERM alone."""

import asyncio
import json
import random
import signal
from collections import Counter

from benchmarks.crowd import Crowd
from benchmarks.relays import DefaultLimits
from tests.support import raw, wire


class Caller:
    """An endpoint that calls its user's other one, answers calls, and reconnects.

    Its requests end as those of the Python client do. With no connection nothing is sent. An error
    that names a request fails it. A close or a timeout makes its outcome unknown.
    """

    def __init__(self, member, peer_id, scene):
        self.member, self._peer_id, self._scene = member, peer_id, scene
        self.port = None  # While it is connected.
        self._pending = {}
        member.on_frame = self._on_frame

    async def stay_connected(self, port):
        """The member is connected to `port` already."""
        while True:
            self.port = port
            await asyncio.shield(self.member.lost)
            self.port = None
            for request_id in list(self._pending):
                self._end(request_id, "outcome_unknown")
            port = await self.member.reconnect(lambda: random.choice(self._scene.ready).port)

    async def call(self):
        if not self._is_open():
            return "not_connected"
        request = wire.message(self._peer_id, type="request")
        outcome = self._pending[request["message_id"]] = asyncio.Future()
        self.member.transport.write(raw.frame(request))
        timeout = self._scene.request_seconds + 5
        loop = asyncio.get_running_loop()
        loop.call_later(timeout, self._end, request["message_id"], "outcome_unknown")
        return await outcome

    def _is_open(self):
        return self.port is not None and self.member.close_code == 1006  # No close frame yet.

    def _end(self, request_id, outcome):
        if waiting := self._pending.pop(request_id, None):
            waiting.set_result(outcome)

    def _on_frame(self, text):
        frame = json.loads(text)
        if frame["type"] == "request":
            loop = asyncio.get_running_loop()
            loop.call_later(self._scene.request_seconds, self._respond, frame, self.member.lost)
        elif frame["type"] == "response":
            self._end(frame["reply_to"], "answered")
        elif frame["type"] == "error":
            self._end(frame.get("reply_to"), frame["error"]["code"])

    def _respond(self, request, lost):
        """Only on the connection that brought the request."""
        if not lost.done() and self._is_open():
            response = wire.message(request["source"], type="response")
            del response["method"]
            self.member.transport.write(raw.frame(response | {"reply_to": request["message_id"]}))


class RollingRestart:
    """Replaces each instance in turn as Kubernetes does: the new one is ready first."""

    def __init__(self, deployment, endpoints, seconds_between_requests, request_seconds):
        self.deployment, self.request_seconds = deployment, request_seconds
        self.ready = list(deployment.instances)
        self.crowd = Crowd(self, endpoints)
        self._requests_per_second = endpoints / seconds_between_requests
        members = self.crowd.members
        self._callers = [
            Caller(member, members[number - endpoints // 2].id, self)
            for number, member in enumerate(members)
        ]

    async def run(self, drain_seconds):
        """Counts the requests by outcome. With `drain_seconds` of 0 there is no drain."""
        ports = {member: random.choice(self.ready).port for member in self.crowd.members}
        await self.crowd.each(lambda member: member.connect(ports[member]))
        calls = []
        tasks = [asyncio.create_task(c.stay_connected(ports[c.member])) for c in self._callers]
        calling = asyncio.create_task(self._call_at_random(calls))
        try:
            for old in list(self.ready):
                await self._replace(old, drain_seconds)
            calling.cancel()
            return Counter(await asyncio.gather(*calls))
        finally:
            for task in calling, *tasks:
                task.cancel()
            await asyncio.wait(tasks)
            for member in self.crowd.members:
                member.transport.abort()
            self.deployment.check_output()  # A crash would spoil the counts.

    async def _call_at_random(self, calls):
        loop = asyncio.get_running_loop()
        due = loop.time()
        while True:
            due += random.expovariate(self._requests_per_second)
            await asyncio.sleep(due - loop.time())
            calls.append(asyncio.create_task(random.choice(self._callers).call()))

    async def _replace(self, old, drain_seconds):
        self.ready.append(await asyncio.to_thread(self.deployment.add_instance))
        await asyncio.sleep(2 * self.request_seconds)  # Until the usual number are in flight.
        self.ready.remove(old)
        if drain_seconds:
            old.process.send_signal(signal.SIGUSR1)
            await asyncio.sleep(drain_seconds)
            await wire.eventually(lambda: old.records("bridge.drained"))
        assert await asyncio.to_thread(old.stop) == 0
        await wire.eventually(
            lambda: all(c.port not in (None, old.port) for c in self._callers), 90
        )


async def rolling_restart():
    for name, drain_seconds in ("SIGTERM alone", 0), ("a 60 s drain", 60):
        with DefaultLimits(instances=2) as relay:
            scene = RollingRestart(relay.deployment, 5000, 60, request_seconds=2)
            outcomes = await scene.run(drain_seconds)
        counts = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common())
        yield f"Requests in a rolling restart with {name}", counts
