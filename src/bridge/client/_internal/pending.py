"""Requests that await a response. Each ends once, and one timer serves them all."""

import asyncio
import math
from collections import deque
from time import monotonic

from msgspec import Struct

from bridge.client._internal.outbox import Turn
from bridge.client.errors import NotDelivered, OutcomeUnknown
from bridge.protocol.frames import Problem

# A duplicate can only fit a request whose id was reused, which happens soon or never.
REMEMBERED_RESPONSES = 4096
# Deadlines closer together than this share one pass over the table.
TICK_SECONDS = 0.02


class _Request(Struct):
    message_id: str
    target: str
    deadline: float
    turn: Turn
    response: asyncio.Future[bytes]

    def withdraw(self) -> bool:
        """Keep it from being written. False if it has been."""
        return self.turn.cancel() or self.turn.cancelled()

    def give_up(self, why: str, code: str) -> None:
        if self.withdraw():
            self.fail(
                NotDelivered(Problem(code, f"{why}; nothing was sent", True), self.message_id)
            )
        else:
            self.fail(OutcomeUnknown(why, self.message_id))

    def fail(self, error: Exception) -> None:
        if not self.response.done():
            self.response.set_exception(error)


class Pending:
    """Ids are keys in lower case: some peers answer with capitals."""

    def __init__(self) -> None:
        self._requests: dict[str, _Request] = {}
        self._responses: set[str] = set()
        self._responses_by_age: deque[str] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._due = math.inf

    def __contains__(self, message_id: str) -> bool:
        return message_id.lower() in self._requests

    async def wait(self, message_id: str, target: str, turn: Turn, timeout: float) -> bytes:
        key, response = message_id.lower(), asyncio.get_running_loop().create_future()
        request = _Request(message_id, target, monotonic() + timeout, turn, response)
        self._requests[key] = request
        if request.deadline < self._due:
            self._wake_at(request.deadline)
        try:
            return await request.response
        finally:
            del self._requests[key]
            request.withdraw()

    def answer(self, reply_to: str, source: str, response_id: str, payload: bytes) -> bool:
        """False if the response is late, unasked for, from the wrong endpoint or a duplicate."""
        request, response_id = self._requests.get(reply_to.lower()), response_id.lower()
        if request is None or request.response.done() or request.target != source:
            return False
        if response_id in self._responses:
            return False
        self._responses.add(response_id)
        self._responses_by_age.append(response_id)
        if len(self._responses) > REMEMBERED_RESPONSES:
            self._responses.remove(self._responses_by_age.popleft())
        request.withdraw()  # A retry may be answered by its first attempt.
        request.response.set_result(payload)
        return True

    def refuse(self, message_id: str, problem: Problem) -> bool:
        """False if that is not a request which anyone waits for."""
        if request := self._requests.get(message_id.lower()):
            request.withdraw()
            request.fail(NotDelivered(problem, request.message_id))
        return request is not None

    def abandon(self) -> None:
        for request in self._requests.values():
            request.give_up("the connection ended", "not_connected")
        self._wake_at(math.inf)

    def _expire(self) -> None:
        now, due = monotonic(), math.inf
        for request in self._requests.values():
            if request.deadline <= now:
                request.give_up("the request timed out", "send_timeout")
            elif request.deadline < due:
                due = request.deadline
        self._wake_at(max(due, now + TICK_SECONDS))

    def _wake_at(self, due: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._due = None, due
        if due < math.inf:
            self._timer = asyncio.get_running_loop().call_later(due - monotonic(), self._expire)
