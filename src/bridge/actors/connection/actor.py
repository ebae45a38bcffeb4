"""One actor for each socket.

It owns the handshake, the deadlines and the send queue, and is its socket's only writer.
It accepts its socket's events and `ToConnection` messages. Frames go to the router in the order
read, and parcels to the socket in the order routed. It never waits for I/O.
A crash closes this socket with 1011, and no other.
"""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from msgspec import Struct

from bridge import metrics
from bridge.actors import close_reasons, messages
from bridge.actors.connection import states, valve
from bridge.actors.connection.deadlines import DeadlineTimer
from bridge.actors.connection.inbound import Inbound
from bridge.actors.connection.read_holds import ReadHolds
from bridge.actors.connection.send_queue import WRITE_BYTES, QueueBudget, SendQueue
from bridge.actors.connection.socket import Socket
from bridge.actors.connection.states import (
    AWAITING_HELLO,
    CLOSED,
    CLOSING,
    JOINING,
    OPEN,
    SETTLING,
    Event,
)
from bridge.actors.journal import Journal
from bridge.actors.messages import Directory, Parcel, Router, ToConnection, Undeliverable
from bridge.actors.rates import RateLimiter
from bridge.actors.router.outcomes import Outcomes
from bridge.actors.runtime import Actor, Backlog, Scheduler
from bridge.protocol import problems
from bridge.protocol.codes import CloseCode
from bridge.protocol.frames import ErrorFrame, Problem, Rejected, encode
from bridge.protocol.hello import read_hello
from bridge.settings import KIB, Settings

# One turn handles at most this many frames, so that a busy socket cannot hold up the others.
FRAMES_PER_TURN = 128
# Reading stops while the mailbox holds more input than this. Otherwise the event loop could read
# megabytes from one socket before any actor had the chance to object.
UNHANDLED_BYTES = 24 * KIB


class ConnectionServices(NamedTuple):
    settings: Settings
    router: Router
    directory_of: Callable[[str], Directory]
    limiter: RateLimiter
    valve: valve.Valve
    queue_budget: QueueBudget
    outcomes: Outcomes
    journal: Journal


# The socket's events, which wait in the mailbox with the other actors' messages.


class Received(Struct, gc=False):
    frames: list[bytes]
    size: int

    def split_off(self, keep: int) -> "Received":
        """Keep only the first frames, and return the rest."""
        rest = self.frames[keep:]
        del self.frames[keep:]
        size, self.size = self.size, sum(map(len, self.frames))
        return Received(rest, size - self.size)


class EmptyFrames(Struct, gc=False):
    count: int


class Ended(Struct, gc=False):
    violation: CloseCode | None = None
    is_lost: bool = False


class MemoryAvailable(Struct, gc=False):
    """There is memory for the socket's message again. This only causes a turn, which resumes."""


class Writable(Struct, gc=False):
    pass


# These keep their order, so that a close comes after all the frames that were read before it.
Input = Received | EmptyFrames | Ended | messages.CloseGracefully
Message = Input | Writable | MemoryAvailable | ToConnection


class ConnectionActor(Actor[Message]):
    KIND = "connection"
    CAPACITY = 16_384

    __slots__ = (
        *("_services", "_socket", "_cookie", "_debts", "_state", "_timer", "_directory"),
        *("_abandoned", "_inbound", "_unhandled", "_early", "_queue"),
        *("_holds", "_usage"),
        *("last_message_at", "_closes_after_welcome", "_flushed_bytes"),
    )
    _inbound: Inbound  # From the welcome on.

    def __init__(
        self,
        scheduler: Scheduler,
        services: ConnectionServices,
        socket: Socket,
        user: str,
        cookie: str,
        debts: dict[str, float],
    ) -> None:
        super().__init__(scheduler, user)
        self._services, self._socket, self._cookie = services, socket, cookie
        self._debts = debts or None  # The user's use of the rate limits, as read at the upgrade.
        self._state = AWAITING_HELLO
        self._timer = DeadlineTimer(self, socket, services.settings)
        self._directory: Directory | None = None
        self._abandoned: asyncio.Event | None = None  # Only while joining.
        self._unhandled = 0  # Bytes of input in the mailbox.
        self._holds = ReadHolds()
        self._usage = 0.0  # What the valve has charged this socket during overload.
        self._early: list[Message] | None = None  # Frames that came before the welcome.
        self._queue: SendQueue | None = None  # While joining, or while the socket is full.
        # The drain orders connections by this. Updates copy the mailbox's time of arrival, which
        # spares reading the clock.
        self.last_message_at = monotonic()
        self._closes_after_welcome = False
        self._flushed_bytes = 0  # Moved from the queue to the socket by a graceful close.
        self._timer.start(states.DEADLINE_ON_ENTRY[AWAITING_HELLO])
        socket.start(self)

    # The socket calls these.

    def on_frames(self, frames: list[bytes]) -> None:
        size = sum(map(len, frames))
        self._unhandled += size
        if self._unhandled > UNHANDLED_BYTES:
            self._socket.pause_reading()
        self.tell(Received(frames, size))
        shared = self._services.valve
        cost = valve.READ_COST + valve.FRAME_COST * len(frames) + size // valve.BYTES_PER_COST
        shared.load += cost
        shared.senders.add(id(self))
        if shared.load > valve.MOST_LOAD or shared.waiting:
            self._usage = shared.charge(self._usage, cost)
            may_wait = self._state is OPEN and "overload" not in self._holds.reasons
            if may_wait and shared.must_wait(self, self._usage, cost):
                self._hold_reading("overload", True)

    def on_read_memory(self, is_exhausted: bool) -> None:
        self._hold_reading("memory", is_exhausted)
        if not is_exhausted:
            self.tell(MemoryAvailable())

    def on_binary(self, message: bytes) -> None:
        self.tell(Ended(CloseCode.BINARY_FRAME))

    def on_empty_frames(self, count: int) -> None:
        self.tell(EmptyFrames(count))

    def on_pong(self) -> None:
        self._timer.note_pong()
        if self._state is OPEN and self._queue is None:
            self._timer.start(None)

    def on_writable(self) -> None:
        self.tell(Writable())

    def on_end(self, violation: CloseCode | None) -> None:
        self.tell(Ended(violation))

    def on_lost(self) -> None:
        self.tell(Ended(is_lost=True))

    # Handling the mailbox.

    def receive(self, batch: list[Message]) -> None:
        if len(batch) == 1 and type(parcel := batch[0]) is Parcel and self._can_write():
            # Half of all turns are like this, and need none of the bookkeeping below.
            self.last_message_at = self._since
            self._services.outcomes.record(parcel, "delivered")
            self._write(parcel.frames)
            return
        later: list[Message] = []  # Input that must wait for the next turn, in order.
        quota = FRAMES_PER_TURN
        parcels: list[Parcel] = []
        for message in batch:
            if type(message) is Parcel:
                parcels.append(message)
                self.last_message_at = self._since
            elif type(message) is Received and self._state is OPEN:
                self.last_message_at = self._since
                if len(message.frames) > quota:
                    later.append(message.split_off(quota))
                quota -= len(message.frames)
                self._unhandled -= message.size
                if errors := self._inbound.route(message.frames, message.size):
                    self._send_errors(errors)
                    self._close_if_abusive()
            elif later and isinstance(message, Input):
                later.append(message)
            else:
                self._deliver(parcels)
                self._handle(message)
                if self._early and self._state is OPEN:
                    later, quota, self._early = self._early, 0, None
        if parcels:
            self._deliver(parcels)
        if later:
            self._socket.pause_reading()
            self.put_back(later)
        elif self._socket.is_paused and not (
            self._unhandled or self._holds.reasons or self._state is CLOSING
        ):
            self._socket.resume_reading()

    def _handle(self, message: Message) -> None:
        is_open = self._state is OPEN
        match message:
            case messages.ResumeReading():
                self._hold_reading("overload", False)
            case messages.CheckDeadline() if missed := self._timer.check():
                self._close(missed.close_code, missed.problem, missed.reason)
            case messages.Ping() if is_open:
                # Even while a pong is overdue, the endpoint must hear that we are alive.
                is_first = not self._socket.awaits_pong
                self._socket.ping()
                if is_first and self._queue is None:
                    self._timer.start(states.PONG, sets_timer=False)
            case messages.NewSnapshot(frame) if is_open:
                if self._queue is None:
                    self._write([frame])
                else:
                    self._queue.snapshot = frame
            case messages.Refused():
                self._send_errors([ErrorFrame(message.problem, id_) for id_ in message.message_ids])
            case messages.Throttle(is_on=is_on):
                self._hold_reading("credit", is_on)
            case Writable() if is_open:
                self._write_queue()
            case Received(frames, size) if self._state is CLOSING:
                self._unhandled -= size
                self._send_errors(self._inbound.refuse(frames, problems.SERVICE_UNAVAILABLE))
            case Received():
                self._read_unless_open(message)
            case messages.Welcomed() if self._state is JOINING:
                self._open(message)
            case EmptyFrames(count) if is_open:
                self._inbound.charge_empty_frames(count)
                self._close_if_abusive()
            case Ended(is_lost=True):
                self._end(Event.CLOSE, "lost", *close_reasons.LOST)
                self.stop()
            case Ended(violation=None):
                code = self._socket.peer_close_code
                self._end(Event.PEER_CLOSE, "peer", code, close_reasons.BY_ENDPOINT)
                if self._state is CLOSED:
                    self._socket.close(CloseCode.NORMAL)
            case Ended(violation=CloseCode() as violation):
                self._close(violation)
            case messages.Close():
                self._close(message.code, message.problem)
            case messages.Settled() if self._state is CLOSING:
                self._close(CloseCode.RESTARTING)
            case messages.Settled(is_certain=is_certain):
                self._close(CloseCode.NORMAL if is_certain else CloseCode.TRY_AGAIN_LATER)
            case messages.CloseGracefully():
                self._close_gracefully()

    def _hold_reading(self, reason: str, is_on: bool) -> None:
        """Add or remove a reason not to read. The end of a turn resumes, if none is left."""
        if is_on:
            self._holds.add(reason)
            self._socket.pause_reading()
        elif self._holds.remove(reason) and self._state is OPEN:
            self._inbound.allowance.note_unread(self._holds.since, monotonic())

    def _advance(self, event: Event) -> None:
        self._state = states.TRANSITIONS[self._state][event]
        self._timer.start(states.DEADLINE_ON_ENTRY.get(self._state))

    # The handshake.

    def _read_unless_open(self, message: Received) -> None:
        if self._state is AWAITING_HELLO:
            rest = message.split_off(1)
            self._unhandled -= message.size
            self._join(message.frames[0])
            message = rest
        if self._state is JOINING and message.frames:
            self._early = [*(self._early or ()), message]
            self._socket.pause_reading()
        else:
            self._count_dropped([message])

    def _join(self, frame: bytes) -> None:
        try:
            hello = read_hello(frame)
        except Rejected as rejected:
            is_version = rejected.problem.code == "unsupported_protocol"
            code = CloseCode.PROTOCOL_ERROR if is_version else CloseCode.POLICY_VIOLATION
            self._close(code, rejected.problem)
            return
        self._advance(Event.HELLO)
        self.machine = hello.machine_id
        self._queue = SendQueue(self._services.queue_budget)
        join = messages.Join(self, hello, self._cookie)
        self._directory, self._abandoned = self._services.directory_of(self.user), join.abandoned
        if not self._directory.offer(join):
            self._close(CloseCode.TRY_AGAIN_LATER, problems.SERVICE_UNAVAILABLE)

    def _open(self, welcomed: messages.Welcomed) -> None:
        self._advance(Event.WELCOME)
        services = self._services
        allowance = services.limiter.of(self.user).allowance(self.machine, self._debts or {})
        sender = self.user, self.machine, welcomed.generation
        self._inbound = Inbound(*sender, allowance, services.router, services.outcomes)
        self._abandoned = self._debts = None
        metrics.handshakes.of("welcomed").value += 1
        services.journal.opened(self.user, self.machine)
        self._socket.send(welcomed.frames)
        self._write_queue()
        if self._closes_after_welcome:
            self._close_gracefully()

    # Writing to the endpoint.

    def _can_write(self) -> bool:
        return self._queue is None and self._state is OPEN and self._socket.is_open

    def _deliver(self, parcels: list[Parcel]) -> None:
        """Write as many as the socket takes, together, and queue the rest. Empties the list."""
        frames: list[bytes] = []
        size = 0
        for parcel in parcels:
            if size >= WRITE_BYTES:
                self._write(frames)
                frames, size = [], 0
            if self._can_write():
                frames += parcel.frames
                size += parcel.size
                self._services.outcomes.record(parcel, "delivered")
            elif self._queue is not None:
                self._enqueue(self._queue, parcel)
            else:
                self._services.router.tell(Undeliverable(parcel, problems.TARGET_OFFLINE))
        if frames:
            self._write(frames)
        parcels.clear()

    def _enqueue(self, queue: SendQueue, parcel: Parcel) -> None:
        rest = queue.add_messages(parcel, self._socket)
        self.high_water = max(self.high_water, len(queue))
        if rest:
            self.count_refused(len(rest.frames))
            self._services.router.tell(Undeliverable(rest, problems.TARGET_BUSY))

    def _send_errors(self, errors: list[ErrorFrame]) -> None:
        frames = [encode(error) for error in errors]
        if self._queue is not None:
            if not self._queue.add_errors(frames):
                self._close(CloseCode.TRY_AGAIN_LATER, reason=close_reasons.UNREAD_ERRORS)
        elif self._state in (OPEN, SETTLING):
            self._write(frames)
        elif self._state is CLOSING and not self._socket.send(frames):
            self._socket.pause_reading()  # Each frame that is read would add an error.

    def _write(self, frames: list[bytes]) -> None:
        if not self._socket.send(frames) and self._state is OPEN:
            self._queue = SendQueue(self._services.queue_budget)
            self._timer.start(states.STALL)

    def _write_queue(self) -> None:
        while self._queue is not None and self._socket.is_open:
            if not self._socket.send(self._take_from(self._queue)):
                break
            if not self._queue:
                self._queue = None
        if self._queue is not None:
            self._timer.start(states.STALL)
        else:
            self._timer.start(states.PONG if self._socket.awaits_pong else None)

    def _take_from(self, queue: SendQueue) -> list[bytes]:
        frames, parcels = queue.take()
        for parcel in parcels:
            self._services.outcomes.record(parcel, "delivered", was_queued=True)
            self.last_message_at = self._since
        return frames

    def backlog(self) -> Backlog | None:
        mailbox = super().backlog()
        return self._queue.backlog().plus(mailbox) if self._queue else mailbox

    # Closing.

    def _close_if_abusive(self) -> None:
        if self._inbound.abuse:
            self._close(CloseCode.POLICY_VIOLATION, self._inbound.abuse)

    def _close_gracefully(self) -> None:
        """The close frame follows when the router says that no more errors are to come."""
        if self._state is OPEN:
            self._flush_queue()
            code = CloseCode.RESTARTING
            self._end(Event.GRACEFUL_CLOSE, str(code), code, close_reasons.BY_CODE[code])
        elif self._state is JOINING and self._queue:
            self._closes_after_welcome = True  # Its messages cannot be written before the welcome.
        elif self._state in (AWAITING_HELLO, JOINING):
            self._close(CloseCode.RESTARTING)

    def _flush_queue(self) -> None:
        """Write it all. A sender on another instance can no longer be told of a queued message."""
        while self._queue and self._socket.is_open:
            self._socket.send(frames := self._take_from(self._queue))
            # The socket's buffer now holds these bytes, so they count until the socket is gone.
            size = sum(map(len, frames))
            self._flushed_bytes += size
            self._services.queue_budget.free -= size

    def _close(self, code: CloseCode, problem: Problem | None = None, reason: str = "") -> None:
        if self._state is CLOSING and code is CloseCode.TRY_AGAIN_LATER:
            code, problem = CloseCode.RESTARTING, None  # Only the wait for errors has failed.
        if problem and self._state not in (SETTLING, CLOSED):
            self._socket.send([encode(ErrorFrame(problem))])
        reason = reason or (problem.message if problem else close_reasons.BY_CODE.get(code, ""))
        self._end(Event.CLOSE, str(code), code, reason, problem)
        self._socket.close(code)

    def _end(
        self, event: Event, cause: str, code: int, reason: str, problem: Problem | None = None
    ) -> None:
        """Give up the route, the lease and the queue, unless that has been done."""
        before = self._state
        self._advance(event)
        if before in (CLOSING, SETTLING, CLOSED):
            return
        metrics.closes.of(cause).value += 1
        what = "hello.refused" if problem and before is not OPEN else "connection.closed"
        self._services.journal.ended(what, self.user, self.machine, int(code), reason)
        if before is not OPEN:
            outcome = metrics.handshakes.series.get((problem.code if problem else "",))
            (outcome or metrics.handshakes.of("abandoned")).value += 1
        if self._queue is not None:
            if self._state is SETTLING:
                self._socket.send(self._queue.take_errors())
            self._count_dropped([*self._queue.discard(), *(self._early or ())])
        self._queue = self._early = None
        if self._abandoned:
            self._abandoned.set()
        if self._directory:
            awaits_errors = self._state is not CLOSED
            self._services.router.tell(messages.Detach(self.user, self, awaits_errors))
            self._directory.tell(messages.Leave(self))

    def _count_dropped(self, dropped: list[Message]) -> None:
        outcomes = self._services.outcomes
        for message in dropped:
            if type(message) is Parcel:
                outcomes.record(message, "target_closed")
            elif type(message) is Received:
                for frame in message.frames:
                    outcomes.record_unrouted(self.user, self.machine, frame, "sender_closed")

    def on_stop(self, unhandled: list[Message]) -> None:
        self._close(CloseCode.INTERNAL_ERROR)
        self._timer.close()
        self._services.queue_budget.free += self._flushed_bytes
        self._holds.clear()
        self._count_dropped(unhandled)
