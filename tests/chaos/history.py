"""What clients saw during a run, and the promises that can be checked on that alone."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import combinations

from tests.support.outages import EVERYWHERE, LOSING_DATA, TOTAL

# A message is settled within this long: the longest fault, and the recovery from it.
GRACE = 9.0
# The 2 s within which sends must work again, and a margin for a busy machine.
RECOVERY = 3.0
# The fault of a busy machine that did not run our clients and proxies for over a second.
OWN_STALL = "own_stall"


@dataclass
class Fault:
    name: str
    instance: int
    start: float
    end: float = math.inf
    held_from: float = 0
    held_until: float = 0

    def touches(self, instance, start, end=None):
        """Whether it may have disturbed this instance's use of Redis at some time in this span."""
        if self.name in ("no_fault", "unknown_item", "redis_slow") or "postgres" in self.name:
            return False
        is_everywhere = self.name in EVERYWHERE | LOSING_DATA | {"rolling_restart", OWN_STALL}
        is_during = self.start < (end or start) + 1 and start < self.end + RECOVERY
        return is_during and (is_everywhere or instance in (self.instance, None))


@dataclass(eq=False)
class Connection:
    user: str
    machine: str
    instance: int
    opened: float
    welcomed: float = math.inf
    ended: float = math.inf
    code: int | None = None  # Only if it did not leave by itself.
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
    faults: list = field(default_factory=list)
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
            *(self._answerable, self._snapshots, self._superseding, self._outages, self._closes),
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

    def _hits(self, fault, send):
        """Whether the fault struck the instance of the sender, or of a target that was open."""
        parties = [send.sender, *(c for c in self._targets(send) if c.opened < send.at + 1)]
        recent = [c for c in parties if c.ended > send.at - GRACE]
        return any(fault.touches(each.instance, send.at) for each in recent)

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
            if any(self._hits(fault, send) for fault in self.faults):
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

    def _superseding(self):
        superseded = defaultdict(lambda: math.inf)
        for connections in self._of_machine.values():
            for old, new in combinations(connections, 2):
                if old.welcomed < new.opened:
                    superseded[old] = min(superseded[old], new.welcomed)
        for call in self.calls:
            if call.action == "revoke" and call.succeeded:
                for old in self._of_machine[call.user, call.machine]:
                    if old.welcomed < call.started:
                        superseded[old] = min(superseded[old], call.finished)
        for message_id, (receiver, *_) in self._receivers.items():
            send = self.sends[message_id]
            for party in send.sender, receiver:
                if send.at > superseded[party]:
                    yield f"promise 5: {send} passed after {party} was superseded"

    def _outages(self):
        for fault in self.faults:
            for send in self.sends.values() if fault.name in TOTAL else ():
                is_late = fault.held_from + 2 < send.at < fault.held_until - 0.5
                if (
                    is_late
                    and send.sender.instance == fault.instance
                    and send.id in self._receivers
                ):
                    yield f"promise 6: {send} passed without Redis"
        for message_id, error in self._errors.items():
            send = self.sends[message_id]
            is_ours = error["code"] == "service_unavailable"
            if is_ours and not any(self._hits(fault, send) for fault in self.faults):
                yield f"promise 6: {send} was refused while all was well"

    def _closes(self):
        """Every close needs a cause in that endpoint's own story. A fault of a store is none."""
        revoked = {(call.user, call.machine) for call in self.calls if call.action == "revoke"}
        for each in self.connections:
            rivals = [r for r in self._of_machine[each.user, each.machine] if r is not each]
            faults = {f.name for f in self.faults if f.touches(each.instance, each.ended)}
            later_hello = any(each.opened - GRACE < r.opened < each.ended for r in rivals)
            is_hello = each.welcomed == math.inf
            had_fault = any(
                f.start < each.ended and each.opened < f.end + RECOVERY for f in self.faults
            )
            has_cause = {
                None: True,
                1006: "instance_killed" in faults or (is_hello and "rolling_restart" in faults),
                1008: any(e["error"]["code"] == "endpoint_limit_exceeded" for e in each.errors),
                1011: OWN_STALL in faults,  # No pong came. A crash is found in the output.
                1012: "rolling_restart" in faults,
                # Without its leases, Redis cannot show whether a later hello replaced this one.
                1013: had_fault if is_hello else later_hello and self._lost_leases(each),
                4001: any(rival.opened < each.ended for rival in rivals),
                4002: (each.user, each.machine) in revoked,
            }
            if not has_cause.get(each.code):
                yield f"close: {each} got {each.code} for no fault of its own"

    def _lost_leases(self, connection):
        """The run's leases are so short that an outage of a few seconds also loses them."""
        span = connection.instance, connection.ended - GRACE, connection.ended
        return any(
            fault.touches(*span) and (fault.name in LOSING_DATA or fault.end - fault.start > 2)
            for fault in self.faults
        )
