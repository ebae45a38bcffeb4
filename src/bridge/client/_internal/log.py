"""The library's log. It holds metadata only."""

import logging
import traceback
from collections import Counter

log = logging.getLogger("bridge.client")

LOGGED_MEMBERS = 5

# Whatever else a program's own code raises is logged. These ask Python to stop, so they pass.
EXITS = SystemExit, KeyboardInterrupt, GeneratorExit


def log_failure(what: str, error: BaseException) -> None:
    log.error("%s raised %s", what, _outline(error))


def _outline(error: BaseException) -> str:
    """An exception's type and path, and those of a group's members. Texts may quote a payload."""
    path = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    inner = (f"including {_outline(member)}" for member in members[:LOGGED_MEMBERS])
    return "\n".join([type(error).__name__, path, *inner])


def log_discard(counts: Counter[str], reason: str, what: object) -> None:
    """Count each one, and log the 1st, 2nd, 4th and so on, so that a flood cannot fill the log."""
    counts[reason] += 1
    if counts[reason].bit_count() == 1:
        log.warning("%s: %s (%d so far)", reason, what, counts[reason])
