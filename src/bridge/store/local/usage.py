"""Usage within one process, for `bridge dev`."""

import time
from collections import defaultdict
from collections.abc import Mapping


class MemoryUsage:
    def __init__(self) -> None:
        self._paid_at: defaultdict[str, dict[str, float]] = defaultdict(dict)

    async def add(self, user: str, costs: Mapping[str, float], age: float) -> dict[str, float]:
        paid_at, now = self._paid_at[user], time.monotonic()
        for bucket, cost in costs.items():
            paid_at[bucket] = max(paid_at.get(bucket, 0), now - age) + cost
        return {bucket: at - now for bucket, at in paid_at.items() if at > now}
