"""An agent's traffic, across all its connections: what it sends, awaits, handles and knows."""

import asyncio
from collections import Counter
from collections.abc import Callable
from time import monotonic
from typing import Literal

from bridge.client._internal.handlers import BUSY, Handlers
from bridge.client._internal.inbox import Inbox
from bridge.client._internal.log import EXITS, log, log_discard, log_failure
from bridge.client._internal.outbox import Outbox
from bridge.client._internal.pacing import Pacer
from bridge.client._internal.pending import Pending
from bridge.client._internal.status import Status
from bridge.client.errors import NotDelivered, RemoteError
from bridge.client.messages import Message, Sendable, message_ids, write_failure, write_payload
from bridge.client.names import printable
from bridge.protocol.codes import ErrorCode
from bridge.protocol.envelope import Envelope, stamp
from bridge.protocol.frames import ErrorFrame, Problem, Rejected, Snapshot, Welcome, encode, invalid
from bridge.protocol.rules import CALM_SECONDS, MAX_FRAME_BYTES

# As wide as any `routed_at` that the bridge will write.
_SOME_TIME = 10**13 - 1


class Exchange:
    def __init__(self, machine_id: str, status: Status) -> None:
        self.events, self.requests = Handlers(), Handlers()
        self.on_refused: Callable[[NotDelivered], object] | None = None
        self.discarded: Counter[str] = Counter()
        self.inbox = Inbox(self._handle)
        self._machine_id, self._status = machine_id, status
        self._ids = message_ids()
        self.pacer = Pacer()
        self._pending = Pending()
        self._outbox: Outbox | None = None  # Only while online.
        self._max_frame_bytes = MAX_FRAME_BYTES

    # Outgoing.

    async def request(
        self, target: str, method: str, payload: Sendable, message_id: str | None, timeout: float
    ) -> bytes:
        message_id = self._claim(message_id)
        frame = self._frame("request", message_id, target, payload, method)
        turn = self._open_outbox(message_id).put(frame)
        return await self._pending.wait(message_id, target.lower(), turn, timeout)

    async def send(
        self, target: str, method: str, payload: Sendable, message_id: str | None
    ) -> str:
        message_id = self._claim(message_id)
        frame = self._frame("event", message_id, target, payload, method)
        if not await self._open_outbox(message_id).put(frame):
            raise self._not_connected(message_id)
        return message_id

    def _claim(self, message_id: str | None) -> str:
        if message_id is None:
            return next(self._ids)
        if message_id in self._pending:
            raise ValueError("a request with this message_id is still waiting for its response")
        return message_id

    def _frame(
        self,
        kind: Literal["event", "request", "response"],
        message_id: str,
        target: str,
        payload: Sendable,
        method: str | None = None,
        reply_to: str | None = None,
    ) -> bytes:
        """Raises `NotDelivered` for whatever the bridge would refuse, by the bridge's own check."""
        try:
            envelope = Envelope(
                type=kind,
                message_id=message_id,
                target=target,
                method=method,
                reply_to=reply_to,
                payload=write_payload(payload),
            )
            try:
                frame = encode(envelope)
            except UnicodeEncodeError:
                raise invalid("method, target and message_id", "must be ASCII") from None
            limit = self._max_frame_bytes
            stamped = frame
            if len(frame) <= limit:
                ((stamped,),) = stamp([frame], self._machine_id, _SOME_TIME).values()
            if len(stamped) > limit:
                why = f"the message exceeds the frame limit of {limit} bytes"
                raise Rejected(ErrorCode.PAYLOAD_TOO_LARGE, why)
            # Bytes that went on after their object would have rewritten the envelope.
            if isinstance(payload, bytes) and not stamped.endswith(payload.strip(), 0, -1):
                raise invalid("payload", "must be one JSON object")
        except Rejected as rejected:
            raise NotDelivered(rejected.problem, message_id) from None
        return frame

    def _open_outbox(self, message_id: str) -> Outbox:
        if self._outbox is None:
            raise self._not_connected(message_id)
        return self._outbox

    def _not_connected(self, message_id: str) -> NotDelivered:
        reason, is_stopped = self._status.reason, self._status.is_stopped
        why = f"not connected: {reason.message}" if reason else "not connected"
        return NotDelivered(Problem("not_connected", why, not is_stopped), message_id)

    # Handling.

    async def _handle(self, message: Message) -> None:
        handlers = self.events if message.type == "event" else self.requests
        payload = await handlers.run(message, lambda: self.inbox.is_closed)
        if message.type == "event":
            return
        frame = self._response(message, payload)
        if self._outbox and self.inbox.is_closed:  # Closing must not wait for the rate limit.
            self._outbox.offer(frame)
        # Shielded, so that a cancellation which the handler left pending cannot withdraw it.
        elif self._outbox is None or not await asyncio.shield(self._outbox.put(frame)):
            log_discard(self.discarded, "unsent_response", message)

    def _response(self, request: Message, payload: Sendable) -> bytes:
        address = next(self._ids), request.source
        try:
            return self._frame("response", *address, payload, reply_to=request.message_id)
        except NotDelivered as error:
            log.error("the response to %r cannot be sent: %s", request, error)
            why = f"the handler ran, but its response cannot be sent: {error.message}"
            failure = write_failure(RemoteError("invalid_response", why))
            return self._frame("response", *address, failure, reply_to=request.message_id)

    # What a session reports.

    def on_online(self, outbox: Outbox, welcome: Welcome, snapshot: Snapshot) -> None:
        self.pacer.adopt(welcome.limits)
        self._max_frame_bytes = welcome.limits.max_frame_bytes
        self._outbox = outbox
        self._status.go_online(welcome.limits, snapshot.endpoints)

    def on_offline(self) -> None:
        self._pending.abandon()
        if self._outbox:
            self._outbox.close()
            self._outbox = None

    def on_snapshot(self, snapshot: Snapshot) -> None:
        self._status.show(snapshot.endpoints)

    def on_envelope(self, envelope: Envelope) -> None:
        if envelope.type == "response":
            asked = envelope.reply_to or "", envelope.source or ""
            if not self._pending.answer(*asked, envelope.message_id, bytes(envelope.payload)):
                log_discard(self.discarded, "unmatched_response", envelope.message_id)
        elif not self.inbox.offer(message := Message(envelope)):
            log_discard(self.discarded, "handler_overrun", message)
            if message.type == "request" and self._outbox:
                self._outbox.offer(self._response(message, BUSY))

    def on_error(self, error: ErrorFrame) -> None:
        problem = error.error
        if problem.code == ErrorCode.RATE_LIMITED:
            wait_ms = min(problem.retry_after_ms or 1250 * CALM_SECONDS, 2**31)
            self.pacer.pause(wait_ms / 1000, monotonic())
        if error.reply_to is None or self._pending.refuse(error.reply_to, problem):
            return
        if self.on_refused is None:
            what = printable(f"{error.reply_to}, {problem.code}")
            log_discard(self.discarded, "refused_by_bridge", what)
            return
        try:
            self.on_refused(NotDelivered(problem, error.reply_to))
        except EXITS:
            raise
        except BaseException as failure:
            log_failure("the on_refused callback", failure)

    def on_unreadable(self, size: int) -> None:
        log_discard(self.discarded, "unreadable_frame", f"{size} bytes")
