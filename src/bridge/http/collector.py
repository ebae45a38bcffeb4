"""Keeps the garbage collector's pauses short, however many connections there are.

A full collection walks every live object. So once one grows slow, its survivors are frozen, and
later ones pass over them. A frozen connection is still freed when it ends, by reference counts.
"""

import gc
from time import monotonic

YOUNG_OBJECTS = 5000
SLOW_SECONDS = 0.008
# A request that is in flight at a freeze leaves a little cyclic garbage. Thawing bounds it, at the
# price of one long pause in about a million connections.
FREEZES_PER_THAW = 1000


class _Freezer:
    def __init__(self) -> None:
        self._started = 0.0
        self._freezes = 0

    def __call__(self, phase: str, facts: dict[str, int]) -> None:
        if phase == "start":
            self._started = monotonic()
        elif facts["generation"] > 0 and monotonic() - self._started > SLOW_SECONDS:
            self._freezes += 1
            gc.freeze() if self._freezes % FREEZES_PER_THAW else gc.unfreeze()


def shorten_pauses() -> None:
    gc.collect()
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS, 1, 1)
    gc.callbacks.append(_Freezer())
