"""Endpoints that keep talking to each other, and an account of every message."""

import asyncio
import itertools
from contextlib import suppress

from websockets.exceptions import ConnectionClosed

from tests.support.wire import Endpoint, eventually


class Traffic:
    """Two endpoints on each instance. Each sends to all the others, across instances and within."""

    def __init__(self, user, endpoints):
        self.user, self.endpoints = user, endpoints
        self.sent = {}  # By message id, in order: the sender and the target.
        self.arrived, self.refused = [], []
        self._sending = None

    @classmethod
    async def start(cls, deployment):
        user = deployment.login()
        instances = [deployment.a, deployment.a, deployment.b, deployment.b]
        traffic = cls(user, [await Endpoint.join(instance, user) for instance in instances])
        for endpoint in traffic.endpoints:
            await endpoint.sees(traffic.endpoints[-1])
        traffic._sending = asyncio.create_task(traffic._keep_sending())
        return traffic

    async def _keep_sending(self):
        while True:
            await self._send_round()
            await asyncio.sleep(0.02)

    async def _send_round(self):
        ids = []
        for sender, target in itertools.permutations(self.endpoints, 2):
            with suppress(ConnectionClosed):
                ids.append(await sender.send(target))
                self.sent[ids[-1]] = sender, target
        return ids

    def _collect(self):
        for endpoint in self.endpoints:
            for frame in endpoint.received():
                assert frame["type"] != "closed", frame
                if frame["type"] == "error":
                    assert frame["error"]["retryable"] and "reply_to" in frame, frame
                    self.refused.append((frame["reply_to"], frame["error"]["code"]))
                else:
                    self.arrived.append((frame["message_id"], endpoint))
        return {id_ for id_, _ in self.arrived}, {id_ for id_, _ in self.refused}

    async def flows(self):
        """Wait until a message gets through between every two endpoints."""

        async def all_arrive():
            ids = await self._send_round()
            await eventually(lambda: set.union(*self._collect()) >= set(ids))
            return self._collect()[0] >= set(ids)

        await eventually(all_arrive)

    async def finish(self):
        """Each message arrived once and in order or was refused, and the snapshots are true."""
        await self.flows()
        self._sending.cancel()
        await eventually(lambda: set.union(*self._collect()) >= self.sent.keys())
        outcomes = [id_ for id_, _ in self.arrived + self.refused if id_ in self.sent]
        assert sorted(outcomes) == sorted(self.sent)
        position = {id_: n for n, id_ in enumerate(self.sent)}
        for pair in itertools.permutations(self.endpoints, 2):
            got = [
                position[i] for i, by in self.arrived if self.sent.get(i) == pair and by is pair[1]
            ]
            assert got and got == sorted(got)
            await pair[0].sees(pair[1])

    def was_shown_offline(self):
        """After it was shown online. An endpoint that has no lease yet truly is offline."""
        for observer, peer in itertools.product(self.endpoints, repeat=2):
            shown = [each[peer.id]["online"] for each in observer.snapshots if peer.id in each]
            if not all(shown[shown.index(True) :]):
                return True
        return False
