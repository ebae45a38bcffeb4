"""The memory for messages that have only partly arrived.

A parser's buffer never shrinks, so sockets share parsers, and a socket keeps one only while it is
in the middle of a message. Only so many parsers may grow large. A socket that needs one more is
not read until another has finished its message.
"""

import asyncio
from math import inf
from time import monotonic
from typing import Protocol

from bridge import metrics
from bridge.http.transport.frame_parser import FrameParser
from bridge.protocol.rules import MAX_FRAME_BYTES

# A large parser holds a frame, and perhaps a message's earlier fragments.
LARGE_PARSER_BYTES = 2 * MAX_FRAME_BYTES
SPARE_PARSERS = 32
# Stalled senders could occupy every large parser. So some are kept back, and one of those goes to
# the newest waiter this often.
RESERVE_SHARE = 8
RESERVE_SECONDS = 0.1
# Once that message is complete, its place goes to the newest waiter, if that came within this time.
RECENT_SECONDS = 1.0


class Waiter(Protocol):
    def on_room(self) -> None: ...


class ParserPool:
    def __init__(self, budget: int) -> None:
        self.free = FrameParser()  # It is always between frames, so any socket may read into it.
        self.waiting: dict[FrameParser, tuple[Waiter, float]] = {}  # And since when; oldest first.
        self._spares: list[FrameParser] = []
        self._large = 0  # Not counting those from the reserve.
        self._from_reserve: set[FrameParser] = set()
        most_large = max(2, budget // LARGE_PARSER_BYTES)
        self._reserved = max(1, most_large // RESERVE_SHARE)
        self._unreserved = most_large - self._reserved
        self._is_grant_due = False

    def replace_free(self) -> None:
        self.free = self._spares.pop() if self._spares else FrameParser()

    def give_back(self, parser: FrameParser) -> None:
        """For a parser that is between messages."""
        is_wanted = parser in self._from_reserve or (parser.is_large and self.waiting)
        if is_wanted or len(self._spares) >= SPARE_PARSERS:
            self.discard(parser)
        else:
            self._spares.append(parser)

    def discard(self, parser: FrameParser) -> None:
        self.waiting.pop(parser, None)
        metrics.read_buffer_bytes.value -= parser.is_large * LARGE_PARSER_BYTES
        if parser in self._from_reserve:
            self._from_reserve.remove(parser)
            self._grant_from_reserve(RECENT_SECONDS)
        elif parser.is_large and self.waiting:
            self._grant(next(iter(self.waiting)))
        else:
            self._large -= parser.is_large

    def let_grow(self, parser: FrameParser, waiter: Waiter) -> bool:
        """Whether the parser may grow now. If not, the waiter is told when it may."""
        while self._large >= self._unreserved and (self._spares or self.free.is_large):
            if self._spares:
                self.discard(self._spares.pop())
            else:
                idle, self.free = self.free, FrameParser()
                self.discard(idle)
        if self._large < self._unreserved:
            self._large += 1
            _mark_large(parser)
            return True
        if not self._is_grant_due:
            self._is_grant_due = True
            asyncio.get_running_loop().call_later(RESERVE_SECONDS, self._on_grant_due)
        self.waiting[parser] = waiter, monotonic()
        return False

    def _on_grant_due(self) -> None:
        self._is_grant_due = False
        self._grant_from_reserve(inf)

    def _grant_from_reserve(self, within: float) -> None:
        if self.waiting and len(self._from_reserve) < self._reserved:
            newest, (_, since) = next(reversed(self.waiting.items()))
            if monotonic() - since < within:
                self._from_reserve.add(newest)
                self._grant(newest)

    def _grant(self, parser: FrameParser) -> None:
        _mark_large(parser)
        self.waiting.pop(parser)[0].on_room()


def _mark_large(parser: FrameParser) -> None:
    parser.is_large = True
    metrics.read_buffer_bytes.value += LARGE_PARSER_BYTES
