"""Finds out which message the bridge refused, and keeps refused events until they are reported."""

from collections import OrderedDict
from collections.abc import Callable

from bridge.client.errors import NotDelivered
from bridge.protocol.frames import Problem

OnRefused = Callable[[NotDelivered], object]

# At the default rate this is over 30 s of sending, which is longer than a refusal usually takes.
REMEMBERED_MESSAGES = 16_384
ANY_TARGET = "*"


class SentMessages:
    """What to call if one of the latest messages is refused. The bridge names only its id."""

    def __init__(self) -> None:
        self.has_forgotten = False
        self._callbacks: OrderedDict[str, OnRefused | None] = OrderedDict()

    def __contains__(self, message_id: str) -> bool:
        return message_id.lower() in self._callbacks

    def add(self, message_id: str, on_refused: OnRefused | None) -> None:
        self._callbacks[key := message_id.lower()] = on_refused
        self._callbacks.move_to_end(key)
        if len(self._callbacks) > REMEMBERED_MESSAGES:
            self._callbacks.popitem(last=False)
            self.has_forgotten = True

    def callback(self, message_id: str) -> OnRefused | None:
        return self._callbacks.get(message_id.lower())


class UnreportedEvents:
    """For each target, the first refused event that the program has not heard of, and a count."""

    def __init__(self) -> None:
        self._by_target: dict[str, tuple[str, NotDelivered, int]] = {}

    def add(self, target: str, name: str, refusal: NotDelivered) -> None:
        name, first, count = self._by_target.get(target, (name, refusal, 0))
        self._by_target[target] = name, first, count + 1

    def raise_for(self, target: str) -> None:
        for key in target, ANY_TARGET:
            if key in self._by_target:
                raise self._take(key, "; the present event was not sent")

    def raise_any(self) -> None:
        if errors := [self._take(target, "") for target in list(self._by_target)]:
            for other in errors[1:]:
                errors[0].add_note(f"Also: {other}")
            raise errors[0]

    def _take(self, target: str, ending: str) -> NotDelivered:
        name, first, count = self._by_target.pop(target)
        others = f", as were {count - 1} more" if count > 1 else ""
        why = f"the earlier {name} was refused{others}: {first.message}{ending}"
        error = NotDelivered(Problem(first.code, why, first.retryable), first.message_id)
        error.retry_after = first.retry_after
        return error
