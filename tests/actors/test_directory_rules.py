"""A rule whose trigger, two clocks on one millisecond, cannot be arranged from outside."""

from bridge.actors.directory import rules
from bridge.protocol.frames import Hello, Profile
from bridge.store.registry import Roster
from tests.support.wire import PROFILE, new_id

CLOCK = 1_798_761_600_000


def test_a_hello_always_gets_a_revision_of_its_own_even_if_the_clock_stands_still():
    hello = Hello([1], machine := new_id(), Profile(**PROFILE))
    first = rules.next_moment(Roster(0, {}), CLOCK)
    stored = rules.register(Roster(0, {}), machine, first, hello=hello, limit=1)
    roster = Roster(first.revision, {machine: stored})
    second = rules.next_moment(roster, CLOCK)
    roster = rules.with_last_seen(roster, {machine: second.time})
    stored = roster.endpoints[machine]

    assert second.revision > first.revision
    assert rules.register(roster, machine, second, hello=hello, limit=1) is not stored
    assert rules.rename(roster, machine, second, alias=None) is stored
