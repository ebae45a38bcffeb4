"""What a program can watch: the state of the connection, and the directory."""

import asyncio
from enum import StrEnum
from time import monotonic

from bridge.client._internal.reconnect import Ending
from bridge.client.errors import Stopped
from bridge.protocol.frames import EndpointView, Limits


class State(StrEnum):
    CONNECTING = "connecting"
    ONLINE = "online"
    RECONNECTING = "reconnecting"
    STOPPED = "stopped"


class Status:
    def __init__(self) -> None:
        self.state = State.CONNECTING
        self.reason: Ending | None = None
        self.directory: tuple[EndpointView, ...] = ()
        self.limits: Limits | None = None
        self.connections = 0
        self._online_since = 0.0
        self.next_change = asyncio.Event()  # Set once, and then replaced.

    @property
    def is_stopped(self) -> bool:
        return self.state is State.STOPPED

    @property
    def seconds_online(self) -> float:
        return monotonic() - self._online_since if self.state is State.ONLINE else 0.0

    def raise_if_stopped(self) -> None:
        if self.is_stopped and self.reason:
            raise self.reason

    def go_online(self, limits: Limits, endpoints: list[EndpointView]) -> None:
        self.state, self.reason, self.limits = State.ONLINE, None, limits
        self.connections += 1
        self._online_since = monotonic()
        self.show(endpoints)

    def show(self, endpoints: list[EndpointView]) -> None:
        self.directory = tuple(endpoints)
        self._announce()

    def go_offline(self, reason: Ending, is_final: bool = False) -> None:
        if self.is_stopped:
            return
        if is_final or isinstance(reason, Stopped):
            self.state = State.STOPPED
        elif self.connections:
            self.state = State.RECONNECTING
        self.reason = reason
        self._announce()

    def _announce(self) -> None:
        self.next_change.set()
        self.next_change = asyncio.Event()
