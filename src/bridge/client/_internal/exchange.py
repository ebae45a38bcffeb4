"""Dispatches the messages and refusals that arrive for an agent, across all its connections."""

import asyncio
from collections import Counter
from functools import partial
from time import monotonic

from bridge.client._internal.codec import STREAM_PREFIX, failure_payload
from bridge.client._internal.handlers import Handlers
from bridge.client._internal.inbox import Inbox
from bridge.client._internal.log import EXITS, log, log_failure
from bridge.client._internal.refusals import ANY_TARGET, OnRefused, UnreportedEvents
from bridge.client._internal.sender import Sender
from bridge.client._internal.streams.table import Streams
from bridge.client.errors import NotDelivered
from bridge.client.messages import Message, Sendable
from bridge.client.names import printable
from bridge.protocol.codes import ErrorCode
from bridge.protocol.envelope import Envelope
from bridge.protocol.frames import ErrorFrame, Limits
from bridge.protocol.rules import CALM_SECONDS

_BUSY = failure_payload("busy", "too many requests wait, or the agent is closing; this did not run")


class Exchange:
    def __init__(self, machine_id: str) -> None:
        self.handlers, self.sender = Handlers(), Sender(machine_id)
        self.inbox, self.outbox = Inbox(self._handle), self.sender.outbox
        self.streams = Streams(self.sender, self.handlers)
        self.on_refused: OnRefused | None = None
        self.unreported = UnreportedEvents()
        self.discarded: Counter[str] = Counter()

    def go_online(self, limits: Limits) -> None:
        self.sender.go_online(limits)
        self.streams.budget.reset(limits.queue_bytes)

    def go_offline(self, why: str, will_reconnect: bool) -> None:
        self.streams.break_all("connection_lost", why)
        self.sender.go_offline(why, will_reconnect)

    async def stop_handlers(self, stream_patience: float) -> None:
        """Cancel the handlers and the streams. They can still send while they clean up."""
        await asyncio.sleep(0)  # This lets the outbox write what was queued just now.
        await self.inbox.close()
        await self.streams.close(stream_patience)
        await asyncio.sleep(0)

    async def send(
        self, target: str, method: str, payload: Sendable, message_id: str | None
    ) -> str:
        self.unreported.raise_for(target)
        refused = partial(self._on_event_refused, target, method)
        sent, written = self.sender.queue("event", target, method, payload, refused, message_id)
        if not await written:
            raise NotDelivered(self.sender.not_connected, sent)
        return sent

    def on_message(self, envelope: Envelope) -> None:
        self.sender.received_from[envelope.source or ""] += 1
        if envelope.type == "response":
            if not self.sender.pending.answer(envelope):
                self.discard("unmatched_response", envelope.message_id)
        elif (envelope.method or "").startswith(STREAM_PREFIX):
            self.streams.on_message(envelope, is_closing=self.inbox.is_closed)
        elif not self.inbox.offer(message := Message(envelope)):
            self.discard("handler_overrun", message)
            if message.type == "request":
                self.outbox.offer(self.sender.response(message, _BUSY))

    async def _handle(self, message: Message) -> None:
        payload = await self.handlers.run(message, lambda: self.inbox.is_closed)
        if message.type == "event":
            return
        frame = self.sender.response(message, payload)
        if self.inbox.is_closed and self.outbox.is_open:
            self.outbox.offer(frame)  # Closing must not wait for the rate limit.
        # Without the shield, a handler that cancelled its own task would lose its response.
        elif not (self.outbox.is_open and await asyncio.shield(self.outbox.put(frame))):
            self.discard("unsent_response", message)

    def on_error(self, error: ErrorFrame) -> None:
        problem = error.error
        if problem.code == ErrorCode.RATE_LIMITED:
            wait_ms = min(problem.retry_after_ms or 1250 * CALM_SECONDS, 2**31)
            self.outbox.pacer.pause(wait_ms / 1000, monotonic())
        if error.reply_to is None or self.sender.pending.refuse(error.reply_to, problem):
            return
        refusal, sent = NotDelivered(problem, error.reply_to), self.sender.sent
        if sent.has_forgotten and error.reply_to not in sent:  # It may have been any event.
            self._on_event_refused(ANY_TARGET, None, refusal)
        else:
            (sent.callback(error.reply_to) or self._report)(refusal)

    def _on_event_refused(self, target: str, method: str | None, refusal: NotDelivered) -> None:
        if self.on_refused is None:
            event = f"event {method} to {target}" if method else "message"
            self.unreported.add(target, f"{event} with the id {refusal.message_id}", refusal)
        self._report(refusal)

    def _report(self, refusal: NotDelivered) -> None:
        if self.on_refused is None:
            self.discard("refused_by_bridge", printable(f"{refusal.message_id}, {refusal.code}"))
            return
        try:
            self.on_refused(refusal)
        except EXITS:
            raise
        except BaseException as failure:
            log_failure("the on_refused callback", failure)

    def discard(self, reason: str, what: object) -> None:
        """Count each frame, but log only the 1st, 2nd, 4th and so on, to keep the log small."""
        self.discarded[reason] += 1
        if self.discarded[reason].bit_count() == 1:
            log.warning("%s: %s (%d so far)", reason, what, self.discarded[reason])
