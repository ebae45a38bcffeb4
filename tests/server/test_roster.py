"""A rule whose trigger, two clocks on one millisecond, cannot be arranged from outside."""

from datetime import UTC, datetime

import time_machine

from bridge.actors import roster as rules
from bridge.protocol.frames import Hello, Profile
from bridge.store.registry import Roster
from tests.support.wire import PROFILE, new_id


@time_machine.travel(datetime(2027, 1, 1, tzinfo=UTC), tick=False)
def test_a_hello_always_gets_a_revision_of_its_own_even_if_the_clock_stands_still():
    hello = Hello([1], machine := new_id(), Profile(**PROFILE))
    first = rules.next_revision(Roster(0, {}))
    stored = rules.greet(Roster(0, {}), machine, first, hello=hello, limit=1)
    roster = Roster(first, {machine: stored})
    stored.last_seen_at = second = rules.next_revision(roster)

    assert second > first
    assert rules.greet(roster, machine, second, hello=hello, limit=1) is not stored
    assert rules.rename(roster, machine, second, alias=None) is stored
