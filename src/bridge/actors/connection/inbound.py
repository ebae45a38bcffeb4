"""What a connection does with the frames that it reads: charge, check, stamp, and hand them on."""

import math
from time import time
from typing import TYPE_CHECKING

from bridge import metrics
from bridge.actors.connection.rates import Allowance
from bridge.actors.router.outcomes import Parcel
from bridge.protocol import problems
from bridge.protocol.envelope import readable_id, stamp
from bridge.protocol.frames import ErrorFrame, Problem, Rejected

if TYPE_CHECKING:
    from bridge.actors.supervisor import Node


class Intake:
    __slots__ = ("abuse", "_user", "_machine", "_generation", "_allowance", "_router", "_ledger")

    def __init__(
        self, node: "Node", user: str, machine: str, generation: int, allowance: Allowance
    ) -> None:
        self.abuse: Problem | None = None  # Set once the endpoint has stayed over its rate.
        self._user, self._machine, self._generation = user, machine, generation
        self._allowance = allowance
        self._router, self._ledger = node.router, node.ledger

    def take(self, frames: list[bytes], size: int) -> list[ErrorFrame]:
        """Give the router one parcel for each target. Returns the errors for all other frames."""
        errors: list[ErrorFrame] = []
        metrics.received_bytes.value += size
        if self._allowance.take(len(frames), size):
            frames = self._within_rate(frames, errors)
        now = time()
        try:
            by_target = stamp(frames, self._machine, int(now * 1000))
        except Rejected:
            by_target = self._stamp_singly(frames, int(now * 1000), errors)
        for target, stamped in by_target.items():
            parcel = Parcel(self._user, self._machine, self._generation, target, now, stamped)
            if not self._router.offer(parcel):
                problem = problems.SERVICE_UNAVAILABLE
                self._ledger.record(parcel, problem.code)
                errors += [ErrorFrame(problem, message_id) for message_id in parcel.message_ids()]
        return errors

    def take_noise(self, count: int) -> None:
        if wait := self._allowance.take(count, 0):
            self._over_rate(wait)

    def _within_rate(self, frames: list[bytes], errors: list[ErrorFrame]) -> list[bytes]:
        admitted = []
        for frame in frames:
            if wait := self._allowance.take(1, len(frame)):
                errors.append(self._refusal(frame, self._over_rate(wait)))
            else:
                admitted.append(frame)
        return admitted

    def _stamp_singly(
        self, frames: list[bytes], routed_at: int, errors: list[ErrorFrame]
    ) -> dict[str, list[bytes]]:
        by_target: dict[str, list[bytes]] = {}
        for frame in frames:
            try:
                for target, stamped in stamp([frame], self._machine, routed_at).items():
                    by_target.setdefault(target, []).extend(stamped)
            except Rejected as rejected:
                errors.append(self._refusal(frame, rejected.problem))
        return by_target

    def _over_rate(self, wait: float) -> Problem:
        advice = self._allowance.note_refusal(wait)
        problem = problems.rate_limited(math.ceil((advice or wait) * 1000))
        if advice is None:
            self.abuse = problem
        return problem

    def _refusal(self, frame: bytes, problem: Problem) -> ErrorFrame:
        named = readable_id(frame)
        self._ledger.record_unrouted(self._user, self._machine, named, len(frame), problem.code)
        return ErrorFrame(problem, named)
