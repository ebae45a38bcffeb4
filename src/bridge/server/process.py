"""The process around an instance: its event loop, signals and limit on open files."""

import asyncio
import resource
import signal
from collections.abc import Callable, Coroutine
from contextlib import closing, suppress
from typing import Any

import uvloop

from bridge import logs
from bridge.http.transport.http_sockets import file_limit
from bridge.settings import Settings


def run_until_signalled(settings: Settings, main: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Run `main` on uvloop until SIGTERM, SIGINT, or a SIGHUP that is not ignored or handled."""
    stop_signals = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        stop_signals.append(signal.SIGHUP)

    async def run_main() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.create_task(main())
        loop.set_exception_handler(logs.log_loop_error)
        for number in stop_signals:
            loop.add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        with suppress(asyncio.CancelledError):
            await task

    with closing(logs.configure(settings.log_level)):
        uvloop.run(run_main())


def raise_file_limit() -> int:
    """Raise it to the hard limit. macOS reports that as unlimited, but refuses high values."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in hard, 1 << 20, 10_240:
        with suppress(ValueError, OSError):
            if soft < wanted < resource.RLIM_INFINITY % (1 << 64):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                break
    return file_limit()


def connections_allowed(files: int) -> int:
    """Some files stay free for the stores, REST, and sockets that have not upgraded yet."""
    return files - min(1024, files // 2)


def on_signal(number: signal.Signals, callback: Callable[[], None]) -> None:
    """The loop's `add_signal_handler` would make the signal fatal again when the loop closes."""
    loop = asyncio.get_running_loop()
    signal.signal(number, lambda *_: loop.is_closed() or loop.call_soon_threadsafe(callback))
