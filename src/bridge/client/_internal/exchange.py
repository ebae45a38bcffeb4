"""Sends an agent's messages and dispatches those that arrive, across all its connections."""

import asyncio
from collections import Counter
from collections.abc import Callable
from functools import partial
from time import monotonic
from uuid import uuid4

from bridge.client._internal.codec import encode_message, failure_payload
from bridge.client._internal.handlers import Handlers
from bridge.client._internal.inbox import Inbox
from bridge.client._internal.log import EXITS, log, log_failure
from bridge.client._internal.outbox import Outbox
from bridge.client._internal.pending import PendingRequests
from bridge.client.errors import NotDelivered
from bridge.client.messages import Message, Sendable
from bridge.client.names import printable
from bridge.protocol.codes import ErrorCode
from bridge.protocol.envelope import Envelope
from bridge.protocol.frames import ErrorFrame, Limits, Problem
from bridge.protocol.rules import CALM_SECONDS, MAX_FRAME_BYTES

_BUSY = failure_payload("busy", "too many requests are waiting; this one did not run")


class Exchange:
    def __init__(self) -> None:
        self.handlers = Handlers()
        self.inbox, self.outbox = Inbox(self._handle), Outbox()
        self.on_refused: Callable[[NotDelivered], object] | None = None
        self.discarded: Counter[str] = Counter()
        self._pending = PendingRequests()
        self._frame_limit = MAX_FRAME_BYTES
        self._not_connected = Problem("not_connected", "not connected", retryable=True)

    def go_online(self, limits: Limits) -> None:
        self._frame_limit = limits.max_frame_bytes
        self.outbox.open(limits)

    def go_offline(self, why: str, will_reconnect: bool) -> None:
        self._not_connected = Problem("not_connected", f"not connected: {why}", will_reconnect)
        self._pending.fail_all()
        self.outbox.close()

    async def request(
        self, target: str, method: str, payload: Sendable, message_id: str | None, timeout: float
    ) -> bytes:
        message_id, written = self._queue("request", target, method, payload, message_id)
        return await self._pending.wait(message_id, target.lower(), written, timeout)

    async def send(
        self, target: str, method: str, payload: Sendable, message_id: str | None
    ) -> str:
        message_id, written = self._queue("event", target, method, payload, message_id)
        if not await written:
            raise NotDelivered(self._not_connected, message_id)
        return message_id

    def _queue(
        self, kind: str, target: str, method: str, payload: Sendable, message_id: str | None
    ) -> tuple[str, asyncio.Future[bool]]:
        if message_id is None:
            message_id = str(uuid4())
        elif message_id in self._pending:
            raise ValueError("a request with this message_id is still waiting for its response")
        fields = {"type": kind, "message_id": message_id, "target": target, "method": method}
        frame = encode_message(self._frame_limit, payload, **fields)
        if not self.outbox.is_open:
            raise NotDelivered(self._not_connected, message_id)
        return message_id, self.outbox.put(frame)

    def on_message(self, envelope: Envelope) -> None:
        if envelope.type == "response":
            if not self._pending.answer(envelope):
                self.discard("unmatched_response", envelope.message_id)
        elif not self.inbox.offer(message := Message(envelope)):
            self.discard("handler_overrun", message)
            if message.type == "request":
                self.outbox.offer(self._response(message, _BUSY))

    async def _handle(self, message: Message) -> None:
        payload = await self.handlers.run(message, lambda: self.inbox.is_closed)
        if message.type == "event":
            return
        frame = self._response(message, payload)
        if self.inbox.is_closed and self.outbox.is_open:
            self.outbox.offer(frame)  # Closing must not wait for the rate limit.
        # Without the shield, a handler that cancelled its own task would lose its response.
        elif not (self.outbox.is_open and await asyncio.shield(self.outbox.put(frame))):
            self.discard("unsent_response", message)

    def _response(self, request: Message, payload: Sendable) -> bytes:
        ids = {"message_id": str(uuid4()), "target": request.source, "reply_to": request.message_id}
        encode = partial(encode_message, self._frame_limit, type="response", **ids)
        try:
            return encode(payload)
        except NotDelivered as error:
            log.error("the response to %r cannot be sent: %s", request, error)
            why = f"the handler ran, but its response cannot be sent: {error.message}"
            return encode(failure_payload("invalid_response", why))

    def on_error(self, error: ErrorFrame) -> None:
        problem = error.error
        if problem.code == ErrorCode.RATE_LIMITED:
            wait_ms = min(problem.retry_after_ms or 1250 * CALM_SECONDS, 2**31)
            self.outbox.pacer.pause(wait_ms / 1000, monotonic())
        if error.reply_to is None or self._pending.refuse(error.reply_to, problem):
            return
        if self.on_refused is None:
            self.discard("refused_by_bridge", printable(f"{error.reply_to}, {problem.code}"))
            return
        try:
            self.on_refused(NotDelivered(problem, error.reply_to))
        except EXITS:
            raise
        except BaseException as failure:
            log_failure("the on_refused callback", failure)

    def discard(self, reason: str, what: object) -> None:
        """Count each frame, but log only the 1st, 2nd, 4th and so on, to keep the log small."""
        self.discarded[reason] += 1
        if self.discarded[reason].bit_count() == 1:
            log.warning("%s: %s (%d so far)", reason, what, self.discarded[reason])
