"""What happened to each user's connections and messages, for whoever has to explain it later.

A record goes to the log, within a rate limit, and to any trace of that user. One about the end of a
connection, or a refused one, also goes to the user's history. None holds a payload or a cookie.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice

from bridge.actors.incidents import Incidents
from bridge.log_quota import LogQuota
from bridge.logs import log
from bridge.protocol.rules import unix_ms
from bridge.store.admin import HISTORY_RECORDS, MOST_TRACES, AdminStore, Record
from bridge.store.errors import StoreUnavailable

# In each window of the quota, for each event.
LOGGED_FOR_ALL, LOGGED_FOR_A_USER = 1000, 20
WRITE_SECONDS = 0.2
# A trace publishes at most this many records at a time, and counts the rest.
TRACE_BATCH = 100
HISTORY_BATCH = 500
# While Redis is away, the history of this many users waits in memory.
MOST_WAITING_USERS = 20_000


class _Trace:
    def __init__(self, user: str) -> None:
        self.user = user
        self.records: list[Record] = []
        self.skipped = 0


class Journal:
    def __init__(self, store: AdminStore | None, logs_every_message: bool) -> None:
        self.traced: set[str] = set()  # Users.
        self.incidents = Incidents()
        self.logs_every_message = logs_every_message
        self.place: Record = {}  # The instance and worker, which each stored record names.
        self._store = store
        self._quota = LogQuota(LOGGED_FOR_ALL, LOGGED_FOR_A_USER, _log_left_out)
        self._traces: dict[str, _Trace] = {}
        self._histories: dict[str, deque[Record]] = {}  # Not written yet.

    @property
    def is_written(self) -> bool:
        return not self._histories

    def opened(self, user: str, machine: str) -> None:
        if user in self.traced:
            self._trace(user, "connection.opened", 1, lambda _: {"machine_id": machine})

    def ended(self, event: str, user: str, machine: str, code: int, reason: str) -> None:
        """A connection has closed, or its upgrade or its hello was refused."""
        facts: Record = {"machine_id": machine or None, "code": code, "reason": reason}
        self.incidents.add(event, code, reason, user, machine)
        if self._quota.admit(event, user):
            log.info(event, user=user, **facts)
        if user in self.traced:
            self._trace(user, event, 1, lambda _: facts)
        if self._store and (user in self._histories or len(self._histories) < MOST_WAITING_USERS):
            history = self._histories.setdefault(user, deque(maxlen=HISTORY_RECORDS))
            history.append(self._record(event, facts))

    def messages(
        self, user: str, count: int, describe: Callable[[int], Record], has_failed: bool
    ) -> None:
        """`describe` is called only for those of the messages that are recorded."""
        if self.logs_every_message:
            for number in range(count):
                log.debug("message", user=user, **describe(number))
        elif has_failed:
            for number in range(self._quota.admit("message.undelivered", user, count)):
                log.info("message.undelivered", user=user, **describe(number))
        if user in self.traced:
            self._trace(user, "message", count, describe)

    def set_traces(self, users: Mapping[str, str]) -> list[str]:
        """Takes each wanted trace's user, by its id. Returns the ids that are now fed."""
        ids = sorted(users, key=lambda each: each not in self._traces)[:MOST_TRACES]
        self._traces = {each: self._traces.get(each) or _Trace(users[each]) for each in ids}
        self.traced.clear()
        self.traced.update(trace.user for trace in self._traces.values())
        return ids

    def close(self) -> None:
        self._quota.end_window()

    def _trace(self, user: str, event: str, count: int, describe: Callable[[int], Record]) -> None:
        for trace in self._traces.values():
            if trace.user == user:
                # Messages fill only part of a batch, so that a flood of them hides no close.
                room = TRACE_BATCH * (1 if event == "message" else 2) - len(trace.records)
                taken = max(0, min(count, room))
                trace.records += [self._record(event, describe(n)) for n in range(taken)]
                trace.skipped += count - taken

    def _record(self, event: str, facts: Record) -> Record:
        return {"at": unix_ms(), "event": event, **self.place, **facts}

    async def write_traces(self, store: AdminStore) -> None:
        while True:
            await asyncio.sleep(WRITE_SECONDS)
            for trace_id, trace in list(self._traces.items()):
                records, skipped = trace.records, trace.skipped
                trace.records, trace.skipped = [], 0
                summary = [self._record("skipped", {"count": skipped})] if skipped else []
                if records or summary:
                    trace.skipped += skipped + len(records)  # Until they are known to be sent.
                    with suppress(StoreUnavailable):
                        await store.publish_trace(trace_id, records + summary)
                        trace.skipped -= skipped + len(records)

    async def write_histories(self, store: AdminStore) -> None:
        waiting = self._histories
        while True:
            await asyncio.sleep(WRITE_SECONDS)
            while batch := {user: list(waiting[user]) for user in islice(waiting, HISTORY_BATCH)}:
                failed = set(await store.add_history(batch))
                for user, written in batch.items():
                    # Putting it back at the end gives the users of other partitions their turn.
                    left = [r for r in waiting.pop(user) if user in failed or r not in written]
                    if left:
                        waiting[user] = deque(left, HISTORY_RECORDS)
                if failed:
                    break


def _log_left_out(event: str, count: int) -> None:
    log.info("log.limited", of=event, count=count)
