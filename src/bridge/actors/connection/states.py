"""A connection's states, the events that move it between them, and its deadlines."""

from collections.abc import Callable
from enum import Enum, auto
from operator import attrgetter
from typing import NamedTuple

from bridge.actors import close_reasons
from bridge.protocol import problems
from bridge.protocol.codes import CloseCode
from bridge.protocol.frames import Problem
from bridge.settings import Settings


class State(Enum):
    AWAITING_HELLO = auto()
    JOINING = auto()  # The directory is registering the endpoint and claiming its lease.
    OPEN = auto()
    CLOSING = auto()  # We close with 1012 once the peer has the errors for its last messages.
    SETTLING = auto()  # The peer has closed, and may still get errors for its last messages.
    CLOSED = auto()


class Event(Enum):
    HELLO = auto()
    WELCOME = auto()
    PEER_CLOSE = auto()
    GRACEFUL_CLOSE = auto()  # The instance is draining or stopping.
    CLOSE = auto()  # We close, or the TCP connection is lost.


AWAITING_HELLO, JOINING, OPEN, CLOSING, SETTLING, CLOSED = State

TRANSITIONS = {
    AWAITING_HELLO: {Event.HELLO: JOINING, Event.PEER_CLOSE: CLOSED, Event.CLOSE: CLOSED},
    JOINING: {Event.WELCOME: OPEN, Event.PEER_CLOSE: CLOSED, Event.CLOSE: CLOSED},
    OPEN: {Event.PEER_CLOSE: SETTLING, Event.GRACEFUL_CLOSE: CLOSING, Event.CLOSE: CLOSED},
    CLOSING: {Event.PEER_CLOSE: SETTLING, Event.CLOSE: CLOSED},
    SETTLING: {Event.CLOSE: CLOSED},
    CLOSED: {Event.PEER_CLOSE: CLOSED, Event.CLOSE: CLOSED},
}


class Deadline(NamedTuple):
    """How long a connection waits for something, and how it closes if that does not come."""

    seconds: Callable[[Settings], float]
    close_code: CloseCode
    problem: Problem | None = None
    reason: str = ""  # For the log, if the problem does not say enough.
    # The wait begins again if the peer has read more of what we wrote. We look this many times.
    progress_checks: int = 0
    # The wait begins again, at most this many times, if the peer's own upload is still arriving.
    upload_extensions: int = 0


HELLO = Deadline(attrgetter("hello_timeout"), CloseCode.POLICY_VIOLATION, problems.LATE_HELLO)
JOIN = Deadline(
    lambda _: 8.0,
    CloseCode.TRY_AGAIN_LATER,
    problems.SERVICE_UNAVAILABLE,
    "the stores were too slow",
)
SETTLE = Deadline(lambda _: 4.0, CloseCode.TRY_AGAIN_LATER)
STALL = Deadline(
    attrgetter("stall_timeout"),
    CloseCode.TRY_AGAIN_LATER,
    reason=close_reasons.STALLED,
    progress_checks=4,
)
PONG = Deadline(
    attrgetter("heartbeat_timeout"),
    CloseCode.INTERNAL_ERROR,
    reason=close_reasons.NO_PONG,
    progress_checks=1,
    upload_extensions=17,
)

# An open connection has `STALL` while its socket is full, or else `PONG` while one is awaited.
DEADLINE_ON_ENTRY = {AWAITING_HELLO: HELLO, JOINING: JOIN, CLOSING: SETTLE, SETTLING: SETTLE}
