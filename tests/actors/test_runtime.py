"""The actor runtime and the restart policy, without a bridge around them."""

import asyncio
from itertools import pairwise

import pytest

from bridge import metrics
from bridge.actors import restarts
from bridge.actors.restarts import CrashHistory, keep_running
from bridge.actors.runtime import Actor, Ask, NoAnswer, Scheduler


class Scripted(Actor):
    KIND = "directory"
    CAPACITY = 4

    def __init__(self, scheduler, turn=lambda actor, batch: None):
        super().__init__(scheduler)
        self.turn, self.batches, self.unhandled = turn, [], None

    def receive(self, batch):
        self.batches.append(list(batch))
        return self.turn(self, batch)

    def on_stop(self, unhandled):
        self.unhandled = unhandled


@pytest.fixture
def stopped():
    """Each actor that has stopped, and whether it crashed."""
    return {}


@pytest.fixture
async def scheduler(stopped):
    return Scheduler(stopped.__setitem__, lambda: None)


async def turns():
    for _ in range(20):
        await asyncio.sleep(0)


async def test_a_full_mailbox_refuses_offers_and_keeps_what_must_not_be_lost(scheduler):
    actor = Scripted(scheduler)
    assert [actor.offer(n) for n in range(6)] == [True] * 4 + [False] * 2
    actor.tell("important")
    await turns()
    assert (actor.batches, actor.refused, actor.high_water) == ([[0, 1, 2, 3, "important"]], 2, 5)


async def test_overflow_crashes_the_actor_and_its_clean_up_gets_every_message(scheduler, stopped):
    actor = Scripted(scheduler, lambda *_: asyncio.Event().wait())
    actor.tell("held")
    await turns()
    for n in range(9):
        actor.tell(n)
    await turns()
    assert stopped == {actor: True} and actor.unhandled == ["held", *range(9)]
    assert not actor.offer("late") and not scheduler.kinds["directory"].live


async def test_what_is_put_back_comes_before_newer_mail_and_after_other_actors(scheduler):
    order = []

    def one_at_a_time(actor, batch):
        order.append(batch[0])
        if batch[0] == 1:
            actor.tell(4)
        if batch[1:]:
            actor.put_back(batch[1:])

    busy, other = Scripted(scheduler, one_at_a_time), Scripted(scheduler, one_at_a_time)
    for n in 1, 2, 3:
        busy.tell(n)
    other.tell("other")
    await turns()
    assert (order, busy.processed) == ([1, "other", 2, 3, 4], 4)


async def test_a_turn_that_waits_holds_its_own_mailbox_alone(scheduler):
    gate = asyncio.Event()
    waiting, other = Scripted(scheduler, lambda *_: gate.wait()), Scripted(scheduler)
    for n in 1, 2:
        waiting.tell(n)
        other.tell(n)
        await turns()
    assert (waiting.batches, other.batches, waiting.backlog().messages) == ([[1]], [[1], [2]], 2)
    gate.set()
    await turns()
    assert (waiting.batches, waiting.backlog()) == ([[1], [2]], None)


async def test_a_message_told_after_others_follows_what_they_send_in_their_turn(scheduler):
    collector = Scripted(scheduler)
    collector.tell("first")
    Scripted(scheduler, lambda *_: collector.tell("reply")).tell("work")
    collector.tell_after_others("last")
    await turns()
    assert [each for batch in collector.batches for each in batch] == ["first", "reply", "last"]


async def test_a_question_gets_its_answer_or_ends_at_its_deadline_or_with_the_actor(scheduler):
    assert await Scripted(scheduler, lambda _, batch: batch[0].answer(42)).ask(Ask(), 60) == 42

    with pytest.raises(NoAnswer):
        await Scripted(scheduler).ask(ignored := Ask(), 0.01)
    ignored.answer("too late, and harmless")

    crashing = Scripted(scheduler, lambda *_: 1 / 0)
    for _ in "during the crash", "after it":
        with pytest.raises(NoAnswer):
            await crashing.ask(Ask(), 600)


async def test_an_actor_and_its_task_end_together(scheduler, stopped):
    async def fail():
        raise KeyError

    failing, healthy, never = Scripted(scheduler), Scripted(scheduler), asyncio.Future()
    failing.start_task(fail())
    healthy.start_task(asyncio.wait_for(never, 600))
    await turns()
    healthy.stop()
    await turns()
    assert stopped == {failing: True, healthy: False} and never.cancelled()


@pytest.mark.parametrize("failure", [KeyError, asyncio.CancelledError, None])
async def test_a_task_is_restarted_however_it_ends_until_it_is_cancelled(monkeypatch, failure):
    monkeypatch.setattr(restarts, "FIRST_DELAY", 0.001)
    counter, runs, is_healthy = metrics.task_crashes.of("pings"), [], asyncio.Event()
    before, history = counter.value, CrashHistory()

    async def work():
        runs.append(history.is_persistent)
        if len(runs) == 4:
            is_healthy.set()
            await asyncio.Event().wait()
        if failure:
            raise failure

    supervising = asyncio.create_task(keep_running("pings", work, history))
    await is_healthy.wait()
    supervising.cancel()
    await turns()
    assert supervising.cancelled() and counter.value - before == 3
    assert runs == [False, False, False, True]


def test_restarts_back_off_and_a_long_run_forgives_earlier_crashes(monkeypatch):
    monkeypatch.setattr(restarts, "monotonic", lambda: now)
    now, history, delays = 1000, CrashHistory(), []
    for _ in range(7):
        delays.append(history.note_crash())
        now += delays[-1]
    assert all(later == min(2 * delay, 5) for delay, later in pairwise(delays))
    assert history.is_persistent
    now += 6
    assert not history.is_persistent
    now += 120
    assert history.note_crash() == delays[0] == 0.25 and not history.is_persistent


async def test_mail_that_comes_around_a_pause_is_handled_in_one_turn(stopped):
    pauses = [0.001]
    actor = Scripted(Scheduler(stopped.__setitem__, lambda: pauses and pauses.pop()))
    actor.tell("first")
    await asyncio.sleep(0)
    actor.tell("second")
    await asyncio.sleep(0)
    actor.tell("third")
    await turns()
    actor.tell("later")
    await turns()
    assert actor.batches == [["first"], ["second", "third"], ["later"]]
