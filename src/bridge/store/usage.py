"""Usage: a user's rate buckets, summed over all instances.

A bucket is a debt in seconds, which time pays off: at 500 messages a second, each one adds 2 ms.
"""

from collections.abc import Mapping
from typing import Protocol


class Usage(Protocol):
    async def add(self, user: str, costs: Mapping[str, float], age: float) -> dict[str, float]:
        """Add costs incurred up to `age` seconds ago, and return all of the user's debts.

        A negative cost is a refund. Raises `StoreUnavailable`.
        """
