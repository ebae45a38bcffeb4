"""Queues incoming messages for their handlers, in bounded memory.

Each message runs in its own task, so a handler that cancels its task affects no other message.
Each source has two queues: its events run one at a time, and its requests run concurrently.
A full queue refuses messages and never pauses reading, since a handler may be waiting for a
response that has not been read yet.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from bridge.client._internal.log import log_failure
from bridge.client.messages import Message

CONCURRENT_REQUESTS = 256
QUEUE_BYTES = 16 * 1024 * 1024
TOTAL_BYTES = 4 * QUEUE_BYTES
# A message counts as its payload plus this many bytes.
OVERHEAD_BYTES = 512


@dataclass
class _Queue:
    waiting: deque[Message] = field(default_factory=deque)
    running: int = 0
    size: int = 0  # The bytes of both the waiting and the running messages.


class Inbox:
    def __init__(self, handle: Callable[[Message], Coroutine[Any, Any, None]]) -> None:
        self._handle = handle
        self._queues: dict[tuple[str, str], _Queue] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self.is_closed = False

    def offer(self, message: Message) -> bool:
        """Return False if there is no room for the message, or the inbox is closed."""
        key, size = (message.source, message.type), _size(message)
        queue = self._queues.get(key) or _Queue()
        total = sum(each.size for each in self._queues.values())
        if self.is_closed or queue.size + size > QUEUE_BYTES or total + size > TOTAL_BYTES:
            return False
        self._queues[key] = queue
        queue.waiting.append(message)
        queue.size += size
        self._start_next(queue)
        return True

    async def close(self) -> None:
        """Cancel the handlers that run, and start no more."""
        if self.is_closed:
            return
        self.is_closed = True
        # A TaskGroup would also cancel and await the handler that is closing its own agent.
        others = self._tasks - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    def _start_next(self, queue: _Queue) -> None:
        if self.is_closed or not queue.waiting:
            return
        if queue.running < (CONCURRENT_REQUESTS if queue.waiting[0].type == "request" else 1):
            queue.running += 1
            message = queue.waiting.popleft()
            self._tasks.add(task := asyncio.create_task(self._handle(message)))
            task.add_done_callback(partial(self._finish, queue, message))

    def _finish(self, queue: _Queue, message: Message, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        # If nobody retrieved the exception, asyncio would log its text, which may quote a payload.
        if not task.cancelled() and (error := task.exception()):
            log_failure(f"the handler of {message!r}", error)
        queue.running -= 1
        queue.size -= _size(message)
        self._start_next(queue)
        if not queue.size:
            del self._queues[message.source, message.type]


def _size(message: Message) -> int:
    return len(message.raw) + OVERHEAD_BYTES
