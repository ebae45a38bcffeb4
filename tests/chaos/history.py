"""What clients saw during a run, and the promises that can be checked on that alone."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import combinations

# A connection that was still open this long after a send had not been given up by then: the
# longest fault, and the two seconds in which an instance must notice it, are shorter together.
GRACE = 7.0
FINAL_CODES = {1000, 1002, 1003, 1007, 1008, 1009, 4001, 4002, 4003}


@dataclass(eq=False)
class Connection:
    user: str
    machine: str
    instance: int
    opened: float
    welcomed: float = math.inf
    ended: float = math.inf
    code: int | None = None  # Only if the bridge closed it.
    received: list = field(default_factory=list)
    errors: list = field(default_factory=list)
    snapshots: list = field(default_factory=list)

    def __repr__(self):
        return f"<{self.machine[:8]} on {self.instance}, {self.opened:.3f}-{self.ended:.3f}>"

    def lasts(self, start):
        return self.welcomed <= start and self.ended > start + GRACE


@dataclass
class Send:
    id: str
    sender: Connection
    target: str
    at: float
    target_looked_online: bool
    answers: Connection | None = None


@dataclass
class Call:
    action: str
    user: str
    machine: str
    started: float
    finished: float
    succeeded: bool
    alias: str | None = None


@dataclass
class History:
    endpoint_limit: int
    connections: list = field(default_factory=list)
    sends: dict = field(default_factory=dict)  # By id, in the order sent.
    calls: list = field(default_factory=list)
    redis_outages: list = field(default_factory=list)  # Instance, start, end, whether total.
    postgres_outages: list = field(default_factory=list)  # Start and end.
    findings: list = field(default_factory=list)  # What the run saw for itself, at checkpoints.

    def violations(self):
        self._of_machine = defaultdict(list)
        self._receivers = defaultdict(list)
        self._errors = {}
        for each in self.connections:
            self._of_machine[each.user, each.machine].append(each)
            self._errors |= {e["reply_to"]: e["error"] for e in each.errors if "reply_to" in e}
            for frame in each.received:
                self._receivers[frame["message_id"]].append(each)
        checks = (
            *(self._isolation, self._at_most_once_in_order, self._nothing_vanishes),
            *(self._answerable, self._snapshots, self._ousting, self._outages, self._final_codes),
        )
        return self.findings + [violation for check in checks for violation in check()]

    def summary(self):
        return {
            "connections": len(self.connections),
            "sent": len(self.sends),
            "delivered": sum(len(each.received) for each in self.connections),
            "errors": dict(Counter(e["error"]["code"] for c in self.connections for e in c.errors)),
            "closes": dict(Counter(each.code for each in self.connections if each.code)),
            "calls": dict(Counter(call.action for call in self.calls if call.succeeded)),
        }

    def _targets(self, send):
        return self._of_machine[send.sender.user, send.target]

    def _isolation(self):
        for each in self.connections:
            for frame in each.received:
                send = self.sends[frame["message_id"]]
                meant = send.sender.user, send.target, send.sender.machine
                if (each.user, each.machine, frame["source"]) != meant:
                    yield f"isolation: {each} got {send}"
            for error in each.errors:
                if "reply_to" in error and self.sends[error["reply_to"]].sender is not each:
                    yield f"isolation: {each} got another's error"

    def _at_most_once_in_order(self):
        for message_id, receivers in self._receivers.items():
            if len(receivers) > 1:
                yield f"promise 1: {self.sends[message_id]} arrived {len(receivers)} times"
            if message_id in self._errors:
                yield f"promise 1: {self.sends[message_id]} arrived, though an error named it"
        position = {message_id: n for n, message_id in enumerate(self.sends)}
        for each in self.connections:
            latest = {}
            for frame in each.received:
                send = self.sends[frame["message_id"]]
                if position[send.id] < latest.get(send.sender, -1):
                    yield f"promise 1: {send} arrived out of order"
                latest[send.sender] = position[send.id]

    def _nothing_vanishes(self):
        for send in self.sends.values():
            is_settled = send.id in self._receivers or send.id in self._errors
            if not is_settled and send.sender.lasts(send.at):
                for target in self._targets(send):
                    if target.lasts(send.at):
                        yield f"promise 1: {send} vanished on its way to {target}"

    def _answerable(self):
        for message_id, error in self._errors.items():
            send = self.sends[message_id]
            if error["code"] not in ("target_offline", "target_unavailable", "stale_route"):
                continue
            recent = [c for c in self._targets(send) if c.opened < send.at < c.ended + GRACE]
            seen = recent[0] if send.target_looked_online and len(recent) == 1 else send.answers
            if seen and seen.ended > send.at + GRACE:
                yield f"promise 2: {send} got {error['code']}, with {seen} open"

    def _snapshots(self):
        aliases = {call.alias for call in self.calls if call.succeeded}
        for each in self.connections:
            latest = {}
            for snapshot in each.snapshots:
                if len(snapshot) > self.endpoint_limit:
                    yield f"promise 5: {each} saw {len(snapshot)} endpoints"
                for machine, view in snapshot.items():
                    # An alias whose call failed may have been applied at any time.
                    for name in ["last_seen_at"] + ["alias"] * (view["alias"] in aliases - {None}):
                        if view[name] < latest.get((machine, name), view[name]):
                            yield f"promise 4: {each} saw {machine}'s {name} go back"
                        latest[machine, name] = view[name]

    def _ousting(self):
        ousted = defaultdict(lambda: math.inf)
        for connections in self._of_machine.values():
            for old, new in combinations(connections, 2):
                if old.welcomed < new.opened:
                    ousted[old] = min(ousted[old], new.welcomed)
        for call in self.calls:
            if call.action == "revoke" and call.succeeded:
                for old in self._of_machine[call.user, call.machine]:
                    if old.welcomed < call.started:
                        ousted[old] = min(ousted[old], call.finished)
        for message_id, (receiver, *_) in self._receivers.items():
            send = self.sends[message_id]
            for party in send.sender, receiver:
                if send.at > ousted[party]:
                    yield f"promise 5: {send} passed after {party} was ousted"

    def _outages(self):
        for instance, start, end, is_total in self.redis_outages:
            for send in self.sends.values():
                is_late = send.sender.instance == instance and start + 2 < send.at < end - 0.5
                # If only the subscription was lost, a new one may serve newer connections.
                is_affected = is_total or send.sender.welcomed < start
                if is_late and is_affected and send.id in self._receivers:
                    yield f"promise 6: {send} passed without Redis"
        for start, end in self.postgres_outages:
            for each in self.connections:
                if each.welcomed < start + 0.5 < each.ended < end and each.code in (1011, 1013):
                    yield f"promise 7: {each} was closed for want of PostgreSQL"

    def _final_codes(self):
        revoked = {(call.user, call.machine) for call in self.calls if call.action == "revoke"}
        for each in self.connections:
            rivals = self._of_machine[each.user, each.machine]
            has_cause = {
                4001: any(r is not each and r.opened < each.ended for r in rivals),
                4002: (each.user, each.machine) in revoked,
                1008: any(e["error"]["code"] == "endpoint_limit_exceeded" for e in each.errors),
            }
            if each.code in FINAL_CODES and not has_cause.get(each.code):
                yield f"final code: {each} got {each.code} for no fault of its own"
