"""Finds and runs the handler of a message, and turns its exceptions into failure responses."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from bridge.client._internal.codec import STREAM_PREFIX, failure_payload
from bridge.client._internal.log import EXITS, log_failure
from bridge.client.errors import RemoteError
from bridge.client.messages import Message, Sendable
from bridge.protocol.rules import is_method

Handler = Callable[[Message], Awaitable[Sendable]]
StreamHandler = Callable[[Message], AsyncGenerator[Sendable, None]]
H = TypeVar("H", bound=Handler)
S = TypeVar("S", bound=Callable[[Message], AsyncIterator[Sendable]])

ANY_METHOD = "*"
UNKNOWN_METHOD = "unknown_method", "there is no such method"


class Handlers:
    def __init__(self) -> None:
        self._handlers: dict[tuple[str, str], Any] = {}  # By kind and method.

    def decorator(self, kind: str, method: str) -> Callable[[Any], Any]:
        """`kind` is `event`, `request` or `stream`."""
        if not isinstance(method, str) or not (method == ANY_METHOD or is_method(method)):
            raise ValueError("name a method that matches [a-z][a-z0-9._-]{0,127}, or *")
        if method.startswith(STREAM_PREFIX):
            raise ValueError(f"methods that begin {STREAM_PREFIX} are reserved for streams")

        def register(handler: Any) -> Any:
            if kind == "stream":
                if not inspect.isasyncgenfunction(handler):
                    raise TypeError(f"the handler of {method} must be an `async def` that yields")
            elif inspect.isasyncgenfunction(handler):
                raise TypeError(f"the handler of {method} yields, so register it with on_stream")
            elif not inspect.iscoroutinefunction(handler):  # It would block the connection.
                raise TypeError(f"the handler of {method} must be an `async def`")
            if (kind, method) in self._handlers:
                raise ValueError(f"{method} has a handler already")
            self._handlers[kind, method] = handler
            return handler

        return register

    def of_stream(self, method: str) -> StreamHandler | None:
        handler: StreamHandler | None = self._find("stream", method)
        return handler

    def _find(self, kind: str, method: str) -> Any:
        return self._handlers.get((kind, method)) or self._handlers.get((kind, ANY_METHOD))

    async def run(self, message: Message, is_closing: Callable[[], bool]) -> Sendable:
        """Return the payload to respond with. For an event, the result is not used."""
        handler: Handler | None = self._find(message.type, message.method)
        if handler is None:
            return failure_payload(*UNKNOWN_METHOD)
        try:
            return await handler(message)
        except EXITS:
            raise
        except BaseException as error:
            # The task's own `cancelling()` cannot tell who cancelled: a handler may cancel itself,
            # and on Python 3.11 a failed TaskGroup leaves the count raised.
            if isinstance(error, asyncio.CancelledError) and is_closing():
                raise
            failure = failure_of(message, error)
            return failure_payload(failure.code, failure.message)


def failure_of(message: Message, error: BaseException) -> RemoteError:
    """Return what to tell the peer of a handler's exception, and log one that was not meant."""
    if isinstance(error, RemoteError) and message.type == "request":
        return error
    log_failure(f"the handler of {message!r}", error)
    # The exception's text was not written for another device, so it is not sent.
    return RemoteError("handler_failed", "the handler failed; see the agent's log")
