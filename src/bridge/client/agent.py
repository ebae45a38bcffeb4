"""The endpoint that a program holds: its verbs, and the loop that keeps it connected."""

import asyncio
import inspect
import json
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import NoReturn, Self, TypeVar

import msgspec

from bridge.client._internal.access import Access
from bridge.client._internal.connection import Session
from bridge.client._internal.exchange import Exchange
from bridge.client._internal.handlers import H
from bridge.client._internal.log import log, log_failure
from bridge.client._internal.reconnect import Backoff, Ending
from bridge.client._internal.status import State, Status
from bridge.client._internal.wake import WakeWatch
from bridge.client._internal.websocket import open_link
from bridge.client.errors import Misconfigured, NotDelivered, Stopped, Unreachable
from bridge.client.identity import installed_id, system_profile
from bridge.client.messages import (
    FAILURE_KEY,
    Payload,
    Sendable,
    raise_any_failure,
    read_payload,
)
from bridge.client.names import find_endpoint
from bridge.protocol.codes import ErrorCode
from bridge.protocol.frames import EndpointView, Hello, Limits, Rejected
from bridge.protocol.hello import read_hello
from bridge.protocol.rules import PROTOCOL_VERSIONS, is_uuid

T = TypeVar("T")
Target = str | EndpointView
OnRefused = TypeVar("OnRefused", bound=Callable[[NotDelivered], object])

DEFAULT_TIMEOUT = 30.0
# Longer than the bridge gives itself to settle a closing connection's messages.
CLOSE_TIMEOUT = 5.0
# The network takes a moment to return after waking, so for this long the backoff does not grow.
WAKING_SECONDS = 10.0


class Agent:
    """One endpoint, connected for as long as its `async with` block lasts.

    `app` names the installation: each name has its own machine id on this computer. Entering waits
    until the agent is online; with `fail_fast`, a first attempt that fails raises `Unreachable`.
    """

    def __init__(
        self,
        app: str,
        *,
        url: str | None = None,
        cookie: str | None = None,
        ca_file: str | Path | None = None,
        device_name: str | None = None,
        machine_id: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        timeouts: Mapping[str, float] | None = None,
        backoff: Backoff | None = None,
        fail_fast: bool = False,
    ) -> None:
        self._access = Access(url, cookie, ca_file)
        self.machine_id = (machine_id or installed_id(app)).lower()
        self._hello = _write_hello(self.machine_id, device_name)
        self._timeout, self._timeouts = timeout, dict(timeouts or {})
        self._backoff, self._fail_fast = backoff or Backoff(), fail_fast
        self._status = Status()
        self._exchange = Exchange(self.machine_id, self._status)
        self._connector: asyncio.Task[None] | None = None
        self._close_timeout, self._is_settled = CLOSE_TIMEOUT, False

    # Sending. Nothing is ever sent twice, or kept for a later connection.

    async def request(
        self,
        target: Target,
        method: str,
        payload: Sendable = None,
        *,
        timeout: float | None = None,
        message_id: str | None = None,
    ) -> Payload:
        """The response's payload. Raises `NotDelivered`, `OutcomeUnknown` or `RemoteError`."""
        raw = await self._exchange.request(
            self._address(target), method, payload, message_id, self._patience(method, timeout)
        )
        return raise_any_failure(read_payload(raw))

    async def request_raw(
        self,
        target: Target,
        method: str,
        payload: Sendable = None,
        *,
        timeout: float | None = None,
        message_id: str | None = None,
    ) -> bytes:
        """Like `request`, but returns the payload's JSON as the target wrote it."""
        raw = await self._exchange.request(
            self._address(target), method, payload, message_id, self._patience(method, timeout)
        )
        if FAILURE_KEY.encode() in raw:
            raise_any_failure(read_payload(raw))
        return raw

    async def send(
        self,
        target: Target,
        method: str,
        payload: Sendable = None,
        *,
        message_id: str | None = None,
    ) -> str:
        """Write an event and return its id, or raise `NotDelivered`. Nothing confirms delivery."""
        return await self._exchange.send(self._address(target), method, payload, message_id)

    def _address(self, target: Target) -> str:
        if isinstance(target, EndpointView):
            return target.machine_id
        return target if is_uuid(target) else self.find(target).machine_id

    def _patience(self, method: str, timeout: float | None) -> float:
        seconds = self._timeouts.get(method, self._timeout) if timeout is None else timeout
        if not seconds > 0:
            raise ValueError("a timeout must be above zero")
        return seconds

    # Receiving.

    def on_request(self, method: str) -> Callable[[H], H]:
        """Decorates the `async def` that returns this method's responses. `*` takes all others."""
        return self._exchange.requests.registrar(method)

    def on_event(self, method: str) -> Callable[[H], H]:
        """Decorates the `async def` that gets this method's events. `*` takes all others."""
        return self._exchange.events.registrar(method)

    def on_refused(self, callback: OnRefused) -> OnRefused:
        """Decorates a plain function that hears of events and responses that the bridge refused."""
        if inspect.iscoroutinefunction(callback):
            raise TypeError("on_refused takes a plain function, not an `async def`")
        self._exchange.on_refused = callback
        return callback

    # Watching.

    @property
    def state(self) -> State:
        return self._status.state

    @property
    def reason(self) -> Ending | None:
        """Why the agent is not online."""
        return self._status.reason

    @property
    def directory(self) -> tuple[EndpointView, ...]:
        """The latest snapshot, this endpoint included. It is current only while online."""
        return self._status.directory

    @property
    def limits(self) -> Limits | None:
        return self._status.limits

    @property
    def connections(self) -> int:
        """How often the agent has come online. Between two connections, messages may be lost."""
        return self._status.connections

    @property
    def discarded(self) -> Counter[str]:
        """How many frames were given up, by reason."""
        return self._exchange.discarded.copy()

    def find(self, name: str) -> EndpointView:
        """By machine id, the start of one, or display name. Raises `UnknownTarget`."""
        return find_endpoint(self.directory, name)

    async def changes(self) -> AsyncIterator[State]:
        """Yields now, and whenever the state or the directory has changed. Raises `Stopped`."""
        while True:
            change = self._status.next_change
            self._status.raise_if_stopped()
            yield self.state
            await change.wait()

    async def wait_for(self, condition: Callable[[], T | None]) -> T:
        """The condition's first true result, tried now and after each change. Raises `Stopped`."""
        while not (result := condition()):
            self._status.raise_if_stopped()
            await self._status.next_change.wait()
        return result

    async def wait_online(self) -> None:
        await self.wait_for(lambda: self.state is State.ONLINE)

    async def serve_forever(self) -> NoReturn:
        """Let the handlers work until the agent stops, and raise the reason as `Stopped`."""
        while True:
            await self.wait_for(lambda: False)

    # Staying connected.

    async def __aenter__(self) -> Self:
        if self._connector:
            raise RuntimeError("an Agent can be entered only once")
        self._connector = asyncio.create_task(self._stay_connected())
        try:
            await self.wait_for(lambda: self.connections)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self, timeout: float = CLOSE_TIMEOUT) -> bool:
        """What leaving the block does. It waits up to `timeout` for the bridge's answer.

        True means that `on_refused` has heard of every refusal on the last connection.
        """
        if self._connector is None:
            raise RuntimeError("this Agent has not been entered")
        try:
            await asyncio.sleep(0)  # Lets the outbox write what was queued just now.
            await self._exchange.inbox.close()  # Early, so that a handler can still send.
        finally:
            if not self._status.is_stopped:
                self._close_timeout = timeout
                self._connector.cancel()
            self._stop(Stopped("closed", "the agent was closed"))
            try:
                await asyncio.wait([self._connector])
            finally:
                self._connector.cancel()  # If this wait is cancelled, the socket is aborted.
        return self._is_settled

    async def _stay_connected(self) -> None:
        try:
            with WakeWatch() as wake:
                ending = await self._connect_until_stopped(wake)
        except Exception as error:
            log_failure("the connection", error)
            ending = Stopped("internal_error", f"the client failed with {type(error).__name__}")
        self._stop(ending)

    async def _connect_until_stopped(self, wake: WakeWatch) -> Ending:
        status, failures = self._status, 0
        while True:
            began = monotonic()
            ending = await self._connect_once(wake)
            if isinstance(ending, Stopped):
                return ending
            is_waking = monotonic() - wake.woke_at < WAKING_SECONDS
            has_slept = is_waking and wake.woke_at > began
            is_throttled = ending.code == ErrorCode.RATE_LIMITED
            if self._fail_fast and not (self.connections or is_throttled or has_slept):
                return ending
            if is_waking or status.seconds_online >= self._backoff.reset_after:
                failures = 0
            status.go_offline(ending)
            delay = ending.retry_after + (0 if has_slept else self._backoff.delay(failures))
            log.warning("%s; trying again in %.1f s", ending.message, delay)
            failures += 1
            with suppress(TimeoutError):
                async with wake.timeout(delay):
                    await asyncio.Event().wait()

    async def _connect_once(self, wake: WakeWatch) -> Ending:
        try:
            link = await open_link(self._access, wake, has_been_online=self.connections > 0)
        except (Stopped, Unreachable) as ending:
            return ending
        session = Session(link, self._exchange.pacer, self.machine_id, self._exchange)
        try:
            return await session.run(self._hello, wake)
        finally:
            self._exchange.on_offline()
            self._is_settled = await session.close(self._close_timeout)

    def _stop(self, reason: Ending) -> None:
        self._status.go_offline(reason, is_final=True)
        self._exchange.on_offline()


def _write_hello(machine_id: str, device_name: str | None) -> bytes:
    """Checked here, where the mistake was made, by the bridge's own rules."""
    hello = Hello(list(PROTOCOL_VERSIONS), machine_id, system_profile(device_name))
    frame = json.dumps(msgspec.to_builtins(hello)).encode()
    try:
        read_hello(frame)
    except Rejected as rejected:
        raise Misconfigured(str(rejected)) from None
    return frame
