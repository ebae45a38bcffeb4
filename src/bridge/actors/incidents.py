"""One process's recent refusals and abnormal closes, for the operations page.

They are grouped by kind, so a flood of one kind takes one entry and hides no other.
"""

from collections import deque
from time import monotonic
from typing import Literal

from msgspec import Struct

from bridge.actors import close_reasons
from bridge.protocol.codes import CloseCode

RECENT_SECONDS = 15
KEPT_SECONDS = 3600
# Reasons are the bridge's own words, of which there are fewer than this.
MOST_KINDS = 100
ENDPOINTS_OF_A_KIND = 3

_GOING_AWAY, _NO_CODE = 1001, 1005
_NORMAL_CLOSES = (
    *(CloseCode.NORMAL, _GOING_AWAY, _NO_CODE, CloseCode.RESTARTING),
    *(CloseCode.REPLACED, CloseCode.REVOKED, CloseCode.SESSION_ENDED),
)

# The cause "link" is nobody's fault: a device slept, lost its network, or closed with its own code.
Cause = Literal["bridge", "client", "link"]
_CAUSES: dict[str, Cause] = {
    close_reasons.LOST[1]: "link",
    close_reasons.BY_ENDPOINT: "link",
    close_reasons.NO_PONG: "link",
    close_reasons.STALLED: "client",
    close_reasons.UNREAD_ERRORS: "client",
}
_OUR_CODES = 503, CloseCode.INTERNAL_ERROR, CloseCode.TRY_AGAIN_LATER


class Affected(Struct):
    user: str
    machine_id: str | None
    age: float


class Incident(Struct):
    event: str
    code: int | None
    reason: str
    cause: Cause
    count: int
    recent: int  # Within `RECENT_SECONDS`.
    age: float  # Of the latest.
    endpoints: list[Affected]  # The latest first.


class _Kind:
    def __init__(self) -> None:
        self.code: int | None = None
        self.count, self.at = 0, 0.0
        self.by_second: deque[list[int]] = deque(maxlen=RECENT_SECONDS)  # A second and its count.
        self.endpoints: dict[tuple[str, str], float] = {}


class Incidents:
    def __init__(self) -> None:
        self._kinds: dict[tuple[str, str], _Kind] = {}  # The latest last.

    def add(
        self, event: str, code: int | None, reason: str, user: str = "", machine: str = ""
    ) -> None:
        if event == "connection.closed" and code in _NORMAL_CLOSES:
            return
        # The code is no part of the key, since an endpoint may close with any of thousands.
        now, key = monotonic(), (event, reason)
        kind = self._kinds.pop(key, None)
        if kind is None or now - kind.at > KEPT_SECONDS:
            kind = _Kind()
        self._kinds[key] = kind
        if len(self._kinds) > MOST_KINDS:
            del self._kinds[next(iter(self._kinds))]
        kind.code, kind.at = code, now
        kind.count += 1
        if not kind.by_second or kind.by_second[-1][0] != int(now):
            kind.by_second.append([int(now), 0])
        kind.by_second[-1][1] += 1
        if user:
            kind.endpoints.pop((user, machine), None)
            kind.endpoints[user, machine] = now
            if len(kind.endpoints) > ENDPOINTS_OF_A_KIND:
                del kind.endpoints[next(iter(kind.endpoints))]

    def listed(self) -> list[Incident]:
        """The latest first."""
        now = monotonic()
        return [
            Incident(
                event=event,
                code=kind.code,
                reason=reason,
                cause=_cause(kind.code, reason),
                count=kind.count,
                recent=sum(count for at, count in kind.by_second if now - at < RECENT_SECONDS),
                age=round(now - kind.at, 1),
                endpoints=[
                    Affected(user, machine or None, round(now - at, 1))
                    for (user, machine), at in reversed(kind.endpoints.items())
                ],
            )
            for (event, reason), kind in reversed(self._kinds.items())
            if now - kind.at <= KEPT_SECONDS
        ]


def _cause(code: int | None, reason: str) -> Cause:
    return _CAUSES.get(reason) or ("bridge" if code is None or code in _OUR_CODES else "client")
