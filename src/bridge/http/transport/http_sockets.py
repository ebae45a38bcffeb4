"""The sockets that have not upgraded: their deadlines, and which to drop when files run short."""

import resource
from collections.abc import Sized
from time import monotonic
from typing import Protocol

# From a request's first byte, or from the accept of a new socket, to the end of its response.
REQUEST_SECONDS = 10
# Longer than the 60 s for which ingress-nginx and AWS ALB keep an upstream connection. A proxy
# answers 502 if it sends a request just as we close.
IDLE_SECONDS = 75
_RESERVED_FILES = 64


class Droppable(Protocol):
    def drop(self) -> None: ...


# When each socket entered the queue, oldest first.
Queue = dict[Droppable, float]


def file_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


class HttpSockets:
    """One for all ports of the process, because they share its limit on open files."""

    def __init__(self, websockets: Sized) -> None:
        self._websockets = websockets  # These hold a file each too, but are never dropped.
        self._most_sockets = file_limit() - _RESERVED_FILES
        self._busy: Queue = {}
        self._idle: Queue = {}

    def count_with_websockets(self) -> int:
        return len(self._busy) + len(self._idle) + len(self._websockets)

    def add(self, socket: Droppable) -> None:
        self._busy[socket] = monotonic()
        self.drop_beyond(max(1, self._most_sockets - len(self._websockets)))

    def forget(self, socket: Droppable) -> None:
        self._busy.pop(socket, None)
        self._idle.pop(socket, None)

    def begin_request(self, socket: Droppable) -> None:
        """A socket that is busy already keeps its deadline."""
        _move(socket, self._idle, self._busy)

    def end_request(self, socket: Droppable, has_another: bool = False) -> None:
        _move(socket, self._busy, self._busy if has_another else self._idle)

    def drop_overdue(self) -> None:
        for sockets, seconds in (self._busy, REQUEST_SECONDS), (self._idle, IDLE_SECONDS):
            while sockets and next(iter(sockets.values())) < monotonic() - seconds:
                _drop_oldest(sockets)

    def drop_beyond(self, count: int) -> None:
        """Idle sockets go first, since they lose no request, and then the slowest requests."""
        while len(self._busy) + len(self._idle) > count:
            _drop_oldest(self._idle or self._busy)


def _move(socket: Droppable, source: Queue, target: Queue) -> None:
    if source.pop(socket, None) is not None:
        target[socket] = monotonic()


def _drop_oldest(sockets: Queue) -> None:
    socket = next(iter(sockets))
    del sockets[socket]
    socket.drop()
