"""Redis Cluster: which master serves a slot, and reading keys wherever they are.

redis-py supplies the slot of a key and the parsing of redirects. Its cluster client is not used,
because it repeats commands after a broken connection and does not keep them in order.
"""

import asyncio
from bisect import bisect_right
from collections.abc import Sequence
from math import inf
from time import monotonic
from typing import Any, NamedTuple

from redis.crc import key_slot
from redis.exceptions import AskError, MovedError

from bridge.store.errors import StoreUnavailable, all_failed
from bridge.store.redis.client import Command, RedisClient, Refusal
from bridge.store.redis.server import Address, RedisServer

# A node's answer serves for this long. Added to the 1.75 s for which a probe is trusted, that is
# still less than the 2 s for which a revoke waits on an instance that does not answer.
FRESH_SECONDS = 0.2
# If a node has not answered by then, the next one is asked as well.
ASK_NEXT_SECONDS = 0.2
# Readers follow redirects, so they can use an older answer.
READER_FRESH_SECONDS = 1.0


class SlotMap(NamedTuple):
    """One node's view of the cluster."""

    ranges: list[tuple[int, int, Address]]  # The first slot, the last, and their master; sorted.
    masters: list[Address]

    def master(self, slot: int) -> Address | None:
        at = bisect_right(self.ranges, slot, key=lambda each: each[0]) - 1
        return self.ranges[at][2] if at >= 0 and slot <= self.ranges[at][1] else None


class Cluster:
    def __init__(self, server: RedisServer) -> None:
        self.server = server
        self._nodes = list(server.cluster_seeds)  # In the order in which they are asked.
        self._clients: dict[Address, RedisClient] = {}
        self._queries: dict[Address, tuple[float, asyncio.Task[SlotMap | StoreUnavailable]]] = {}

    def client(self, node: Address) -> RedisClient:
        async def locate() -> Address:
            return node

        if node not in self._clients:
            self._clients[node] = RedisClient(self.server.located_by(locate))
        return self._clients[node]

    def close(self) -> None:
        for client in self._clients.values():
            client.close()

    async def master(self, slot: int) -> Address:
        """Raises `StoreUnavailable`."""
        if master := (await self.slot_map(slot)).master(slot):
            return master
        raise StoreUnavailable(f"{self.server.name}: no master serves slot {slot}")

    async def slot_map(self, slot: int | None = None, max_age: float = FRESH_SECONDS) -> SlotMap:
        """The view of the first master that answers. Raises `StoreUnavailable`.

        A master that is cut off from the others does not know that it was replaced. So given a
        slot, that slot's own master is not believed, unless there is no other.
        """
        asked: set[Address] = set()
        waiting: dict[asyncio.Task[SlotMap | StoreUnavailable], Address] = {}
        failures: dict[str, StoreUnavailable] = {}
        while (node := next((n for n in self._nodes if n not in asked), None)) or waiting:
            if node:
                asked.add(node)
                waiting[self._query(node, max_age)] = node
            if not (done := {query for query in waiting if query.done()}):
                done, _ = await asyncio.wait(
                    waiting, timeout=ASK_NEXT_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
            for query in done:
                node, view = waiting.pop(query), query.result()
                if isinstance(view, StoreUnavailable):
                    reason = str(view).removeprefix(f"{self.server.name}: ")
                    failures[reason] = type(view)(reason)
                elif node in view.masters and (
                    slot is None or view.master(slot) != node or view.masters == [node]
                ):
                    self._nodes.sort(key=lambda each: each != node)
                    return view
        unconfirmed = StoreUnavailable("no master of the cluster has confirmed its slots")
        raise all_failed(self.server.name, [*failures.values()] or [unconfirmed])

    def _query(self, node: Address, max_age: float) -> "asyncio.Task[SlotMap | StoreUnavailable]":
        now = monotonic()
        if node not in self._queries or now - self._queries[node][0] > max_age:
            self._queries[node] = now, asyncio.create_task(self._read_slots(node))
        return self._queries[node][1]

    async def _read_slots(self, node: Address) -> SlotMap | StoreUnavailable:
        try:
            reply = await self.client(node).call("CLUSTER", "SLOTS")
        except StoreUnavailable as failure:
            return failure
        # An empty host means the one that we connected to.
        ranges = sorted(
            (first, last, (host.decode() if host else node[0], port))
            for first, last, (host, port, *_), *_ in reply
        )
        view = SlotMap(ranges, list(dict.fromkeys(master for _, _, master in ranges)))
        still_masters = [each for each in self._nodes if each in view.masters]
        self._nodes = [*dict.fromkeys([*still_masters, *view.masters, *self.server.cluster_seeds])]
        for other, client in list(self._clients.items()):
            if other not in view.masters and client.is_idle:
                self._clients.pop(other).close()
        return view


class ClusterReader:
    """Runs commands that read one key. An unreachable master refuses only its own commands."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.server = cluster, cluster.server
        self._failed_at = -inf

    async def pipeline(self, commands: Sequence[Command]) -> list[Any]:
        # A master that has failed may soon be replaced, and cannot redirect to the new one.
        is_in_doubt = monotonic() - self._failed_at < READER_FRESH_SECONDS
        max_age = FRESH_SECONDS if is_in_doubt else READER_FRESH_SECONDS
        view = await self.cluster.slot_map(max_age=max_age)
        places: dict[Address, list[int]] = {}
        for place, (_, key, *_) in enumerate(commands):
            master = view.master(key_slot(key.encode())) or view.masters[0]
            places.setdefault(master, []).append(place)
        replies: list[Any] = [None] * len(commands)

        async def read_from(master: Address, own: list[int]) -> None:
            answers = await self._send(master, [commands[place] for place in own])
            for place, reply in zip(own, answers, strict=True):
                if isinstance(reply, AskError):
                    asking = [] if isinstance(reply, MovedError) else [("ASKING",)]
                    node = reply.host or master[0], reply.port
                    *_, reply = await self._send(node, [*asking, commands[place]])
                replies[place] = reply

        await asyncio.gather(*(read_from(*each) for each in places.items()))
        return replies

    async def _send(self, node: Address, commands: list[Command]) -> list[Any]:
        try:
            return await self.cluster.client(node).pipeline(commands)
        except StoreUnavailable:
            self._failed_at = monotonic()
            return [Refusal("a master is unreachable", status_code="UNREACHABLE")] * len(commands)

    def close(self) -> None:
        self.cluster.close()
