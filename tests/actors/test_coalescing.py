"""When the instance pauses between polls, on a clock that the test moves."""

import pytest

from bridge.actors.connection import coalescing
from bridge.actors.connection.valve import FRAME_COST, READ_COST, Valve


@pytest.fixture
def pauses(monkeypatch):
    valve, clock = Valve(), [1000.0]
    coalescer = coalescing.Coalescer(valve)
    monkeypatch.setattr(coalescing, "monotonic", lambda: clock[0])

    def run(sockets, reads_in_each_poll=1, seconds_of_work=0.0002):
        """The last pauses of 2,000 polls, in which the sockets send in turn."""
        made = []
        for poll in range(2000):
            first = poll * reads_in_each_poll
            for read in range(first, first + reads_in_each_poll):
                valve.load += READ_COST + FRAME_COST
                valve.senders.add(read % sockets)
            clock[0] += seconds_of_work
            made.append(coalescer.on_idle())
            clock[0] += made[-1]
        return made[-100:]

    return run


def test_many_senders_are_polled_once_in_each_interval(pauses):
    assert pauses(sockets=400, reads_in_each_poll=16) == pytest.approx([0.0018] * 100)


def test_a_few_senders_never_wait_even_after_a_busy_time(pauses):
    assert any(pauses(sockets=400, reads_in_each_poll=16))
    assert not any(pauses(sockets=8))


def test_an_instance_without_spare_time_never_pauses(pauses):
    assert not any(pauses(sockets=400, reads_in_each_poll=16, seconds_of_work=0.0021))
    assert not any(pauses(sockets=400, reads_in_each_poll=100))
