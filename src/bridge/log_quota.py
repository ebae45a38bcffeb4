"""A rate limit for log records that clients can provoke."""

import asyncio
from collections import Counter
from collections.abc import Callable

WINDOW_SECONDS = 5.0


class LogQuota:
    """In each window it admits so many records of a kind, and so many of those for one user."""

    def __init__(self, per_kind: int, per_user: int, summarise: Callable[[str, int], None]) -> None:
        """At the end of a window, `summarise` gets each kind and the number that were left out."""
        self._per_kind, self._per_user, self._summarise = per_kind, per_user, summarise
        self._admitted: Counter[str | tuple[str, str]] = Counter()
        self._left_out: Counter[str] = Counter()

    def admit(self, kind: str, user: str = "", wanted: int = 1) -> int:
        """How many of the wanted records may be written."""
        admitted = self._admitted
        if not admitted:
            asyncio.get_running_loop().call_later(WINDOW_SECONDS, self.end_window)
        count = min(wanted, self._per_kind - admitted[kind], self._per_user - admitted[kind, user])
        if count:
            admitted[kind] += count
            admitted[kind, user] += count
        if count < wanted:
            self._left_out[kind] += wanted - count
        return count

    def end_window(self) -> None:
        for kind, count in self._left_out.items():
            self._summarise(kind, count)
        self._admitted.clear()
        self._left_out.clear()
