"""What a stream's reader and its producer have in common: finding out that the stream is broken."""

import asyncio
from abc import ABC, abstractmethod
from functools import partial
from time import monotonic
from weakref import ref

from bridge.client._internal.sender import Sender
from bridge.client._internal.streams.frames import Frame
from bridge.client.errors import NotDelivered

KEEP_ALIVE_SECONDS = 10.0
SILENCE_SECONDS = 120.0


class Side(ABC):
    def __init__(self, sender: Sender, peer: str, stream_id: str) -> None:
        self.peer, self.id = peer, stream_id
        self.is_over = False
        self.heard_at = self._sent_at = monotonic()
        self._sender = sender
        self._watch_timer: asyncio.TimerHandle | None = None
        # The sender remembers this long after the stream is over, and must not keep its items.
        self._on_refused = partial(_refused, ref(self))

    @abstractmethod
    def keep_alive(self) -> None:
        """Send a frame that changes nothing. A peer that has forgotten the stream says so."""

    @abstractmethod
    def break_off(self, code: str, message: str) -> None:
        """End the stream as broken, and tell the peer if that is possible."""

    def on_refused(self, error: NotDelivered) -> None:
        self.break_off(error.code, f"the bridge refused a frame: {error.message}")

    def _send(self, frame: Frame) -> asyncio.Future[bool] | None:
        self._sent_at = monotonic()
        try:
            return self._sender.queue("event", self.peer, frame.METHOD, frame, self._on_refused)[1]
        except NotDelivered as error:
            self.break_off(error.code, error.message)
            return None

    def _watch(self) -> None:
        if monotonic() - self.heard_at >= SILENCE_SECONDS:
            self.break_off("timeout", f"the peer has sent nothing for {SILENCE_SECONDS:g} s")
        elif monotonic() - self._sent_at >= KEEP_ALIVE_SECONDS:
            self._sent_at = monotonic()
            self.keep_alive()
        if not self.is_over:
            delay = self._sent_at + KEEP_ALIVE_SECONDS - monotonic()
            self._watch_timer = asyncio.get_running_loop().call_later(delay, self._watch)

    def _stop_watching(self) -> None:
        self.is_over = True
        if self._watch_timer:
            self._watch_timer.cancel()


def _refused(reference: "ref[Side]", error: NotDelivered) -> None:
    if side := reference():
        side.on_refused(error)
