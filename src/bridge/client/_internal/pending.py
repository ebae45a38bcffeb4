"""The requests that are waiting for a response."""

import asyncio
from collections import OrderedDict
from typing import NamedTuple

from bridge.client.errors import BridgeError, NotDelivered, OutcomeUnknown
from bridge.protocol.envelope import Envelope
from bridge.protocol.frames import Problem

# A duplicate response can only match a request whose id was reused, which happens soon or never.
REMEMBERED_RESPONSES = 4096


class _Request(NamedTuple):
    message_id: str
    target: str
    written: asyncio.Future[bool]  # Cancelling this keeps the outbox from writing the request.
    outcome: asyncio.Future[bytes]

    def fail(self, error: BridgeError) -> None:
        self.written.cancel()
        if not self.outcome.done():
            self.outcome.set_exception(error)

    def give_up(self, why: str, code: str) -> BridgeError:
        """Return the error to raise, which depends on whether the request was written."""
        if self.written.cancel() or self.written.cancelled():
            return NotDelivered(Problem(code, f"{why}; nothing was sent", True), self.message_id)
        return OutcomeUnknown(why, self.message_id)


class PendingRequests:
    """Ids are compared in lower case, since some peers answer in upper case."""

    def __init__(self) -> None:
        self._requests: dict[str, _Request] = {}
        self._response_ids: OrderedDict[str, None] = OrderedDict()

    def __contains__(self, message_id: str) -> bool:
        return message_id.lower() in self._requests

    async def wait(
        self, message_id: str, target: str, written: asyncio.Future[bool], timeout: float
    ) -> bytes:
        request = _Request(message_id, target, written, asyncio.Future())
        self._requests[message_id.lower()] = request
        try:
            async with asyncio.timeout(timeout):
                return await request.outcome
        except TimeoutError:
            raise request.give_up("the request timed out", "send_timeout") from None
        finally:
            del self._requests[message_id.lower()]
            written.cancel()

    def answer(self, response: Envelope) -> bool:
        """Return False for a response that is late, unexpected, misdirected or a duplicate."""
        request = self._requests.get((response.reply_to or "").lower())
        if request is None or request.outcome.done() or request.target != response.source:
            return False
        if response.message_id.lower() in self._response_ids:
            return False
        self._response_ids[response.message_id.lower()] = None
        if len(self._response_ids) > REMEMBERED_RESPONSES:
            self._response_ids.popitem(last=False)
        request.written.cancel()  # A retry that is still queued was answered by its first attempt.
        request.outcome.set_result(bytes(response.payload))
        return True

    def refuse(self, message_id: str, problem: Problem) -> bool:
        """Return False if no waiting request has this id."""
        if request := self._requests.get(message_id.lower()):
            request.fail(NotDelivered(problem, request.message_id))
        return request is not None

    def fail_all(self) -> None:
        for request in self._requests.values():
            request.fail(request.give_up("the connection ended", "not_connected"))
