"""Encodes and queues an agent's outgoing messages, across all its connections."""

import asyncio
from collections import Counter
from functools import partial
from uuid import uuid4

from bridge.client._internal.codec import encode_message, failure_payload
from bridge.client._internal.log import log
from bridge.client._internal.outbox import Outbox
from bridge.client._internal.pending import PendingRequests
from bridge.client._internal.refusals import OnRefused, SentMessages
from bridge.client.errors import NotDelivered
from bridge.client.messages import Message, Sendable
from bridge.protocol.frames import Limits, Problem
from bridge.protocol.rules import MAX_FRAME_BYTES


class Sender:
    def __init__(self, machine_id: str) -> None:
        self.machine_id = machine_id
        self.outbox, self.pending, self.sent = Outbox(), PendingRequests(), SentMessages()
        self.received_from: Counter[str] = Counter()  # How many messages, by source.
        self.frame_limit = MAX_FRAME_BYTES
        self.not_connected = Problem("not_connected", "not connected", retryable=True)

    def go_online(self, limits: Limits) -> None:
        self.frame_limit = limits.max_frame_bytes
        self.outbox.open(limits)

    def go_offline(self, why: str, will_reconnect: bool) -> None:
        self.not_connected = Problem("not_connected", f"not connected: {why}", will_reconnect)
        self.pending.fail_all()
        self.outbox.close()

    async def request(
        self, target: str, method: str, payload: Sendable, message_id: str | None, timeout: float
    ) -> bytes:
        message_id, written = self.queue("request", target, method, payload, None, message_id)
        return await self.pending.wait(message_id, target, written, timeout)

    def queue(
        self,
        kind: str,
        target: str,
        method: str,
        payload: Sendable,
        on_refused: OnRefused | None,
        message_id: str | None = None,
    ) -> tuple[str, asyncio.Future[bool]]:
        """Return the message's id, and whether it gets written. Raises `NotDelivered`."""
        if message_id is None:
            message_id = str(uuid4())
        elif message_id in self.pending:
            raise ValueError("a request with this message_id is still waiting for its response")
        fields = {"type": kind, "message_id": message_id, "target": target, "method": method}
        frame = encode_message(self.frame_limit, payload, **fields)
        if not self.outbox.is_open:
            raise NotDelivered(self.not_connected, message_id)
        self.sent.add(message_id, on_refused)
        return message_id, self.outbox.put(frame)

    def response(self, request: Message, payload: Sendable) -> bytes:
        ids = {"message_id": str(uuid4()), "target": request.source, "reply_to": request.message_id}
        self.sent.add(ids["message_id"], None)
        encode = partial(encode_message, self.frame_limit, type="response", **ids)
        try:
            return encode(payload)
        except NotDelivered as error:
            log.error("the response to %r cannot be sent: %s", request, error)
            why = f"the handler ran, but its response cannot be sent: {error.message}"
            return encode(failure_payload("invalid_response", why))
