"""The one place that counts and logs what became of each agent message."""

import time
from contextlib import suppress

from bridge import metrics
from bridge.actors.messages import Parcel
from bridge.logs import log
from bridge.protocol.envelope import read_envelope, readable_id, stamped_id
from bridge.protocol.frames import Rejected


class Outcomes:
    def __init__(self, is_verbose: bool) -> None:
        self._is_verbose = is_verbose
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
        if self._is_verbose:
            _log_messages(parcel, result)

    def record_forwarded(self, parcels: list[Parcel]) -> None:
        count = sum([len(parcel.frames) for parcel in parcels])
        self._counters["forwarded"][True].value += count
        metrics.publish_batch.observe(count)
        for parcel in parcels if self._is_verbose else ():
            _log_messages(parcel, "forwarded")

    def record_unrouted(self, user: str, source: str, frame: bytes, result: str) -> None:
        """For a frame that never became part of a parcel."""
        self._counters[result][False].value += 1
        if self._is_verbose:
            facts = {"message_id": readable_id(frame), "size": len(frame), "result": result}
            log.debug("message", user=user, source=source, **facts)


def _log_messages(parcel: Parcel, result: str) -> None:
    latency_ms = round((time.time() - parcel.routed_at) * 1000, 3)
    for frame in parcel.frames:
        details: dict[str, object] = {}
        # Nesting that just passed when it was stamped can be too deep from further down the stack.
        with suppress(Rejected):
            envelope = read_envelope(frame)
            details = {
                "type": envelope.type,
                "method": envelope.method,
                "size": len(envelope.payload),
            }
        log.debug(
            "message",
            user=parcel.user,
            source=parcel.source,
            target=parcel.target,
            message_id=stamped_id(frame),
            **details,
            result=result,
            latency_ms=latency_ms,
        )
