"""Rate limits. The buckets are local; the store squares them with other instances' afterwards.

A bucket is a debt in seconds that time pays off. It admits while the debt is within the burst.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

from bridge.protocol.rules import ABUSE_SECONDS, BURST_SECONDS, CALM_SECONDS
from bridge.store.errors import StoreUnavailable

if TYPE_CHECKING:
    from bridge.actors.supervisor import Node

CONNECT_BURST_SECONDS = 12.0

# A connection pays this far ahead, so that most messages cost it two subtractions.
_PREPAID_SECONDS = 0.01
# The store hears of spending once it adds up to this much, and only if it matters elsewhere: the
# user is on other instances too, or has a debt that moving to one would otherwise clear.
_WORTH_SETTLING = 0.05
_LASTING_DEBT = 0.25
_SETTLE_INTERVAL = 0.1


async def charge_connection(node: "Node", user: str) -> tuple[float, dict[str, float]]:
    """Count an upgrade. Returns the seconds to wait if it is refused, and the user's debts."""
    cost = 1 / node.settings.user_connect_rate
    debts = await node.stores.usage.settle(user, {"connect": cost}, 0)
    wait = debts.pop("connect", 0) - max(CONNECT_BURST_SECONDS, cost) - 1e-3
    if wait > 0:
        await node.stores.usage.settle(user, {"connect": -cost}, 0)
    return max(0, wait), debts


class _Bucket:
    __slots__ = ("rate", "paid_at", "unsettled")

    def __init__(self, rate: float) -> None:
        self.rate = rate
        self.paid_at = self.unsettled = 0.0

    def wait_for(self, amount: float, now: float) -> float:
        return max(0.0, self.paid_at - now) + amount / self.rate - BURST_SECONDS


class UserRates:
    """A user's buckets on this instance, and those of their endpoints. They outlive connections."""

    __slots__ = ("spans_instances", "_node", "_user", "_buckets", "_is_settling")

    def __init__(self, node: "Node", user: str) -> None:
        self.spans_instances = False
        self._node = node
        self._user = user
        self._buckets: dict[str, _Bucket] = {}
        self._is_settling = False

    def allowance(self, machine: str, debts: Mapping[str, float]) -> "Allowance":
        settings = self._node.settings
        rates = {
            "messages": settings.user_message_rate,
            "bytes": settings.user_byte_rate,
            f"messages:{machine}": settings.endpoint_message_rate,
            f"bytes:{machine}": settings.endpoint_byte_rate,
        }
        buckets = tuple(
            self._buckets.setdefault(name, _Bucket(rate)) for name, rate in rates.items()
        )
        self._adopt(debts)
        return Allowance(self, buckets)

    def charge(self, bucket: _Bucket, amount: float, now: float) -> None:
        cost = amount / bucket.rate
        bucket.paid_at = max(bucket.paid_at, now) + cost
        bucket.unsettled += cost
        if not self.spans_instances:
            bucket.unsettled = min(bucket.unsettled, bucket.paid_at - now)
        if not self._is_settling and self._is_worth_settling(bucket, now):
            self._is_settling = True
            self._node.spawn(self._settle())

    def _is_worth_settling(self, bucket: _Bucket, now: float) -> bool:
        matters = self.spans_instances or bucket.paid_at - now >= _LASTING_DEBT
        return matters and bucket.unsettled >= _WORTH_SETTLING

    async def _settle(self) -> None:
        try:
            while any(self._is_worth_settling(b, monotonic()) for b in self._buckets.values()):
                costs = {name: b.unsettled for name, b in self._buckets.items() if b.unsettled}
                for name in costs:
                    self._buckets[name].unsettled = 0.0
                with suppress(StoreUnavailable):
                    usage = self._node.stores.usage
                    self._adopt(await usage.settle(self._user, costs, _SETTLE_INTERVAL))
                await asyncio.sleep(_SETTLE_INTERVAL)
        finally:
            self._is_settling = False

    def _adopt(self, debts: Mapping[str, float]) -> None:
        now = monotonic()
        for name in debts.keys() & self._buckets.keys():
            bucket = self._buckets[name]
            bucket.paid_at = max(bucket.paid_at, now + debts[name] + bucket.unsettled)


class Allowance:
    """One connection's draw on four buckets: messages and bytes, for its user and its endpoint."""

    __slots__ = ("_rates", "_buckets", "_messages", "_bytes", "_over_since", "_refused_at")

    def __init__(self, rates: UserRates, buckets: tuple[_Bucket, ...]) -> None:
        self._rates = rates
        self._buckets = buckets
        self._messages = self._bytes = 0
        self._over_since = self._refused_at = 0.0

    def take(self, messages: int, size: int) -> float:
        """Spend all of it and return 0, or spend nothing and return the seconds to wait."""
        if messages > self._messages or size > self._bytes:
            needs = max(0, messages - self._messages), max(0, size - self._bytes)
            if wait := self._top_up(needs, is_single=messages == 1):
                return wait
        self._messages -= messages
        self._bytes -= size
        return 0.0

    def note_refusal(self, wait: float) -> float | None:
        """The wait to advise, or None if refusals have gone on for so long that this is abuse."""
        now = monotonic()
        if now - self._refused_at > CALM_SECONDS:
            self._over_since = now
        self._refused_at = now
        if now - self._over_since >= ABUSE_SECONDS:
            return None
        # Whoever follows the advice is never closed, even if their other endpoints are to blame.
        is_warned = now - self._over_since >= ABUSE_SECONDS / 2
        return max(wait, 1.25 * CALM_SECONDS) if is_warned else wait

    def _top_up(self, needs: tuple[int, int], is_single: bool) -> float:
        now, buckets = monotonic(), self._buckets
        slowest = min(b.rate for b in buckets[::2]), min(b.rate for b in buckets[1::2])
        ahead = tuple(
            n and n + int(r * _PREPAID_SECONDS) for n, r in zip(needs, slowest, strict=True)
        )
        wait = 0.0
        for amounts in ahead, needs:
            charges = [
                (b, amount) for b, amount in zip(buckets, amounts * 2, strict=True) if amount
            ]
            waits = [bucket.wait_for(amount, now) for bucket, amount in charges]
            if is_single and amounts is needs:
                # A frame larger than a whole burst passes once its bucket is clear.
                waits = [min(w, b.paid_at - now) for w, (b, _) in zip(waits, charges, strict=True)]
            if (wait := max(waits)) <= 0:
                for bucket, amount in charges:
                    self._rates.charge(bucket, amount, now)
                self._messages += amounts[0]
                self._bytes += amounts[1]
                return 0.0
        return wait
