"""What is sent: who talks to whom, how many messages are in flight, and what they hold."""

import base64
from collections.abc import Callable
from dataclasses import dataclass
from random import Random


def text(size):
    """A payload of about `size` bytes, with the generator's sequence mark."""
    return lambda dice: {"data": base64.b64encode(dice.randbytes((size - 28) * 3 // 4)).decode()}


def other_scripts(dice):
    words = ["任务", "已完成", "正在读取文件", "Größe", "ошибка", "テスト", "🐒", "build", "42"]
    return {"text": " ".join(dice.choices(words, k=60))}


def structured(dice, depth=5):
    """A tree of small objects, about 2 KB in all."""
    node = {
        "id": dice.randrange(10**6),
        "ok": dice.random() < 0.5,
        "score": round(dice.random(), 3),
    }
    children = [structured(dice, depth - 1) for _ in range(2)] if depth > 1 else []
    return node | {"tags": ["a", "bc"], "children": children}


def mixed(dice):
    return text(dice.choices([100, 1000, 10_000, 100_000], weights=[70, 20, 9, 1])[0])(dice)


def mixed_small(dice):
    return text(dice.choice([60, 100, 200, 400, 1000, 3000]))(dice)


@dataclass(frozen=True)
class Workload:
    users: int
    in_flight: int  # For each pair of sender and target.
    payload: Callable[[Random], dict]
    distinct_frames: int = 128
    endpoints: int = 2  # With more than two, each sends to `fan_out` of the others.
    fan_out: int = 1
    is_answered: bool = False
    tls: bool = False
    rate: float = 0  # Messages a second from each sender, whatever arrives. 0 is a closed loop.
    is_irregular: bool = False  # The gaps between paced messages are random, as between strangers'.
    fits_default_limits: bool = False

    def routes(self):
        """The sender and target of each flow within a user. Even endpoints are on one instance."""
        if self.endpoints == 2:
            return [(0, 1)]
        steps = range(1, self.fan_out + 1)
        return [(n, (n + step) % self.endpoints) for n in range(self.endpoints) for step in steps]


# By default an endpoint may send 500 messages and 8 MiB a second, and a user twice that. A closed
# loop sends as fast as the relay delivers. `sparse` would reach the limit only at 250,000 messages
# a second in all. The other closed loops reach it at 50,000 or fewer, and the bridge is faster.
WORKLOADS = {
    "tokens": Workload(400, 0, text(200), distinct_frames=8, rate=20, fits_default_limits=True),
    "light": Workload(40, 0, text(200), distinct_frames=8, rate=20, fits_default_limits=True),
    "paced requests": Workload(
        150,
        0,
        mixed_small,
        distinct_frames=16,
        is_answered=True,
        rate=10,
        is_irregular=True,
        fits_default_limits=True,
    ),
    "sparse": Workload(500, 1, text(200), distinct_frames=8, fits_default_limits=True),
    "stream": Workload(50, 32, text(200)),
    "chunks": Workload(8, 4, text(65_536), distinct_frames=16),
    "requests": Workload(50, 8, text(200), is_answered=True),
    "non-ASCII": Workload(50, 16, other_scripts),
    "structured": Workload(50, 16, structured, distinct_frames=32),
    "mixed sizes": Workload(50, 16, mixed),
    "TLS": Workload(50, 32, text(200), tls=True),
    "20 endpoints": Workload(5, 8, text(200), distinct_frames=32, endpoints=20, fan_out=4),
}
ROUND_TRIP = Workload(1, 1, text(200), is_answered=True)
OCCASIONAL_ROUND_TRIP = Workload(
    1, 0, text(200), is_answered=True, rate=50, is_irregular=True, fits_default_limits=True
)
