"""`Agent`: an endpoint that sends messages, runs handlers, and reconnects by itself."""

import asyncio
import inspect
import random
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from time import monotonic
from typing import NoReturn, Self, TypeVar

from bridge.client._internal.access import Access
from bridge.client._internal.codec import FAILURE_KEY, encode_hello, raise_if_failure
from bridge.client._internal.connection import Connection
from bridge.client._internal.exchange import Exchange
from bridge.client._internal.handlers import H, S
from bridge.client._internal.log import log, log_failure
from bridge.client._internal.wake import WakeWatch
from bridge.client._internal.websocket import open_websocket
from bridge.client.errors import NotDelivered, Stopped, Unreachable
from bridge.client.identity import installed_id, system_profile
from bridge.client.messages import Payload, Sendable, read_payload
from bridge.client.names import find_endpoint
from bridge.protocol.codes import ErrorCode
from bridge.protocol.frames import EndpointView, Limits, Snapshot
from bridge.protocol.rules import is_uuid

T = TypeVar("T")
Target = str | EndpointView
OnRefused = TypeVar("OnRefused", bound=Callable[[NotDelivered], object])

# This is longer than the bridge may take to answer a close.
CLOSE_TIMEOUT = 5.0
# The network takes a moment to return after sleep, so for this long the backoff does not grow.
WAKING_SECONDS = 10.0


class State(StrEnum):
    CONNECTING = "connecting"
    ONLINE = "online"
    RECONNECTING = "reconnecting"
    STOPPED = "stopped"


@dataclass(frozen=True)
class Backoff:
    """The seconds between attempts. They return to `first` after `reset_after` seconds online."""

    first: float = 0.5
    longest: float = 30.0
    reset_after: float = 60.0

    def delay(self, failures: int) -> float:
        """Even the longest delay is random, so that clients do not all reconnect together."""
        least = min(self.first * 2 ** min(failures, 64), self.longest / 2)
        return random.uniform(least, 2 * least)


def _is_unauthorized(reason: Stopped | Unreachable | None) -> bool:
    return isinstance(reason, Stopped) and reason.code == ErrorCode.UNAUTHORIZED


class Agent:
    """One endpoint, connected for as long as its `async with` block lasts.

    `app` names the installation: each name has its own machine id on this computer. Entering waits
    until the agent is online. With `fail_fast`, a failed first attempt raises `Unreachable`.
    """

    def __init__(
        self,
        app: str,
        *,
        url: str | None = None,
        cookie: str | None = None,
        ca_file: str | Path | None = None,
        device_name: str | None = None,
        client_version: str | None = None,
        machine_id: str | None = None,
        timeout: float = 30.0,
        timeouts: Mapping[str, float] | None = None,
        backoff: Backoff | None = None,
        fail_fast: bool = False,
    ) -> None:
        self._access = Access(url, cookie, ca_file)
        self.machine_id = (machine_id or installed_id(app)).lower()
        self.state = State.CONNECTING
        self.reason: Stopped | Unreachable | None = None  # Why the agent is not online.
        self.directory: tuple[EndpointView, ...] = ()  # It is up to date only while online.
        self.limits: Limits | None = None
        self.connections = 0  # How many times the agent has come online.

        self._hello = encode_hello(self.machine_id, system_profile(device_name, client_version))
        self._timeout, self._timeouts = timeout, dict(timeouts or {})
        self._backoff, self._fail_fast = backoff or Backoff(), fail_fast
        self._exchange = Exchange(self.machine_id)
        self._online_since = 0.0
        self._changed = asyncio.Event()  # Each change sets this event and replaces it.
        self._connector: asyncio.Task[None] | None = None
        self._close_timeout, self._is_close_confirmed = CLOSE_TIMEOUT, False

    # Sending. None of the program's messages is sent twice, or kept for a later connection.

    async def request(
        self,
        target: Target,
        method: str,
        payload: Sendable = None,
        *,
        timeout: float | None = None,
        message_id: str | None = None,
    ) -> Payload:
        """Return the response's payload. Raises `NotDelivered`, `OutcomeUnknown`, `RemoteError`."""
        raw = await self.request_raw(
            target, method, payload, timeout=timeout, message_id=message_id
        )
        return raise_if_failure(read_payload(raw))

    async def request_raw(
        self,
        target: Target,
        method: str,
        payload: Sendable = None,
        *,
        timeout: float | None = None,
        message_id: str | None = None,
    ) -> bytes:
        """Like `request`, but return the payload's JSON as the target wrote it."""
        machine_id, seconds = self._resolve(target), self._seconds(method, timeout)
        raw = await self._exchange.sender.request(machine_id, method, payload, message_id, seconds)
        if FAILURE_KEY.encode() in raw:  # Any other payload is returned without being decoded.
            raise_if_failure(read_payload(raw))
        return raw

    async def send(
        self,
        target: Target,
        method: str,
        payload: Sendable = None,
        *,
        message_id: str | None = None,
    ) -> str:
        """Write an event and return its id, or raise `NotDelivered`. Nothing confirms delivery.

        Without `on_refused`, it also raises if an earlier event to this target was refused.
        """
        return await self._exchange.send(self._resolve(target), method, payload, message_id)

    def stream(
        self, target: Target, method: str, payload: Sendable = None, *, timeout: float | None = None
    ) -> AsyncGenerator[Payload, None]:
        """Iterate over the items that the target yields. `timeout` is for opening the stream.

        Raises `NotDelivered`, `RemoteError` and `StreamBroken`. Leaving the loop stops the target.
        """
        machine_id, seconds = self._resolve(target), self._seconds(method, timeout)
        return self._exchange.streams.read(machine_id, method, payload, seconds, read_payload)

    def stream_raw(
        self, target: Target, method: str, payload: Sendable = None, *, timeout: float | None = None
    ) -> AsyncGenerator[bytes, None]:
        """Like `stream`, but give each item's JSON as the target wrote it."""
        machine_id, seconds = self._resolve(target), self._seconds(method, timeout)
        return self._exchange.streams.read(machine_id, method, payload, seconds, bytes)

    def _seconds(self, method: str, timeout: float | None) -> float:
        seconds = self._timeouts.get(method, self._timeout) if timeout is None else timeout
        if not seconds > 0:
            raise ValueError("a timeout must be above zero")
        return seconds

    def _resolve(self, target: Target) -> str:
        if isinstance(target, EndpointView):
            return target.machine_id
        return target.lower() if is_uuid(target) else self.find(target).machine_id

    # Receiving.

    def on_request(self, method: str) -> Callable[[H], H]:
        """Decorate the `async def` that answers this method's requests. `*` matches all others."""
        return self._exchange.handlers.decorator("request", method)

    def on_event(self, method: str) -> Callable[[H], H]:
        """Decorate the `async def` that gets this method's events. `*` matches all others."""
        return self._exchange.handlers.decorator("event", method)

    def on_stream(self, method: str) -> Callable[[S], S]:
        """Decorate the `async def` that yields this method's items. `*` matches all others."""
        return self._exchange.handlers.decorator("stream", method)

    def on_refused(self, callback: OnRefused) -> OnRefused:
        """Decorate a plain function to call when the bridge refuses an event or a response."""
        if inspect.iscoroutinefunction(callback):
            raise TypeError("on_refused takes a plain function, not an `async def`")
        self._exchange.on_refused = callback
        return callback

    # Watching the state and the directory.

    @property
    def discarded(self) -> Counter[str]:
        """How many frames were discarded, by reason."""
        return self._exchange.discarded.copy()

    def find(self, name: str) -> EndpointView:
        """Find an endpoint by machine id, id prefix or display name. Raises `UnknownTarget`."""
        return find_endpoint(self.directory, name)

    async def changes(self) -> AsyncIterator[State]:
        """Yield now, and whenever the state or the directory has changed. Raises `Stopped`."""
        while True:
            changed = self._next_change()
            yield self.state
            await changed.wait()

    async def wait_for(self, condition: Callable[[], T | None]) -> T:
        """Call `condition` now and after each change, until it is true. Raises `Stopped`."""
        while not (result := condition()):
            await self._next_change().wait()
        return result

    async def wait_online(self) -> None:
        await self.wait_for(lambda: self.state is State.ONLINE)

    async def serve_forever(self) -> NoReturn:
        """Wait until the agent stops, and raise the reason as `Stopped`."""
        while True:
            await self._next_change().wait()

    def _next_change(self) -> asyncio.Event:
        if self.state is State.STOPPED and self.reason:
            raise self.reason
        return self._changed

    def _announce_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    # Staying connected.

    async def __aenter__(self) -> Self:
        if self._connector:
            raise RuntimeError("an Agent can be entered only once")
        self._connector = asyncio.create_task(self._run())
        try:
            await self.wait_for(lambda: self.connections)
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            await self.close()
            self._exchange.unreported.raise_any()
        else:  # An error or Ctrl-C must not wait for a slow reader.
            await self._close(CLOSE_TIMEOUT, stream_patience=0)

    def set_cookie(self, cookie: str) -> None:
        """Use this login from the next connection on. Raises `Misconfigured`.

        An agent that stopped with `unauthorized` connects again if its block is still running,
        and can be entered again if it was entering that failed.
        """
        self._access.set_cookie(cookie)
        if not (self.state is State.STOPPED and _is_unauthorized(self.reason)):
            return
        reason = Unreachable("connecting with the new login")
        if not self._exchange.inbox.is_closed:
            self._go_offline_to_retry(reason)
            self._connector = asyncio.create_task(self._run())
        elif not self.connections:
            self._go_offline_to_retry(reason)
            self._connector, self._exchange.inbox.is_closed = None, False

    async def close(self, timeout: float = CLOSE_TIMEOUT) -> bool:
        """Close as leaving the block does, and wait up to `timeout` for the bridge to confirm.

        True means that it did, so `on_refused` has had every refusal on the last connection.
        Before that, streams whose handler has ended get up to `timeout` to deliver the rest.
        """
        return await self._close(timeout, stream_patience=timeout)

    async def _close(self, timeout: float, stream_patience: float) -> bool:
        if self._connector is None:
            raise RuntimeError("this Agent has not been entered")
        try:
            await self._exchange.stop_handlers(stream_patience)
        except asyncio.CancelledError:
            timeout = min(timeout, CLOSE_TIMEOUT)  # Ctrl-C must not wait out a long timeout.
            raise
        finally:
            if self.state is not State.STOPPED:
                self._close_timeout = timeout
                self._connector.cancel()
                self._go_offline(State.STOPPED, Stopped("closed", "the agent was closed"))
            try:
                await asyncio.wait([self._connector])
            except asyncio.CancelledError:
                # Abort the socket, whether or not the connection has begun to close it.
                self._close_timeout = 0
                self._connector.cancel()
                raise
        return self._is_close_confirmed

    async def _run(self) -> None:
        try:
            with WakeWatch() as wake:
                reason = await self._connect_until_stopped(wake)
        except Exception as error:
            log_failure("the connection", error)
            reason = Stopped("internal_error", f"the client failed with {type(error).__name__}")
        if self.state is not State.STOPPED:
            self._go_offline(State.STOPPED, reason)

    async def _connect_until_stopped(self, wake: WakeWatch) -> Stopped | Unreachable:
        failures = 0
        while True:
            began, login = monotonic(), self._access.headers
            reason = await self._connect_once(wake)
            if _is_unauthorized(reason) and login != self._access.headers:
                self._go_offline_to_retry(Unreachable("connecting with the new login"))
                continue
            if isinstance(reason, Stopped):
                return reason
            is_waking = monotonic() - wake.woke_at < WAKING_SECONDS
            has_slept = is_waking and wake.woke_at > began
            is_throttled = reason.code == ErrorCode.RATE_LIMITED
            if self._fail_fast and not (self.connections or is_throttled or has_slept):
                return reason
            uptime = monotonic() - self._online_since if self.state is State.ONLINE else 0
            if is_waking or uptime >= self._backoff.reset_after:
                failures = 0
            self._go_offline_to_retry(reason)
            delay = reason.retry_after + (0 if has_slept else self._backoff.delay(failures))
            log.warning("%s; trying again in %.1f s", reason.message, delay)
            failures += 1
            with suppress(TimeoutError):
                async with wake.timeout(delay):
                    await asyncio.Event().wait()

    async def _connect_once(self, wake: WakeWatch) -> Stopped | Unreachable:
        try:
            socket = await open_websocket(self._access, wake, has_been_online=self.connections > 0)
        except (Stopped, Unreachable) as reason:
            return reason
        connection = Connection(socket, self.machine_id, self._exchange, self._on_snapshot)
        try:
            return await connection.run(self._hello, wake)
        finally:
            self._is_close_confirmed = await connection.close(self._close_timeout)

    def _on_snapshot(self, snapshot: Snapshot, limits: Limits) -> None:
        if self.state is not State.ONLINE:
            self.state, self.reason, self.limits = State.ONLINE, None, limits
            self.connections += 1
            self._online_since = monotonic()
            self._exchange.go_online(limits)
        self._exchange.streams.on_directory(self.directory, snapshot.endpoints)
        self.directory = tuple(snapshot.endpoints)
        self._announce_change()

    def _go_offline_to_retry(self, reason: Unreachable) -> None:
        self._go_offline(State.RECONNECTING if self.connections else State.CONNECTING, reason)

    def _go_offline(self, state: State, reason: Stopped | Unreachable) -> None:
        self.state, self.reason = state, reason
        self._exchange.go_offline(reason.message, will_reconnect=state is not State.STOPPED)
        self._announce_change()
