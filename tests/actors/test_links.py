"""The two ends of a link, joined by a channel that loses, repeats and delays at random."""

from types import SimpleNamespace

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from bridge.actors.messages import Parcel, Refused, Undeliverable
from bridge.actors.pubsub import wire
from bridge.actors.pubsub.inbound import InboundLinks
from bridge.actors.pubsub.outbound import OutboundLink
from bridge.protocol import problems


def parcel(number, user="user", size=0):
    frame = b'{"message_id":"%036d"%b}' % (number, b" " * size)
    return Parcel(user, "source", 1, "target", 0.0, [frame], 2)


class Pair:
    def __init__(self):
        self.now, self.count = 100.0, 0
        self.delivered, self.refused = [], []
        self.forth, self.back = [], []
        outcomes = SimpleNamespace(record=lambda *_: None, record_forwarded=lambda _: None)
        self.sender = OutboundLink(SimpleNamespace(tell=self._at_sender), outcomes, self.now)
        self.receiver = InboundLinks(SimpleNamespace(tell=self._at_receiver))

    def _at_sender(self, message):
        if isinstance(message, Undeliverable):
            self.refused += map(int, message.parcel.message_ids())
        elif isinstance(message, Refused):
            self.refused += map(int, message.message_ids)

    def _at_receiver(self, parcel):
        if (number := int(*parcel.message_ids())) % 5:
            self.delivered.append((parcel.user, number))
        else:
            self.receiver.refuse("a", wire.Refusal(parcel.number, 1, problems.TARGET_BUSY))

    def send(self, choice):
        self.count += 1
        self.sender.add(parcel(self.count, f"user {choice % 2}", 200_000 * (choice > 2)), self.now)

    def publish(self, _choice=0):
        if record := self.sender.next_record(1 << 19, self.now):
            self.forth.append(wire.encode("a", [record]))

    def report(self, _choice=0):
        for _, report in self.receiver.reports(self.receiver.positions()):
            self.back.append(wire.encode("b", [report]))

    def deliver(self, choice=0):
        """Mostly the oldest, and sometimes a later one."""
        for channel in filter(None, (self.forth, self.back)):
            match wire.decode(channel.pop(min(max(0, choice - 2), len(channel) - 1)))[1]:
                case [wire.Batch() as batch]:
                    self.receiver.on_batch("a", batch, self.now)
                case [wire.Sync() as sync]:
                    self.receiver.on_sync("a", sync, self.now)
                case [wire.Report() as report]:
                    self.sender.on_report(report, self.now)

    def lose(self, choice):
        del (self.forth if choice % 2 else self.back)[:1]

    def repeat(self, choice):
        channel = self.forth if choice % 2 else self.back
        channel += channel[:1]

    def wait(self, choice=1):
        self.now += 0.25 * choice
        self.sender.on_probe(self.now, 0)
        self.receiver.on_probe(self.now, 0.001)


STEPS = ["send", "publish", "report", "deliver"] * 3 + ["lose", "repeat", "wait"]


@settings(max_examples=300)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 4)), min_size=30, max_size=150))
def test_every_message_arrives_once_in_order_or_is_refused_and_never_both(steps):
    pair = Pair()
    for step, choice in steps:
        getattr(pair, step)(choice)
    for _ in range(50):
        pair.wait(), pair.publish(), pair.report()
        while pair.forth or pair.back:
            pair.deliver()
    outcomes = [number for _, number in pair.delivered] + pair.refused
    assert sorted(outcomes) == list(range(1, pair.count + 1)) and pair.sender.is_idle
    for user in "user 0", "user 1":
        numbers = [number for owner, number in pair.delivered if owner == user]
        assert numbers == sorted(numbers)


def test_an_item_of_a_later_release_is_refused_and_its_neighbours_are_delivered():
    pair = Pair()
    pair.send(0), pair.send(0), pair.send(0)
    pair.publish(), pair.deliver(), pair.report(), pair.deliver(), pair.publish()
    version, origin, (batch,) = msgspec.msgpack.decode(pair.forth.pop())
    batch[-1][1] = [77, "a new kind of item"]
    batch.append("a new field")
    pair.forth.append(msgspec.msgpack.encode([version, origin, [[99], batch]]))
    pair.deliver(), pair.report(), pair.deliver()
    assert ([number for _, number in pair.delivered], pair.refused) == ([1, 3], [2])


def test_a_receiver_that_has_forgotten_the_link_does_not_call_its_messages_lost():
    pair = Pair()
    pair.send(0)
    pair.publish(), pair.deliver(), pair.report(), pair.deliver(), pair.publish(), pair.deliver()
    pair.receiver = InboundLinks(None)
    pair.wait(3), pair.publish(), pair.deliver(), pair.report(), pair.deliver()
    assert pair.sender.is_idle and len(pair.delivered) == 1 and not pair.refused


def test_a_sender_that_stops_with_a_grant_does_not_keep_credit_from_others():
    receiver = InboundLinks(None)
    receiver.on_probe(0, latency=10)  # The budget is at its least.

    def credit_of(origin, now):
        receiver.on_sync(origin, wire.Sync(1, 0, 1 << 20, 0), now)
        return dict(receiver.reports(receiver.positions()))[origin].credit

    assert credit_of("stops", 1) > 400_000 > credit_of("other", 1.1)
    receiver.on_probe(1.5, latency=10)
    assert credit_of("other", 1.5) > 400_000
