"""Logging that never blocks the event loop and never shows a payload or a cookie."""

import asyncio
import fcntl
import logging
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, cast

import structlog
from structlog.typing import EventDict, FilteringBoundLogger

from bridge import metrics

# Audit records get twice the room, so that a flood of other records cannot push them out.
BACKLOG_RECORDS = 20_000

_redirected: ContextVar[FilteringBoundLogger] = ContextVar("redirected")


class _Redirectable:
    """A logger that gives way to the one set by `redirect`."""

    def __init__(self, usual: FilteringBoundLogger) -> None:
        self._usual = usual

    def __getattr__(self, name: str) -> Any:
        return getattr(_redirected.get(self._usual), name)


_UNFILTERED = structlog.make_filtering_bound_logger(logging.NOTSET)
log = cast(FilteringBoundLogger, _Redirectable(structlog.get_logger()))
_audit_log = _Redirectable(structlog.wrap_logger(None, wrapper_class=_UNFILTERED))
_lock_file: int | None = None
_process_facts: dict[str, object] = {}


def redirect(logger: logging.Logger) -> None:
    """Send the records of this task, and of all that it starts, to a standard logger.

    Unlike `configure` this changes nothing global, so it suits a bridge inside another program.
    """
    render = structlog.processors.KeyValueRenderer(key_order=["event"])
    _redirected.set(structlog.wrap_logger(logger, [render], _UNFILTERED))


def share_output(lock_file: int, **facts: object) -> None:
    """Take turns with the other processes that have this file, and add `facts` to each record."""
    global _lock_file
    _lock_file = lock_file
    _process_facts.update(facts)


@contextmanager
def _turn_to_write() -> Iterator[None]:
    """A pipe would mix long writes of several processes. The lock ends with its holder."""
    if (file := _lock_file) is None:
        yield
        return
    fcntl.lockf(file, fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.lockf(file, fcntl.LOCK_UN)


def audit(event: str, **facts: object) -> None:
    """Write a security record, whatever the log level."""
    _audit_log.info(event, security_audit=True, **facts)


def log_crash(event: str, error: BaseException, **facts: object) -> None:
    """Log an exception's type and stack. Its text and locals may hold a payload or a cookie."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    frames = traceback.walk_tb(error.__traceback__)
    trace = [f"{frame.f_code.co_filename}:{line} {frame.f_code.co_name}" for frame, line in frames]
    log.error(event, exception=type(error).__name__, trace=trace, **facts)


def log_loop_error(_loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # Network and TLS errors are left out, since any peer could fill the log with them.
    if not isinstance(error := context.get("exception"), OSError):
        log_crash("loop.error", error if isinstance(error, BaseException) else RuntimeError())


class Writer:
    """Writes lines to standard error from a thread, and drops them when nobody reads."""

    def __init__(self) -> None:
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._write_lines, name="log", daemon=True)
        self._thread.start()

    def put(self, line: str, is_audit: bool) -> None:
        if self._lines.qsize() < BACKLOG_RECORDS * (2 if is_audit else 1):
            self._lines.put(line)
        else:
            metrics.logs_dropped.value += 1

    debug = info = warning = error = put  # structlog calls the method of the record's level.

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join(timeout=0.5)

    def _write_lines(self) -> None:
        while True:
            lines = [self._lines.get()]
            lines += [self._lines.get() for _ in range(self._lines.qsize())]
            data = "".join(f"{line}\n" for line in lines if line).encode(errors="backslashreplace")
            # A blocked write to `sys.stderr` would hold its lock, and the process could not exit.
            with suppress(OSError), _turn_to_write():
                while data:
                    data = data[os.write(2, data) :]
            if None in lines:
                return
            time.sleep(0.005)  # Waking for every record would keep taking the GIL from the loop.


class _LibraryRecords(logging.Handler):
    """Passes on libraries' warnings without their arguments, which may quote a request."""

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if isinstance(error, asyncio.CancelledError):
            return  # uvicorn reports each request that is still running when the process stops.
        if error:
            log_crash("library.error", error, library=record.name)
        else:
            place = f"{record.module}:{record.lineno}"
            log.warning("library.warning", library=record.name, at=place)


def configure(level: str) -> Writer:
    """Log JSON lines to standard error, or readable ones if that is a terminal."""
    writer = Writer()
    render: structlog.typing.Processor = (
        structlog.dev.ConsoleRenderer(colors=not os.environ.get("NO_COLOR"), sort_keys=False)
        if sys.stderr.isatty()
        else structlog.processors.JSONRenderer()
    )

    def to_writer(logger: Any, method: str, record: EventDict) -> tuple[Any, ...]:
        is_audit = "security_audit" in record
        return (render(logger, method, {**record, **_process_facts}), is_audit), {}

    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            to_writer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: writer,
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_LibraryRecords()], force=True)
    # uvicorn warns of each malformed request, which would let anyone fill the log.
    logging.getLogger("uvicorn").setLevel(logging.ERROR)
    return writer
