"""Rate limits. The buckets are local, and instances share their usage through Redis afterwards.

A bucket holds a debt in seconds: at 500 messages a second, each message adds 2 ms, and time pays
the debt off. The bucket admits more while its debt is within the burst.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from math import inf
from time import monotonic

from bridge.protocol.rules import ABUSE_SECONDS, BURST_SECONDS, CALM_SECONDS
from bridge.settings import Settings
from bridge.store.errors import StoreUnavailable
from bridge.store.usage import Usage

CONNECT_BURST_SECONDS = 12.0

# A connection pays this far ahead, so that most messages cost it only two subtractions.
_PREPAID_SECONDS = 0.03
# Usage is shared once it adds up to this much, and only if other instances need to know: the user
# is connected there too, or has a lasting debt, which moving there would otherwise clear.
_WORTH_SHARING = 0.05
_LASTING_DEBT = 0.25
# Usage that is too slow to matter is never shared. On all of a user's instances together, it stays
# under this part of the rate.
_NEGLIGIBLE = 0.1
_SHARE_INTERVAL = 0.1
# A sender that we kept waiting gets that time added to its burst, up to this much. It is enough
# for TCP buffers that are full of small messages.
_LONGEST_DELAY = 180.0
# The addition lasts this long after the last delay, which is enough to read the backlog.
_CATCH_UP_SECONDS = 10.0
# An event loop that is later than this has kept every socket waiting.
_STALL_SECONDS = 0.2


class _Delay:
    """How long the instance has lately kept senders waiting. They may use that time's allowance."""

    __slots__ = ("_seconds", "_ended_at")

    def __init__(self) -> None:
        self._seconds, self._ended_at = 0.0, -inf

    def add(self, start: float, end: float) -> None:
        """Periods come in the order of their ends, and a user's sockets may overlap."""
        length = end - start
        # A resumed socket still waits for its turn, so a short gap before this period counts too.
        added = min(end - self._ended_at, 2 * length) if self.seconds(start) else length
        self._seconds = min(max(self.seconds(start) + added, length), _LONGEST_DELAY)
        self._ended_at = end

    def seconds(self, now: float) -> float:
        return self._seconds if now - self._ended_at < _CATCH_UP_SECONDS else 0.0


class _Bucket:
    __slots__ = ("rate", "is_for_user", "paid_at", "unshared", "unshared_since")

    def __init__(self, rate: float, is_for_user: bool) -> None:
        self.rate, self.is_for_user = rate, is_for_user
        self.paid_at = self.unshared = self.unshared_since = 0.0

    def wait_for(self, amount: float, now: float, delay: float) -> float:
        return max(-delay, self.paid_at - now) + amount / self.rate - BURST_SECONDS


class RateLimiter:
    """The rate limits of all users on this instance."""

    def __init__(self, settings: Settings, usage_of: Callable[[str], Usage]) -> None:
        self.settings, self._usage_of = settings, usage_of
        self._requests: dict[tuple[str, bool], float] = {}  # When REST requests are paid off.
        self._stalls, self._next_tick = _Delay(), inf
        self._users: dict[str, UserRates] = {}
        self.to_share: asyncio.Queue[UserRates] = asyncio.Queue()

    def of(self, user: str) -> "UserRates":
        if user not in self._users:
            self._users[user] = UserRates(user, self)
        return self._users[user]

    def forget(self, user: str) -> None:
        self._users.pop(user, None)

    def tick(self, now: float, next_due: float) -> None:
        """Call on a timer. It notices a stall of the process, and forgets paid-off requests."""
        if now - self._next_tick > _STALL_SECONDS:
            self._stalls.add(self._next_tick, now)
        self._next_tick = next_due
        self._requests = {key: at for key, at in self._requests.items() if at > now}

    def stalled_seconds(self, now: float) -> float:
        late = now - self._next_tick  # The sockets may be read before the timer has run.
        return self._stalls.seconds(now) + (late if late > _STALL_SECONDS else 0.0)

    def charge_request(self, user: str, is_refusal: bool = False) -> float:
        """Count a REST request, or separately a refusal. Returns the wait if over the rate."""
        now, cost, key = monotonic(), 1 / self.settings.user_request_rate, (user, is_refusal)
        paid_at = max(self._requests.get(key, now), now) + cost
        if (wait := paid_at - now - max(BURST_SECONDS, cost)) > 1e-6:
            return wait
        self._requests[key] = paid_at
        return 0.0

    async def charge_upgrade(self, user: str) -> tuple[float, dict[str, float]]:
        """Returns the seconds to wait if the upgrade is refused, and the user's debts."""
        cost = 1 / self.settings.user_connect_rate
        debts = await self._usage_of(user).add(user, {"connect": cost}, 0)
        wait = debts.pop("connect", 0) - max(CONNECT_BURST_SECONDS, cost) - 1e-3
        if wait > 0:
            await self._usage_of(user).add(user, {"connect": -cost}, 0)
        return max(0, wait), debts

    async def share_usage(self) -> None:
        while True:
            due = [await self.to_share.get()]
            due += [self.to_share.get_nowait() for _ in range(self.to_share.qsize())]
            await asyncio.gather(*(rates.share(self._usage_of) for rates in due))
            await asyncio.sleep(_SHARE_INTERVAL)


class UserRates:
    """The buckets of one user and their endpoints. They outlast connections."""

    __slots__ = (
        *("instances", "unread", "_user", "_limiter"),
        *("_buckets", "_is_queued", "_created_at"),
    )

    def __init__(self, user: str, limiter: RateLimiter) -> None:
        self.instances = 1  # That the user is connected to.
        self._is_queued = False
        self.unread: _Delay | None = None
        self._user, self._limiter, self._created_at = user, limiter, monotonic()
        self._buckets: dict[str, _Bucket] = {}

    def allowance(self, machine: str, debts: Mapping[str, float]) -> "Allowance":
        settings = self._limiter.settings

        def buckets(unit: str, user_rate: float, endpoint_rate: float) -> tuple[_Bucket, _Bucket]:
            return (
                self._buckets.setdefault(unit, _Bucket(user_rate, is_for_user=True)),
                self._buckets.setdefault(f"{unit}:{machine}", _Bucket(endpoint_rate, False)),
            )

        allowance = Allowance(
            self,
            buckets("messages", settings.user_message_rate, settings.endpoint_message_rate),
            buckets("bytes", settings.user_byte_rate, settings.endpoint_byte_rate),
        )
        self._adopt(debts)
        return allowance

    def delay(self, now: float) -> float:
        """What is read now may have been sent this long ago."""
        stalled = min(self._limiter.stalled_seconds(now), now - self._created_at)
        return stalled + (self.unread.seconds(now) if self.unread else 0)

    def charge(self, bucket: _Bucket, amount: float, now: float, delay: float) -> None:
        cost = amount / bucket.rate
        bucket.paid_at = max(bucket.paid_at, now - delay) + cost
        # An endpoint is on one instance at a time, so only a user's buckets are used elsewhere.
        is_used_elsewhere = self.instances > 1 and bucket.is_for_user
        negligible = (now - bucket.unshared_since) * _NEGLIGIBLE / self.instances
        if not bucket.unshared or (is_used_elsewhere and bucket.unshared < negligible):
            bucket.unshared, bucket.unshared_since = 0.0, now
        bucket.unshared += cost
        if not is_used_elsewhere:
            bucket.unshared = max(0.0, min(bucket.unshared, bucket.paid_at - now))
        matters = is_used_elsewhere or bucket.paid_at - now >= _LASTING_DEBT
        if matters and bucket.unshared >= _WORTH_SHARING and not self._is_queued:
            self._is_queued = True
            self._limiter.to_share.put_nowait(self)

    async def share(self, usage_of: Callable[[str], Usage]) -> None:
        self._is_queued = False
        costs = {name: bucket.unshared for name, bucket in self._buckets.items() if bucket.unshared}
        for name in costs:
            self._buckets[name].unshared = 0.0
        with suppress(StoreUnavailable):
            age = _SHARE_INTERVAL + self.delay(monotonic())
            self._adopt(await usage_of(self._user).add(self._user, costs, age))

    def _adopt(self, debts: Mapping[str, float]) -> None:
        now = monotonic()
        for name in debts.keys() & self._buckets.keys():
            bucket = self._buckets[name]
            bucket.paid_at = max(bucket.paid_at, now + debts[name] + bucket.unshared)


class Allowance:
    """One connection's use of four buckets: messages and bytes, for its user and its endpoint."""

    __slots__ = (
        *("_messages", "_bytes", "_rates", "_message_buckets", "_byte_buckets"),
        *("_messages_in_advance", "_bytes_in_advance", "_over_since", "_refused_at"),
    )

    def __init__(
        self,
        rates: UserRates,
        message_buckets: tuple[_Bucket, _Bucket],
        byte_buckets: tuple[_Bucket, _Bucket],
    ) -> None:
        self._messages = self._bytes = 0  # Paid for, and not used yet.
        self._rates = rates
        self._message_buckets, self._byte_buckets = message_buckets, byte_buckets
        self._messages_in_advance, self._bytes_in_advance = (
            int(min(bucket.rate for bucket in buckets) * _PREPAID_SECONDS)
            for buckets in (message_buckets, byte_buckets)
        )
        self._over_since = self._refused_at = 0.0

    def take(self, messages: int, size: int) -> float:
        """Spend all of it and return 0, or spend nothing and return the seconds to wait."""
        if messages > self._messages or size > self._bytes:
            needs = max(0, messages - self._messages), max(0, size - self._bytes)
            if wait := self._top_up(*needs, is_single=messages == 1):
                return wait
        self._messages -= messages
        self._bytes -= size
        return 0.0

    def note_unread(self, start: float, end: float) -> None:
        """The instance did not read this socket, so its backlog will arrive faster than sent."""
        self._rates.unread = self._rates.unread or _Delay()
        self._rates.unread.add(start, end)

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

    def _top_up(self, messages: int, size: int, is_single: bool) -> float:
        """Pay for this much, and for some more in advance if the buckets have room."""
        more_messages = messages and messages + self._messages_in_advance
        more_bytes = size and size + self._bytes_in_advance
        # `_pay` returns 0 once it has paid, so the second call is made only if the first fails.
        return self._pay(more_messages, more_bytes, False) and self._pay(messages, size, is_single)

    def _pay(self, messages: int, size: int, is_single: bool) -> float:
        now = monotonic()
        delay, longest = self._rates.delay(now), 0.0
        charges = [(bucket, messages) for bucket in self._message_buckets] if messages else []
        if size:
            charges += [(bucket, size) for bucket in self._byte_buckets]
        for bucket, amount in charges:
            if (wait := bucket.wait_for(amount, now, delay)) > 0:
                # A frame larger than a whole burst passes once its bucket is clear.
                longest = max(longest, min(wait, bucket.paid_at - now) if is_single else wait)
        if longest:
            return longest
        for bucket, amount in charges:
            self._rates.charge(bucket, amount, now, delay)
        self._messages += messages
        self._bytes += size
        return 0.0
