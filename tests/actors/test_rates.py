"""The allowance that a socket earns while it is not read, and the usage that instances share."""

import pytest

from bridge.actors import rates
from bridge.actors.rates import RateLimiter
from bridge.settings import Settings


@pytest.mark.parametrize(
    ("periods", "earned"),
    [
        ([], 0),
        ([(-30, 0)], 30),
        ([(-1, -0.9), (-30, 0)], 30),
        ([(-30, -1), (-30, 0)], 30),
        ([(-60, -30)], 0),
        ([(-3600, 0)], 180),
        ([(n / 2 - 0.001, n / 2) for n in range(-999, 1)], 2),
    ],
    ids=["none", "one", "overlap", "two sockets", "long ago", "capped", "many brief pauses"],
)
def test_unread_time_adds_to_the_burst(periods, earned, monkeypatch):
    now = 100_000.0  # The real clock starts at boot, which may be later than these periods.
    monkeypatch.setattr("bridge.actors.rates.monotonic", lambda: now)
    allowance = RateLimiter(Settings(), usage_of=None).of("user").allowance("machine", {})
    for start, end in periods:
        allowance.note_unread(now + start, now + end)
    assert not allowance.take(500 * (earned + 1), 0)
    assert allowance.take(500 * 10, 0)


@pytest.mark.parametrize(
    ("instances", "rate", "is_shared"),
    [(1, 400, False), (2, 20, False), (2, 100, True), (20, 20, True)],
)
def test_usage_is_shared_only_if_it_could_matter_elsewhere(instances, rate, is_shared, monkeypatch):
    limiter = RateLimiter(Settings(), usage_of=None)
    limiter.of("user").instances = instances
    allowance, started = limiter.of("user").allowance("machine", {}), rates.monotonic()
    for number in range(30 * rate):
        monkeypatch.setattr(rates, "monotonic", lambda now=started + number / rate: now)
        assert not allowance.take(1, 300)
    assert limiter.to_share.qsize() == is_shared
