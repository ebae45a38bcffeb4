"""Rate limits. The buckets are local, and instances share their usage through Redis afterwards.

A bucket holds a debt in seconds: at 500 messages a second, each message adds 2 ms, and time pays
the debt off. The bucket admits more while its debt is within the burst.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from time import monotonic

from bridge.protocol.rules import ABUSE_SECONDS, BURST_SECONDS, CALM_SECONDS
from bridge.settings import Settings
from bridge.store.errors import StoreUnavailable
from bridge.store.usage import Usage

CONNECT_BURST_SECONDS = 12.0

# A connection pays this far ahead, so that most messages cost it only two subtractions.
_PREPAID_SECONDS = 0.01
# Usage is shared once it adds up to this much, and only if other instances need to know: the user
# is connected there too, or has a lasting debt, which moving there would otherwise clear.
_WORTH_SHARING = 0.05
_LASTING_DEBT = 0.25
_SHARE_INTERVAL = 0.1


class _Bucket:
    __slots__ = ("rate", "paid_at", "unshared")

    def __init__(self, rate: float) -> None:
        self.rate = rate
        self.paid_at = self.unshared = 0.0

    def wait_for(self, amount: float, now: float) -> float:
        return max(0.0, self.paid_at - now) + amount / self.rate - BURST_SECONDS


class RateLimiter:
    """The rate limits of all users on this instance."""

    def __init__(self, settings: Settings, usage: Usage) -> None:
        self._settings, self._usage = settings, usage
        self._users: dict[str, UserRates] = {}
        self._to_share: asyncio.Queue[UserRates] = asyncio.Queue()

    def of(self, user: str) -> "UserRates":
        if user not in self._users:
            self._users[user] = UserRates(user, self._settings, self._to_share)
        return self._users[user]

    def forget(self, user: str) -> None:
        self._users.pop(user, None)

    async def charge_upgrade(self, user: str) -> tuple[float, dict[str, float]]:
        """Returns the seconds to wait if the upgrade is refused, and the user's debts."""
        cost = 1 / self._settings.user_connect_rate
        debts = await self._usage.add(user, {"connect": cost}, 0)
        wait = debts.pop("connect", 0) - max(CONNECT_BURST_SECONDS, cost) - 1e-3
        if wait > 0:
            await self._usage.add(user, {"connect": -cost}, 0)
        return max(0, wait), debts

    async def share_usage(self) -> None:
        while True:
            due = [await self._to_share.get()]
            due += [self._to_share.get_nowait() for _ in range(self._to_share.qsize())]
            await asyncio.gather(*(rates.share(self._usage) for rates in due))
            await asyncio.sleep(_SHARE_INTERVAL)


class UserRates:
    """The buckets of one user and their endpoints. They outlast connections."""

    __slots__ = ("spans_instances", "_user", "_settings", "_buckets", "_to_share", "_is_queued")

    def __init__(self, user: str, settings: Settings, to_share: "asyncio.Queue[UserRates]") -> None:
        self.spans_instances = self._is_queued = False
        self._user, self._settings, self._to_share = user, settings, to_share
        self._buckets: dict[str, _Bucket] = {}

    def allowance(self, machine: str, debts: Mapping[str, float]) -> "Allowance":
        rates = {
            "messages": self._settings.user_message_rate,
            "bytes": self._settings.user_byte_rate,
            f"messages:{machine}": self._settings.endpoint_message_rate,
            f"bytes:{machine}": self._settings.endpoint_byte_rate,
        }
        buckets = tuple(
            self._buckets.setdefault(name, _Bucket(rate)) for name, rate in rates.items()
        )
        self._adopt(debts)
        return Allowance(self, buckets)

    def charge(self, bucket: _Bucket, amount: float, now: float) -> None:
        cost = amount / bucket.rate
        bucket.paid_at = max(bucket.paid_at, now) + cost
        bucket.unshared += cost
        if not self.spans_instances:
            bucket.unshared = min(bucket.unshared, bucket.paid_at - now)
        matters = self.spans_instances or bucket.paid_at - now >= _LASTING_DEBT
        if matters and bucket.unshared >= _WORTH_SHARING and not self._is_queued:
            self._is_queued = True
            self._to_share.put_nowait(self)

    async def share(self, usage: Usage) -> None:
        self._is_queued = False
        costs = {name: bucket.unshared for name, bucket in self._buckets.items() if bucket.unshared}
        for name in costs:
            self._buckets[name].unshared = 0.0
        with suppress(StoreUnavailable):
            self._adopt(await usage.add(self._user, costs, _SHARE_INTERVAL))

    def _adopt(self, debts: Mapping[str, float]) -> None:
        now = monotonic()
        for name in debts.keys() & self._buckets.keys():
            bucket = self._buckets[name]
            bucket.paid_at = max(bucket.paid_at, now + debts[name] + bucket.unshared)


class Allowance:
    """One connection's use of four buckets: messages and bytes, for its user and its endpoint."""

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
        # A longer wait ends the run of refusals, so an endpoint that obeys it is never closed.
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
