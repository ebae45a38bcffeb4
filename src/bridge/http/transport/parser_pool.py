"""The memory for messages that have only partly arrived.

A parser's buffer never shrinks, so sockets share parsers, and a socket keeps one only while it is
in the middle of a message. Only so many parsers may grow large. A socket that needs one more is
not read until another has finished its message.
"""

import asyncio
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


class Waiter(Protocol):
    def on_room(self) -> None: ...


class ParserPool:
    def __init__(self, budget: int) -> None:
        self.free = FrameParser()  # It is always between frames, so any socket may read into it.
        self.waiting: dict[FrameParser, Waiter] = {}  # Oldest first.
        self._spares: list[FrameParser] = []
        self._large = 0
        self._most_large = max(2, budget // LARGE_PARSER_BYTES)
        self._unreserved = self._most_large - max(1, self._most_large // RESERVE_SHARE)
        self._newest: FrameParser | None = None

    def replace_free(self) -> None:
        self.free = self._spares.pop() if self._spares else FrameParser()

    def give_back(self, parser: FrameParser) -> None:
        """For a parser that is between messages."""
        if len(self._spares) >= SPARE_PARSERS or (parser.is_large and self.waiting):
            self.discard(parser)
        else:
            self._spares.append(parser)

    def discard(self, parser: FrameParser) -> None:
        self.waiting.pop(parser, None)
        self._count_large(-parser.is_large)
        if self.waiting and self._large < self._unreserved:
            self._grant(next(iter(self.waiting)))

    def let_grow(self, parser: FrameParser, waiter: Waiter) -> bool:
        """Whether the parser may grow now. If not, the waiter is told when it may."""
        while self._large >= self._unreserved and (self._spares or self.free.is_large):
            if self._spares:
                self.discard(self._spares.pop())
            else:
                idle, self.free = self.free, FrameParser()
                self.discard(idle)
        if self._large < self._unreserved:
            parser.is_large = True
            self._count_large(1)
            return True
        if self._newest is None:
            asyncio.get_running_loop().call_later(RESERVE_SECONDS, self._grant_from_reserve)
        self.waiting[parser], self._newest = waiter, parser
        return False

    def _grant_from_reserve(self) -> None:
        newest, self._newest = self._newest, None
        if newest in self.waiting and self._large < self._most_large:
            self._grant(newest)

    def _grant(self, parser: FrameParser) -> None:
        parser.is_large = True
        self._count_large(1)
        self.waiting.pop(parser).on_room()

    def _count_large(self, change: int) -> None:
        self._large += change
        metrics.read_buffer_bytes.value += change * LARGE_PARSER_BYTES
