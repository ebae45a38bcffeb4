"""Keeps a closing agent online until the `end` of each of its streams has reached the reader.

An `end` may still be between two instances when the bridge confirms a close. The reader's next
frame would then be refused as `target_offline`, and it would give up on a stream that was complete.
"""

import asyncio
from time import monotonic
from uuid import uuid4

from bridge.client._internal.sender import Sender
from bridge.client._internal.streams.frames import FLUSH_METHOD
from bridge.client.errors import NotDelivered, OutcomeUnknown

# An older `end` has arrived, or never will.
RECENT_SECONDS = 30.0
# A peer that disconnects just then never answers, but the bridge refuses the next attempt.
REPEAT_SECONDS = 0.5


class SentEnds:
    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._latest: dict[str, float] = {}  # By peer.

    def record(self, peer: str) -> None:
        self._latest[peer] = monotonic()

    async def flush(self) -> None:
        """Wait until each peer with a recent `end` has it, or has gone. The caller sets a limit."""
        since = monotonic() - RECENT_SECONDS
        await asyncio.gather(*(self._ask(peer) for peer, at in self._latest.items() if at > since))

    async def _ask(self, peer: str) -> None:
        sender = self._sender
        message_id = str(uuid4())  # The attempts share it, so a slow answer to any of them counts.
        while True:
            try:
                # The callback keeps a late refusal from the program's `on_refused`.
                _, written = sender.queue(
                    "request", peer, FLUSH_METHOD, None, lambda _: None, message_id
                )
                await sender.pending.wait(message_id, peer, written, REPEAT_SECONDS)
                return
            except OutcomeUnknown:
                pass
            except NotDelivered as error:
                if error.code not in ("send_timeout", "rate_limited"):
                    return
