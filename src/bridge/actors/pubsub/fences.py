"""Waiting until no instance can still use a lease that was just replaced or revoked.

An instance shows that by answering a barrier. If it does not answer, the wait ends when its last
probe has run out, since it then routes nothing until it has read its leases again.
"""

import itertools
from collections.abc import Iterator

from msgspec import Struct

from bridge.actors.messages import Fence, FenceEnded
from bridge.actors.pubsub.wire import Barrier


class _Wait(Struct):
    fence: Fence
    unanswered: set[str]
    started: float


class Fences:
    def __init__(self) -> None:
        self._tokens = itertools.count()
        self._waits: dict[int, _Wait] = {}

    def add(self, fence: Fence, now: float) -> int:
        token = next(self._tokens)
        self._waits[token] = _Wait(fence, set(fence.takeover.instances_to_fence), now)
        return token

    def barriers(self, *tokens: int) -> Iterator[tuple[str, Barrier]]:
        """For the instances that have not answered; by default those of every fence."""
        for token in tokens or self._waits:
            for instance in self._waits[token].unanswered:
                yield instance, Barrier(token)

    def check(self, token: int, now: float, answered_by: str = "") -> float | None:
        """End the wait if it is over, or return the seconds until it will be."""
        if (wait := self._waits.get(token)) is None:
            return None
        wait.unanswered.discard(answered_by)
        takeover = wait.fence.takeover
        seconds = max(takeover.loss_wait, takeover.answer_wait if wait.unanswered else 0)
        if (left := wait.started + seconds - now) > 0:
            return left
        del self._waits[token]
        wait.fence.directory.tell(FenceEnded(wait.fence.subject, has_passed=True))
        return None

    def fail_all(self) -> None:
        """After an interruption we cannot know that the lease change reached the right Redis."""
        while self._waits:
            fence = self._waits.popitem()[1].fence
            fence.directory.tell(FenceEnded(fence.subject, has_passed=False))
