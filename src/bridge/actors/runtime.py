"""The actor runtime: bounded mailboxes, and one loop callback that runs the waiting actors.

An actor is not a task. An idle one costs no wake-up, and a busy one handles all that has gathered
in one turn. A turn that needs I/O returns an awaitable, and the mailbox waits until that ends.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from time import monotonic, sleep
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from msgspec import Struct, field

from bridge import metrics
from bridge.logs import log_crash

M = TypeVar("M")
R = TypeVar("R")
M_contra = TypeVar("M_contra", contravariant=True)

# After running actors for this long, the scheduler lets the event loop serve sockets and timers.
SWEEP_SECONDS = 0.002
# With many actors ready it runs longer, so that a poll's input is finished before more is read.
SWEEP_SECONDS_PER_ACTOR = 0.0001


class NoAnswer(Exception):
    """The actor's mailbox was full, or it stopped, or it missed the deadline."""


class MailboxOverflow(Exception):
    """An actor fell so far behind that it could not take a message that must not be lost."""


class Ask(Struct, Generic[R], kw_only=True):
    """A message that expects an answer."""

    reply: asyncio.Future[R] = field(default_factory=asyncio.Future)

    def answer(self, result: R) -> None:
        if not self.reply.done():
            self.reply.set_result(result)

    def fail(self, error: Exception) -> None:
        if not self.reply.done():
            self.reply.set_exception(error)


class Address(Protocol[M_contra]):
    """All that one actor may do with another. `Actor` explains each method."""

    def tell(self, message: M_contra) -> None: ...
    def offer(self, message: M_contra) -> bool: ...
    def tell_later(self, seconds: float, message: M_contra) -> asyncio.TimerHandle: ...
    def tell_after_others(self, message: M_contra) -> None: ...
    async def ask(self, question: Ask[R], timeout: float) -> R: ...


class Backlog(NamedTuple):
    messages: int
    bytes: int
    since: float  # When the oldest arrived, on the monotonic clock.

    def plus(self, other: "Backlog | None") -> "Backlog":
        messages, size, since = other or (0, 0, self.since)
        return Backlog(self.messages + messages, self.bytes + size, min(self.since, since))


class Kind:
    """The live actors of one kind, and their shared metrics."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.live: set[Actor[Any]] = set()
        self.processed = metrics.actor_processed.of(name)
        self.refused = metrics.actor_refused.of(name)
        self.crashes = metrics.actor_crashes.of(name)
        self.turns_to_sample = 1

    def time_turn(self, size: int, waited: float, took: float) -> None:
        self.turns_to_sample = metrics.SAMPLE_EVERY
        metrics.actor_batch.of(self.name).observe(size)
        metrics.actor_wait.of(self.name).observe(waited)
        metrics.actor_handling.of(self.name).observe(took)


class Scheduler:
    def __init__(
        self, on_stopped: "Callable[[Actor[Any], bool], None]", on_idle: Callable[[], float | None]
    ) -> None:
        """`on_stopped` is told of each actor that stops, and whether it crashed.

        `on_idle` is told when all mailboxes are empty, and may ask for a pause of so many seconds.
        """
        self.on_stopped, self._on_idle = on_stopped, on_idle
        self.loop = asyncio.get_running_loop()
        self.kinds = {name: Kind(name) for name in metrics.ACTOR_KINDS}
        self._ready: deque[Actor[Any] | tuple[Actor[Any], Any]] = deque()
        self._is_due = False
        self._now = 0.0

    def wake(self, actor: "Actor[Any] | tuple[Actor[Any], Any]") -> float:
        """Queue an actor's turn or, given an actor and a message, that message's delivery.

        Returns the time when the current turn or poll began, which spares reading the clock.
        """
        self._ready.append(actor)
        if not self._is_due:
            self._is_due, self._now = True, monotonic()
            self.loop.call_soon(self._sweep)
        return self._now

    def _sweep(self) -> None:
        """Give each waiting actor its turn, until none is left or the time is up."""
        ready = self._ready
        now = self._now = monotonic()
        deadline = now + SWEEP_SECONDS + SWEEP_SECONDS_PER_ACTOR * len(ready)
        while ready and now < deadline:
            actor = ready.popleft()
            if not isinstance(actor, Actor):
                actor[0].tell(actor[1])
                continue
            batch = actor._mailbox
            if not batch or actor._job is not None:
                continue
            actor._mailbox = []
            kind, size, since, started = actor.kind, len(batch), actor._since, now
            try:
                work = actor.receive(batch)
            except Exception as error:
                actor.crash(error, batch)
                work = None
            now = self._now = monotonic()
            actor.processed += size
            kind.processed.value += size
            if size > actor.high_water:
                actor.high_water = size
            if work is not None:
                actor._start_job(work, batch, since, started)
            elif kind.turns_to_sample > 1:
                kind.turns_to_sample -= 1
            else:
                kind.time_turn(size, max(0.0, started - since), now - started)
        if not ready and (pause := self._on_idle()):
            self.loop.call_soon(self._pause, pause)  # The callbacks that the actors added go first.
        elif ready:
            self.loop.call_soon(self._sweep)
        else:
            self._is_due = False

    def _pause(self, seconds: float) -> None:
        """This blocks the event loop on purpose, since a loop that polls is woken by each read."""
        sleep(seconds)
        self._now = monotonic()
        self.loop.call_soon(self._sweep)  # The loop polls the sockets before this.


class Actor(Generic[M]):
    """Handles its messages one batch at a time, in the order in which they came.

    `offer` is refused at `CAPACITY`. `tell` is for messages that must not be lost: they get as
    much room again, and past that the actor crashes, so that whoever depends on it finds out.
    """

    KIND: ClassVar[str]
    CAPACITY: ClassVar[int]

    __slots__ = (
        *("kind", "user", "machine", "is_stopped", "processed", "refused", "high_water"),
        *("_scheduler", "_mailbox", "_since", "_job", "_held", "_task"),
    )

    def __init__(self, scheduler: Scheduler, user: str = "") -> None:
        self.kind = scheduler.kinds[self.KIND]
        self.user = user
        self.machine = ""
        self.is_stopped = False
        self.processed = self.refused = self.high_water = 0
        self._scheduler = scheduler
        self._mailbox: list[M] = []
        self._since = 0.0  # When the oldest message in the mailbox arrived.
        # While a turn waits for I/O: that work, and the turn's batch with its time of arrival.
        self._job: asyncio.Future[None] | None = None
        self._held: tuple[list[M], float] | None = None
        self._task: asyncio.Task[None] | None = None  # From `start_task`.
        self.kind.live.add(self)

    def receive(self, batch: list[M]) -> Awaitable[None] | None:
        raise NotImplementedError

    def on_stop(self, unhandled: list[M]) -> None:
        """Clean up. This runs once, after a stop, a crash or a cancellation."""

    def tell(self, message: M) -> None:
        mailbox = self._mailbox
        if not mailbox:
            if self.is_stopped:
                return
            self._since = self._scheduler.wake(self)
        elif len(mailbox) == 2 * self.CAPACITY:
            # The crash comes later, since our clean-up may touch what the caller is working on.
            self._scheduler.loop.call_soon(self.crash, MailboxOverflow())
        mailbox.append(message)

    def offer(self, message: M) -> bool:
        mailbox = self._mailbox
        if self.is_stopped or (mailbox and len(mailbox) >= self.CAPACITY):
            self.count_refused(1)
            return False
        if not mailbox:
            self._since = self._scheduler.wake(self)
        mailbox.append(message)
        return True

    def tell_later(self, seconds: float, message: M) -> asyncio.TimerHandle:
        return self._scheduler.loop.call_later(seconds, self.tell, message)

    def tell_after_others(self, message: M) -> None:
        """Deliver a message once every actor that is now waiting has had its turn."""
        self._scheduler.wake((self, message))

    async def ask(self, question: Ask[R], timeout: float) -> R:
        if not self.offer(question):  # type: ignore[arg-type]
            raise NoAnswer
        deadline = self._scheduler.loop.call_later(timeout, question.fail, NoAnswer())
        try:
            return await question.reply
        finally:
            deadline.cancel()

    def put_back(self, messages: list[M]) -> None:
        """Leave part of this batch for the next turn, ahead of newer messages."""
        if not self.is_stopped:
            if not self._mailbox:
                self._scheduler.wake(self)
            self._mailbox[:0] = messages
            self.processed -= len(messages)
            self.kind.processed.value -= len(messages)

    def start_task(self, work: Coroutine[Any, Any, None]) -> None:
        """Run one task beside the turns. It ends with the actor, and its crash is the actor's."""

        def on_done(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self.crash(error)

        self._task = self._scheduler.loop.create_task(work)
        self._task.add_done_callback(on_done)

    def count_refused(self, count: int) -> None:
        self.refused += count
        self.kind.refused.value += count

    def stop(self, current_batch: list[M] | None = None, has_crashed: bool = False) -> None:
        if self.is_stopped:
            return
        self.is_stopped = True
        self.kind.live.discard(self)
        unhandled = [*(current_batch or ()), *self._unfinished()]
        self._mailbox, self._held = [], None
        for running in filter(None, (self._job, self._task)):
            running.cancel()
        for message in unhandled:
            if isinstance(message, Ask):
                message.fail(NoAnswer())
        try:
            self.on_stop(unhandled)
        except Exception as error:
            log_crash("actor.cleanup_failed", error, kind=self.KIND, user=self.user)
        self._scheduler.on_stopped(self, has_crashed)

    def crash(self, error: BaseException, current_batch: list[M] | None = None) -> None:
        if not self.is_stopped:
            self.kind.crashes.value += 1
            log_crash("actor.crashed", error, kind=self.KIND, user=self.user, machine=self.machine)
            self.stop(current_batch, has_crashed=True)

    def backlog(self) -> Backlog | None:
        """What waits, with any batch that is held for I/O. Messages with a `size` have bytes."""
        if not self._mailbox and not self._held:
            return None
        waiting = self._unfinished()
        # A deep mailbox's bytes are estimated, so that looking at it does not make it deeper.
        sample = waiting[:: 1 + len(waiting) // 1000]
        size = sum(getattr(each, "size", 0) for each in sample) * len(waiting) // len(sample)
        return Backlog(len(waiting), size, self._held[1] if self._held else self._since)

    def _unfinished(self) -> list[M]:
        return self._held[0] + self._mailbox if self._held else self._mailbox

    def _start_job(
        self, work: Awaitable[None], batch: list[M], since: float, started: float
    ) -> None:
        self._held = batch, since
        self._job = asyncio.ensure_future(work)
        self._job.add_done_callback(partial(self._on_job_done, len(batch), since, started))

    def _on_job_done(
        self, size: int, since: float, started: float, job: asyncio.Future[None]
    ) -> None:
        self._job = None
        self.kind.time_turn(size, max(0.0, started - since), monotonic() - started)
        if job.cancelled():
            self.stop()
        elif error := job.exception():
            self.crash(error)
        elif self._mailbox:
            self._scheduler.wake(self)
        self._held = None
