"""The library's log, which never holds a payload or a cookie."""

import logging
import traceback

log = logging.getLogger("bridge.client")

MAX_GROUP_MEMBERS = 5

# These ask Python to stop, so they are raised again. A callback's other exceptions are logged.
EXITS = SystemExit, KeyboardInterrupt, GeneratorExit


def log_failure(what: str, error: BaseException) -> None:
    log.error("%s raised %s", what, _outline(error))


def _outline(error: BaseException) -> str:
    """Give the type and the traceback, but not the exception's text, which may quote a payload."""
    path = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    inner = (f"including {_outline(member)}" for member in members[:MAX_GROUP_MEMBERS])
    return "\n".join([type(error).__name__, path, *inner])
