"""Finds and runs the handler of a message, and turns its exceptions into failure responses."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import TypeVar

from bridge.client._internal.codec import failure_payload
from bridge.client._internal.log import EXITS, log_failure
from bridge.client.errors import RemoteError
from bridge.client.messages import Message, Sendable
from bridge.protocol.rules import is_method

Handler = Callable[[Message], Awaitable[Sendable]]
H = TypeVar("H", bound=Handler)

ANY_METHOD = "*"


class Handlers:
    def __init__(self) -> None:
        self._handlers: dict[tuple[str, str], Handler] = {}  # By message type and method.

    def decorator(self, kind: str, method: str) -> Callable[[H], H]:
        if not isinstance(method, str) or not (method == ANY_METHOD or is_method(method)):
            raise ValueError("name a method that matches [a-z][a-z0-9._-]{0,127}, or *")

        def register(handler: H) -> H:
            is_async = bool(inspect.iscoroutinefunction(handler))
            if not is_async:  # It would block the connection for as long as it ran.
                raise TypeError(f"the handler of {method} must be an `async def`")
            if (kind, method) in self._handlers:
                raise ValueError(f"{method} has a handler already")
            self._handlers[kind, method] = handler
            return handler

        return register

    async def run(self, message: Message, is_closing: Callable[[], bool]) -> Sendable:
        """Return the payload to respond with. For an event, the result is not used."""
        default = self._handlers.get((message.type, ANY_METHOD))
        handler = self._handlers.get((message.type, message.method), default)
        if handler is None:
            return failure_payload("unknown_method", "there is no such method")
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
                return failure_payload(error.code, error.message)
            log_failure(f"the handler of {message!r}", error)
            # The exception's text was not written for another device, so it is not sent.
            return failure_payload("handler_failed", "the handler failed; see the agent's log")
