"""The library's log. It holds metadata only."""

import logging
import traceback
from collections import Counter

log = logging.getLogger("bridge.client")


def log_failure(what: str, error: BaseException) -> None:
    """An exception's type and path. Its text may quote a payload."""
    path = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    log.error("%s raised %s\n%s", what, type(error).__name__, path)


def log_discard(counts: Counter[str], reason: str, what: object) -> None:
    """Count each one, and log the 1st, 2nd, 4th and so on, so that a flood cannot fill the log."""
    counts[reason] += 1
    if counts[reason].bit_count() == 1:
        log.warning("%s: %s (%d so far)", reason, what, counts[reason])
