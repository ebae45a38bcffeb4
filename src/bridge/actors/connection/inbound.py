"""The checks on what an endpoint sends: its rate limits, and then each frame's envelope."""

import math
from time import time

from bridge import metrics
from bridge.actors.messages import Parcel, Router
from bridge.actors.rates import Allowance
from bridge.actors.router.outcomes import Outcomes
from bridge.protocol import problems
from bridge.protocol.envelope import readable_id, stamp
from bridge.protocol.frames import ErrorFrame, Problem, Rejected


class Inbound:
    __slots__ = ("abuse", "_user", "_machine", "_generation", "allowance", "_router", "_outcomes")

    def __init__(
        self,
        user: str,
        machine: str,
        generation: int,
        allowance: Allowance,
        router: Router,
        outcomes: Outcomes,
    ) -> None:
        self.abuse: Problem | None = None  # Set once the endpoint has stayed over its rate.
        self._user, self._machine, self._generation = user, machine, generation
        self.allowance, self._router, self._outcomes = allowance, router, outcomes

    def route(self, frames: list[bytes], size: int) -> list[ErrorFrame]:
        """Give the router one parcel for each target. Returns the errors for all other frames."""
        errors: list[ErrorFrame] = []
        metrics.received_bytes.value += size
        if self.allowance.take(len(frames), size):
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
                self._outcomes.record(parcel, problem.code)
                errors += [ErrorFrame(problem, message_id) for message_id in parcel.message_ids()]
        return errors

    def refuse(self, frames: list[bytes], problem: Problem) -> list[ErrorFrame]:
        """The errors for these frames. One without an id is left out: it would explain a close."""
        errors = (self._refusal(frame, problem) for frame in frames)
        return [error for error in errors if error.reply_to]

    def charge_empty_frames(self, count: int) -> None:
        if wait := self.allowance.take(count, 0):
            self._over_rate(wait)

    def _within_rate(self, frames: list[bytes], errors: list[ErrorFrame]) -> list[bytes]:
        admitted = []
        for frame in frames:
            if wait := self.allowance.take(1, len(frame)):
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
        advice = self.allowance.note_refusal(wait)
        problem = problems.rate_limited(math.ceil((advice or wait) * 1000))
        if advice is None:
            self.abuse = problem
        return problem

    def _refusal(self, frame: bytes, problem: Problem) -> ErrorFrame:
        self._outcomes.record_unrouted(
            self._user, self._machine, frame, problem.code, problem.message
        )
        return ErrorFrame(problem, readable_id(frame))
