"""The sockets that still speak HTTP: how long each may stay, and which go when files run short."""

from time import monotonic
from typing import Protocol

# From a request's first byte, or from the accept of a new socket, to the end of its response.
REQUEST_SECONDS = 10
# Longer than the 60 s for which ingress-nginx and AWS ALB keep an upstream connection. A proxy
# answers 502 if it sends a request just as we close.
IDLE_SECONDS = 75


class Droppable(Protocol):
    def drop(self) -> None: ...


class HttpSockets:
    def __init__(self) -> None:
        # Each holds the time at which a socket entered it, oldest first.
        self._busy: dict[Droppable, float] = {}
        self._idle: dict[Droppable, float] = {}

    def add(self, socket: Droppable) -> None:
        self._busy[socket] = monotonic()

    def forget(self, socket: Droppable) -> None:
        self._busy.pop(socket, None)
        self._idle.pop(socket, None)

    def begin_request(self, socket: Droppable) -> None:
        """A socket that is busy already keeps its deadline."""
        _move(socket, self._idle, self._busy)

    def restart_request(self, socket: Droppable) -> None:
        _move(socket, self._busy, self._busy)

    def set_idle(self, socket: Droppable) -> None:
        _move(socket, self._busy, self._idle)

    def drop_overdue(self) -> None:
        for sockets, seconds in (self._busy, REQUEST_SECONDS), (self._idle, IDLE_SECONDS):
            while sockets and next(iter(sockets.values())) < monotonic() - seconds:
                _drop_oldest(sockets)

    def drop_beyond(self, count: int) -> None:
        """Idle sockets go first, since they lose no request, and then the slowest requests."""
        while len(self._busy) + len(self._idle) > count:
            _drop_oldest(self._idle or self._busy)


def _move(
    socket: Droppable, source: dict[Droppable, float], target: dict[Droppable, float]
) -> None:
    if source.pop(socket, None) is not None:
        target[socket] = monotonic()


def _drop_oldest(sockets: dict[Droppable, float]) -> None:
    socket = next(iter(sockets))
    del sockets[socket]
    socket.drop()
