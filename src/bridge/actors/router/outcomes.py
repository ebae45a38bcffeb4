"""The one place that counts and reports what became of each agent message."""

import time
from contextlib import suppress
from functools import partial

from bridge import metrics
from bridge.actors.journal import Journal
from bridge.actors.messages import Parcel
from bridge.protocol.envelope import read_envelope, readable_id, stamped_id
from bridge.protocol.frames import Rejected
from bridge.store.admin import Record

_SUCCESSES = "delivered", "forwarded"


class Outcomes:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._traced = journal, journal.traced
        self._is_verbose = journal.logs_every_message
        self._until_sample = 1
        self._counters = {
            result: (metrics.messages.of(result, "local"), metrics.messages.of(result, "remote"))
            for result, _ in metrics.messages.series
        }

    def record(self, parcel: Parcel, result: str, was_queued: bool = False) -> None:
        self._counters[result][parcel.target_generation > 0].value += len(parcel.frames)
        # Time in a send queue depends on the target's link, and so is no part of routing latency.
        if result == "delivered" and not was_queued:
            self._until_sample -= 1
            if not self._until_sample:
                self._until_sample = metrics.SAMPLE_EVERY
                latency = metrics.routing_latency.of("remote" if parcel.origin else "local")
                latency.observe(max(0.0, time.time() - parcel.routed_at))
        if result != "delivered" or self._is_verbose or parcel.user in self._traced:
            self._tell_journal(parcel, result)

    def record_forwarded(self, parcels: list[Parcel]) -> None:
        count = sum([len(parcel.frames) for parcel in parcels])
        self._counters["forwarded"][True].value += count
        metrics.publish_batch.observe(count)
        for parcel in parcels if self._is_verbose or self._traced else ():
            if self._is_verbose or parcel.user in self._traced:
                self._tell_journal(parcel, "forwarded")

    def record_unrouted(
        self, user: str, source: str, frame: bytes, result: str, reason: str | None = None
    ) -> None:
        """For a frame that never became part of a parcel."""
        self._counters[result][False].value += 1

        def describe(_: int) -> Record:
            facts = {"message_id": readable_id(frame), "size": len(frame), "result": result}
            return {"source": source, **facts, "reason": reason}

        self._journal.messages(user, 1, describe, has_failed=True)

    def _tell_journal(self, parcel: Parcel, result: str) -> None:
        describe, has_failed = partial(_describe, parcel, result), result not in _SUCCESSES
        self._journal.messages(parcel.user, len(parcel.frames), describe, has_failed)


def _describe(parcel: Parcel, result: str, number: int) -> Record:
    frame = parcel.frames[number]
    facts: Record = {"source": parcel.source, "target": parcel.target}
    facts["message_id"] = stamped_id(frame)
    # Nesting that just passed when it was stamped can be too deep from further down the stack.
    with suppress(Rejected):
        envelope = read_envelope(frame)
        facts |= {"type": envelope.type, "method": envelope.method, "reply_to": envelope.reply_to}
        facts["size"] = len(envelope.payload)
    latency_ms = round((time.time() - parcel.routed_at) * 1000, 3)
    return facts | {"result": result, "latency_ms": latency_ms}
