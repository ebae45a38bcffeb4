"""The load generator: raw sockets and pre-built frames. It fails on any loss or reordering.

Each payload ends with a mark that names its flow and its place in that flow's ring of frames.
"""

import json
import select
import time
from collections import defaultdict, deque
from itertools import accumulate, cycle, zip_longest
from random import Random

from websockets.frames import Opcode

from benchmarks.relays import client_frame
from tests.support import wire

MARK, MARK_BYTES = b"`", 7
PING_FRAME = 0x89
PATIENCE = 20  # Seconds after which a message counts as lost.


class Flow:
    """Messages from one socket to one target. Each arrival lets `then` send another."""

    def __init__(self, link, frames):
        self.link, self.then = link, self
        self.ring = len(frames)
        self.sent = self.arrived = 0
        self._blob = memoryview(b"".join(frames * 2))
        self._offsets = [0, *accumulate(map(len, frames * 2))]

    def next_frames(self, count):
        start = self.sent % self.ring
        self.sent += count
        return self._blob[self._offsets[start] : self._offsets[start + count]]


class Generator:
    def __init__(self, relay, workload):
        self.relay, self.workload = relay, workload
        self._dice = Random(1)
        self._poll = select.epoll()
        self._links, self._unparsed, self._marks = {}, {}, {}
        self._buffer = memoryview(bytearray(1 << 20))
        self.flows, self.leading = [], []
        for _ in range(workload.users):
            self._add_user()
        self._senders = cycle(self.leading)
        relay.wait_until_routable()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for link in self._links.values():
            link.close()
        self._poll.close()

    def _add_user(self):
        user = self.relay.new_user()
        machines = [wire.new_id() for _ in range(self.workload.endpoints)]
        links = [self.relay.join(n, user, machine) for n, machine in enumerate(machines)]
        for link in links:
            self._links[link.fileno()], self._unparsed[link.fileno()] = link, b""
            self._poll.register(link, select.EPOLLIN)
        for sender, target in self.workload.routes():
            kind = "request" if self.workload.is_answered else "event"
            self.leading.append(flow := self._add_flow(links[sender], user, machines[target], kind))
            if self.workload.is_answered:
                flow.then = self._add_flow(links[target], user, machines[sender], "response")
                flow.then.then = flow

    def _add_flow(self, link, user, target, kind):
        marks = [f"`{len(self.flows):04x}{n:02x}" for n in range(self.workload.distinct_frames)]
        frames = []
        for mark in marks:
            envelope = {"type": kind, "message_id": wire.new_id(), "target": target}
            envelope |= (
                {"reply_to": wire.new_id()} if kind == "response" else {"method": "task.output"}
            )
            envelope["payload"] = self.workload.payload(self._dice) | {"n": mark}
            text = json.dumps(envelope, separators=(",", ":"), ensure_ascii=False)
            frames.append(self.relay.frame(user, target, text.encode()))
        self.flows.append(flow := Flow(link, frames))
        self._marks |= {mark.encode(): (flow, n) for n, mark in enumerate(marks)}
        return flow

    @property
    def arrived(self):
        return sum(flow.arrived for flow in self.flows)

    def send(self, counts):
        """Send this many messages on each flow, in one write for each socket."""
        by_link = {}
        for flow, count in counts.items():
            by_link.setdefault(flow.link, []).append(flow.next_frames(count))
        for link, parts in by_link.items():
            link.sendall(parts[0] if len(parts) == 1 else b"".join(parts))

    def receive(self, timeout):
        """Read what is there. Returns how many messages arrived on each flow."""
        counts, marks, ping = {}, self._marks, self.relay.PING
        for descriptor, _ in self._poll.poll(timeout, 64):
            link = self._links[descriptor]
            size = link.recv_into(self._buffer)
            assert size, f"{self.relay.NAME} closed a connection"
            data = self._unparsed[descriptor] + self._buffer[:size]
            at, length = 0, len(data)
            while at + 2 <= length:
                size, start = data[at + 1], at + 2
                if size == 126:
                    size, start = int.from_bytes(data[start : start + 2]), start + 2
                elif size == 127:
                    size, start = int.from_bytes(data[start : start + 8]), start + 8
                if (end := start + size) > length:
                    break
                if data[at] == PING_FRAME:
                    link.sendall(client_frame(data[start:end], Opcode.PONG))
                elif size < MARK_BYTES and data[start:end] == ping:
                    link.sendall(self.relay.PONG)
                else:
                    while (start := data.find(MARK, start, end) + MARK_BYTES) >= MARK_BYTES:
                        flow, place = marks[data[start - MARK_BYTES : start]]
                        assert place == flow.arrived % flow.ring, "a message was lost or reordered"
                        flow.arrived += 1
                        counts[flow] = counts.get(flow, 0) + 1
                at = end
            self._unparsed[descriptor] = data[at:]
        return counts

    def answer_pings(self):
        """Call this every few seconds while nothing is being sent, to stay connected."""
        while self._poll.poll(0, 1):
            self.receive(0)

    def start(self):
        self.send(dict.fromkeys(self.leading, self.workload.in_flight))

    def keep_going(self, seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.send({flow.then: count for flow, count in self.receive(0.1).items()})

    def keep_pace(self, seconds):
        """Open loop, until all has arrived. Returns the delays, as `keep_pace_together` does."""
        return keep_pace_together([self], seconds)[0]

    def pace(self, seconds, delays):
        """Each step sends a message if one is due, and adds to `delays` for those that arrived."""
        workload, due_times, unfinished = self.workload, defaultdict(deque), 0
        gap = 1 / (workload.rate * len(self.leading))
        due = time.monotonic()
        end = due + seconds
        while due < end or unfinished:
            if due < end and due <= time.monotonic():
                self.send({(flow := next(self._senders)): 1})
                due_times[flow.then].append(due)  # `then` is the response, or else the flow itself.
                due += self._dice.expovariate(1 / gap) if workload.is_irregular else gap
                unfinished += 1
            arrivals, now = self.receive(0), time.monotonic()
            for flow, count in arrivals.items():
                if flow in due_times:
                    delays += [now - due_times[flow].popleft() for _ in range(count)]
                    unfinished -= count
                else:
                    self.send({flow.then: count})
            assert now < end + PATIENCE, "messages were lost"
            yield

    def finish(self):
        deadline = time.monotonic() + PATIENCE
        while any(flow.arrived != flow.sent for flow in self.flows):
            assert time.monotonic() < deadline, "messages were lost"
            self.receive(0.1)


def keep_pace_together(generators, seconds):
    """Run paced workloads at once, and return each one's delays in seconds.

    A delay counts from when a message was due, whether or not it left then, to its arrival or that
    of its response. This never sleeps, because sleeping would bunch the messages up.
    """
    delays = [[] for _ in generators]
    paces = [each.pace(seconds, own) for each, own in zip(generators, delays, strict=True)]
    for _ in zip_longest(*paces):
        pass
    return delays
