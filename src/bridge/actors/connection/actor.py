"""One actor for each socket.

Owns the handshake, the heartbeat's deadline and the send queue, and is its socket's only writer.
Accepts the socket's events, parcels from the router and news from the directory. Frames go to the
router in the order read, and parcels to the socket in the order routed. It never waits for I/O.
A crash closes this socket with 1011, and no other.
"""

import asyncio
from time import monotonic
from typing import TYPE_CHECKING, Final

from msgspec import Struct

from bridge import metrics
from bridge.actors.connection.inbound import Intake
from bridge.actors.connection.send_queue import WRITE_BYTES, SendQueue
from bridge.actors.connection.socket import Socket
from bridge.actors.router.outcomes import Parcel
from bridge.actors.runtime import Actor, Backlog
from bridge.protocol import problems
from bridge.protocol.codes import CloseCode
from bridge.protocol.frames import ErrorFrame, Problem, Rejected, encode
from bridge.protocol.hello import read_hello

if TYPE_CHECKING:
    from bridge.actors.directory.actor import DirectoryActor
    from bridge.actors.supervisor import Node

FRAMES_PER_TURN = 128
UNREAD_BYTES = 512 * 1024
JOIN_SECONDS = 8.0
SETTLE_SECONDS = 4.0
STALL_CHECKS = 4
# An endpoint's pong may wait behind its own upload, for up to this many heartbeat timeouts in all.
UPLOAD_TIMEOUTS = 18
# A deadline that fires this late met a busy loop, and the awaited frame may lie unread.
_LATE_SECONDS = 0.1

AWAITING_HELLO: Final = "awaiting hello"
JOINING: Final = "joining"
OPEN: Final = "open"
LEAVING: Final = "leaving"  # The peer has closed; ours follows once its messages are settled.
CLOSED: Final = "closed"


class Received(Struct, gc=False):
    frames: list[bytes]
    size: int


class Noise(Struct, gc=False):
    count: int


class Ended(Struct, gc=False):
    violation: CloseCode | None = None
    is_lost: bool = False


class Writable(Struct, gc=False):
    pass


class Beat(Struct, gc=False):
    pong_due: float


class Deadline(Struct, gc=False):
    due: float


class Welcomed(Struct):
    intake: Intake
    frames: list[bytes]


class NewSnapshot(Struct, gc=False):
    frame: bytes


class Refused(Struct, gc=False):
    message_ids: list[str]
    problem: Problem


class Close(Struct, gc=False):
    code: CloseCode
    problem: Problem | None


Input = Received | Noise | Ended
Message = Input | Parcel | Writable | Beat | Deadline | Welcomed | NewSnapshot | Refused | Close


class ConnectionActor(Actor[Message]):
    KIND = "connection"
    CAPACITY = 16_384

    __slots__ = (
        *("cookie", "state", "_node", "_router", "_directory", "_debts"),
        *("_socket", "_intake", "_unread", "_early", "_queue"),
        *("_timer", "_due", "_progress", "_checks_left", "_pinged_at"),
    )
    _intake: Intake

    def __init__(
        self, node: "Node", socket: Socket, user: str, cookie: str, debts: dict[str, float]
    ) -> None:
        super().__init__(node.scheduler, user)
        self.cookie = cookie
        self.state: str = AWAITING_HELLO
        self._node = node
        self._router = node.router
        self._directory: DirectoryActor | None = None
        self._debts = debts or None

        self._socket = socket
        self._unread = 0
        self._early: list[Message] | None = None  # Frames that came before the welcome.
        self._queue: SendQueue | None = None  # Exists only while the socket cannot take more.

        self._timer: asyncio.TimerHandle | None = None
        self._due = self._pinged_at = 0.0
        self._progress = self._checks_left = 0
        self._set_deadline(node.settings.hello_timeout)
        socket.start(self)

    # What other actors ask of a connection.

    def welcome(self, intake: Intake, frames: list[bytes]) -> None:
        self.tell(Welcomed(intake, frames))

    def show(self, snapshot: bytes) -> None:
        self.tell(NewSnapshot(snapshot))

    def refuse(self, message_ids: list[str], problem: Problem) -> None:
        self.tell(Refused(message_ids, problem))

    def beat(self, pong_due: float) -> None:
        """Ping. The caller must `remind` when the pong is due: one timer then serves many."""
        self.tell(Beat(pong_due))

    def remind(self, due: float) -> None:
        if due == self._due:
            self.tell(Deadline(due))

    def close(self, code: CloseCode, problem: Problem | None = None) -> None:
        self.tell(Close(code, problem))

    # What the socket reports.

    def on_frames(self, frames: list[bytes]) -> None:
        size = sum(map(len, frames))
        self._unread += size
        if self._unread > UNREAD_BYTES:
            self._socket.pause_reading()
        self.tell(Received(frames, size))

    def on_binary(self, message: bytes) -> None:
        self.tell(Ended(CloseCode.BINARY_FRAME))

    def on_noise(self, count: int) -> None:
        self.tell(Noise(count))

    def on_pong(self) -> None:
        if self.state is OPEN and self._queue is None:
            self._clear_deadline()

    def on_writable(self) -> None:
        self.tell(Writable())

    def on_end(self, violation: CloseCode | None) -> None:
        self.tell(Ended(violation))

    def on_lost(self) -> None:
        self.tell(Ended(is_lost=True))

    # Turns.

    def receive(self, batch: list[Message]) -> None:
        later: list[Message] = []
        quota = FRAMES_PER_TURN
        parcels: list[Parcel] = []
        for message in batch:
            if type(message) is Parcel:
                parcels.append(message)
            elif type(message) is Received and self.state is OPEN:
                if len(message.frames) > quota:
                    later.append(_split_off(message, quota))
                quota -= len(message.frames)
                self._unread -= message.size
                if errors := self._intake.take(message.frames, message.size):
                    self._send_errors(errors)
                    self._close_if_abusive()
            elif later and isinstance(message, Input):
                later.append(message)
            else:
                self._deliver(parcels)
                self._handle(message)
                if self._early and self.state is OPEN:
                    later, quota, self._early = self._early, 0, None
        if parcels:
            self._deliver(parcels)
        if later:
            self._socket.pause_reading()
            self.put_back(later)
        elif self._socket.is_paused and not self._unread:
            self._socket.resume_reading()

    def _handle(self, message: Message) -> None:
        match message:
            case Beat() if self.state is OPEN and self._socket.awaits_pong:
                self._socket.ping()  # An endpoint whose pongs are held up must still hear from us.
            case Beat() if self.state is OPEN:
                self._socket.ping()
                self._pinged_at = monotonic()
                if self._queue is None:
                    self._due, self._progress = message.pong_due, self._socket.progress()
                    if monotonic() > self._due - _LATE_SECONDS:
                        self._watch_peer()
            case NewSnapshot() if self.state is OPEN:
                if self._queue is None:
                    self._write([message.frame])
                else:
                    self._queue.snapshot = message.frame
            case Refused():
                self._send_errors([ErrorFrame(message.problem, id_) for id_ in message.message_ids])
            case Writable() if self.state is OPEN:
                self._drain()
            case Received():
                self._read_before_welcome(message)
            case Welcomed() if self.state is JOINING:
                self._open(message)
            case Noise() if self.state is OPEN:
                self._intake.take_noise(message.count)
                self._close_if_abusive()
            case Deadline() if message.due == self._due:
                self._on_deadline()
            case Ended():
                self._on_ended(message)
            case Close():
                self._close(message.code, message.problem)

    # The handshake.

    def _read_before_welcome(self, message: Received) -> None:
        if self.state is AWAITING_HELLO:
            rest = _split_off(message, 1)
            self._unread -= message.size
            self._join(message.frames[0])
            message = rest
        if self.state is JOINING and message.frames:
            self._early = [*(self._early or ()), message]
            self._socket.pause_reading()
        else:
            self._count_unrouted([message])

    def _count_unrouted(self, messages: list[Message]) -> None:
        for message in messages:
            if type(message) is Received:
                for frame in message.frames:
                    facts = self.user, self.machine, None, len(frame)
                    self._node.ledger.record_unrouted(*facts, "sender_closed")

    def _join(self, frame: bytes) -> None:
        try:
            hello = read_hello(frame)
        except Rejected as rejected:
            is_version = rejected.problem.code == "unsupported_protocol"
            code = CloseCode.PROTOCOL_ERROR if is_version else CloseCode.POLICY_VIOLATION
            self._close(code, rejected.problem)
            return
        self.state, self.machine = JOINING, hello.machine_id
        self._queue = SendQueue(self._node.queue_budget)
        self._set_deadline(JOIN_SECONDS)
        self._directory = self._node.directory(self.user)
        self._directory.join(self, hello, self._debts or {})
        self._debts = None

    def _open(self, welcomed: Welcomed) -> None:
        self.state, self._intake = OPEN, welcomed.intake
        metrics.handshakes.of("welcomed").value += 1
        self._socket.send(welcomed.frames)
        self._drain()

    # To the endpoint.

    def _deliver(self, parcels: list[Parcel]) -> None:
        """Write as many as the socket takes, together, and queue the rest. Empties the list."""
        frames: list[bytes] = []
        size = 0
        for parcel in parcels:
            if size >= WRITE_BYTES:
                self._write(frames)
                frames, size = [], 0
            if self._queue is not None:
                self._enqueue(self._queue, parcel)
            elif self.state is OPEN and self._socket.is_open:
                frames += parcel.frames
                # Most turns have one parcel, and nothing depends on the last one's size.
                size += parcel.size if parcel is not parcels[-1] else 0
                self._node.ledger.record(parcel, "delivered")
            else:
                self._router.return_to_sender(parcel, problems.TARGET_OFFLINE)
        if frames:
            self._write(frames)
        parcels.clear()

    def _enqueue(self, queue: SendQueue, parcel: Parcel) -> None:
        rest = queue.add_messages(parcel)
        self.high_water = max(self.high_water, len(queue))
        if rest:
            self.count_refused(len(rest.frames))
            self._router.return_to_sender(rest, problems.TARGET_BUSY)

    def _send_errors(self, errors: list[ErrorFrame]) -> None:
        frames = [encode(error) for error in errors]
        if self._queue is not None:
            if not self._queue.add_errors(frames):
                self._close(CloseCode.TRY_AGAIN_LATER)
        elif self.state is OPEN:
            self._write(frames)
        elif self.state is LEAVING:
            self._socket.send(frames)

    def _write(self, frames: list[bytes]) -> None:
        if not self._socket.send(frames):
            self._queue = SendQueue(self._node.queue_budget)
            self._watch_peer()

    def _drain(self) -> None:
        while self._queue is not None and self._socket.is_open:
            frames, parcels = self._queue.take()
            for parcel in parcels:
                self._node.ledger.record(parcel, "delivered", was_queued=True)
            if not self._socket.send(frames):
                break
            if not self._queue:
                self._queue = None
        self._watch_peer()

    def backlog(self) -> Backlog | None:
        mail = super().backlog()
        if not self._queue:
            return mail
        queued = self._queue.backlog()
        if mail is None:
            return queued
        since = min(mail.since, queued.since)
        return Backlog(mail.messages + queued.messages, mail.bytes + queued.bytes, since)

    # Deadlines. There is one at a time: for the hello, the join, a stalled socket or a pong.

    def _watch_peer(self) -> None:
        if self._queue is not None:
            self._checks_left = STALL_CHECKS
            self._set_deadline(self._node.settings.stall_timeout / STALL_CHECKS)
        elif self._socket.awaits_pong:
            self._set_deadline(self._node.settings.heartbeat_timeout)
        else:
            self._clear_deadline()
            return
        self._progress = self._socket.progress()

    def _on_deadline(self) -> None:
        if monotonic() - self._due > _LATE_SECONDS:
            self._set_deadline(_LATE_SECONDS)
        elif self.state is AWAITING_HELLO:
            self._close(CloseCode.POLICY_VIOLATION, problems.LATE_HELLO)
        elif self.state is not OPEN:
            self._close(CloseCode.TRY_AGAIN_LATER, problems.SERVICE_UNAVAILABLE)
        elif self._socket.progress() != self._progress or self._is_pong_behind_upload():
            self._watch_peer()
        elif self._queue is None:
            self._close(CloseCode.INTERNAL_ERROR)
        elif self._checks_left > 1:
            self._checks_left -= 1
            self._set_deadline(self._node.settings.stall_timeout / STALL_CHECKS)
        else:
            self._close(CloseCode.TRY_AGAIN_LATER)

    def _is_pong_behind_upload(self) -> bool:
        timeout = self._node.settings.heartbeat_timeout
        may_wait = monotonic() - self._pinged_at < (UPLOAD_TIMEOUTS - 1) * timeout
        return self._queue is None and may_wait and self._socket.is_uploading(timeout)

    def _set_deadline(self, seconds: float) -> None:
        self._clear_deadline()
        self._due = monotonic() + seconds
        self._timer = self._scheduler.loop.call_later(seconds, self.remind, self._due)

    def _clear_deadline(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._due = None, 0.0

    # The end.

    def _on_ended(self, ended: Ended) -> None:
        if ended.is_lost:
            self._leave("lost")
            self.stop()
        elif ended.violation:
            self._close(ended.violation)
        elif self.state is OPEN:
            # The router answers through `close`. A peer that sees our close can then reconnect
            # at once, without its last messages being taken for a replaced connection's.
            if self._queue is not None:
                self._socket.send(self._queue.take_errors())
            self._leave("peer", awaits_answer=True)
            self.state = LEAVING
            self._set_deadline(SETTLE_SECONDS)
        else:
            self._leave("peer")
            self._close(CloseCode.NORMAL)

    def _close_if_abusive(self) -> None:
        if self._intake.abuse:
            self._close(CloseCode.POLICY_VIOLATION, self._intake.abuse)

    def _close(self, code: CloseCode, problem: Problem | None = None) -> None:
        if problem and self.state not in (LEAVING, CLOSED):
            self._socket.send([encode(ErrorFrame(problem))])
        self._leave(str(code), problem)
        self._socket.close(code)

    def _leave(
        self, cause: str, problem: Problem | None = None, awaits_answer: bool = False
    ) -> None:
        """Give up the route, the lease and the queue. Only the first call has anything to do."""
        state, self.state = self.state, CLOSED
        self._clear_deadline()
        if state in (LEAVING, CLOSED):
            return
        metrics.closes.of(cause).value += 1
        if state is not OPEN:
            outcome = metrics.handshakes.series.get((problem.code if problem else "",))
            (outcome or metrics.handshakes.of("abandoned")).value += 1
        if self._queue is not None:
            for parcel in self._queue.discard():
                self._node.ledger.record(parcel, "target_closed")
        self._count_unrouted(self._early or [])
        self._queue = self._early = None
        if self._directory:
            self._router.detach(self, awaits_answer)
            self._directory.leave(self)

    def on_stop(self, unhandled: list[Message]) -> None:
        self._close(CloseCode.INTERNAL_ERROR)
        self._count_unrouted(unhandled)
        for message in unhandled:
            if type(message) is Parcel:
                self._node.ledger.record(message, "target_closed")


def _split_off(received: Received, keep: int) -> Received:
    """Shorten `received` to its first frames, and return the rest."""
    rest = received.frames[keep:]
    del received.frames[keep:]
    size, received.size = received.size, sum(map(len, received.frames))
    return Received(rest, size - received.size)
