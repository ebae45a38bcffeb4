"""Handlers by method name, and what becomes of their failures."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import TypeVar

from bridge.client._internal.log import EXITS, log_failure
from bridge.client.errors import RemoteError
from bridge.client.messages import Message, Sendable, write_failure
from bridge.protocol.rules import is_method

Handler = Callable[[Message], Awaitable[Sendable]]
H = TypeVar("H", bound=Handler)

ANY_METHOD = "*"

BUSY = write_failure(RemoteError("busy", "too many requests are waiting; this one did not run"))
_UNKNOWN_METHOD = write_failure(RemoteError("unknown_method", "there is no such method"))
# Not the exception's text, which was never meant for another device.
_FAILED = write_failure(RemoteError("handler_failed", "the handler failed; see the agent's log"))


class Handlers:
    def __init__(self) -> None:
        self._by_method: dict[str, Handler] = {}

    def registrar(self, method: str) -> Callable[[H], H]:
        if not isinstance(method, str) or not (method == ANY_METHOD or is_method(method)):
            raise ValueError("name a method that matches [a-z][a-z0-9._-]{0,127}, or *")

        def register(handler: H) -> H:
            is_async = bool(inspect.iscoroutinefunction(handler))
            if not is_async:  # It would hold up the connection for as long as it ran.
                raise TypeError(f"the handler of {method} must be an `async def`")
            if method in self._by_method:
                raise ValueError(f"{method} has a handler already")
            self._by_method[method] = handler
            return handler

        return register

    async def run(self, message: Message, is_closing: Callable[[], bool]) -> Sendable:
        """What to answer, if this is a request."""
        handler = self._by_method.get(message.method) or self._by_method.get(ANY_METHOD)
        if handler is None:
            return _UNKNOWN_METHOD
        try:
            return await handler(message)
        except EXITS:
            raise
        except BaseException as error:
            # The task's own `cancelling()` cannot tell who cancelled: a handler may cancel itself,
            # and on Python 3.11 a failed TaskGroup leaves the count raised.
            if isinstance(error, asyncio.CancelledError) and is_closing():
                raise
            if isinstance(error, RemoteError) and message.type == "request":
                return write_failure(error)
            log_failure(f"the handler of {message!r}", error)
            return _FAILED
