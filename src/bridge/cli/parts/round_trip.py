"""The work of `bridge probe`: two endpoints connect, and one answers the other's request."""

import asyncio
import hashlib
import random
from contextlib import suppress
from time import monotonic
from uuid import UUID, uuid4

import msgspec

from bridge.cli.shared.client_run import Deadline, explain_revoked
from bridge.client import (
    Agent,
    BridgeError,
    Message,
    Misconfigured,
    NotDelivered,
    OutcomeUnknown,
    Payload,
    Stopped,
    Unreachable,
)
from bridge.variables import BadVariable, read_variable

METHOD = "probe.echo"
# A request can fail because of a replacement just before the replaced socket is told of it.
REPLACEMENT_NOTICE_SECONDS = 0.5
CLOSE_SECONDS = 1.0


class Result(msgspec.Struct):
    """What `--json` prints."""

    ok: bool = False
    exit_code: int = 0
    code: str = "ok"
    message: str = ""
    connect_ms: float | None = None
    round_trip_ms: float | None = None
    attempts: int = 0


def machine_id(device_name: str) -> str:
    """Derive the id from the name. Changing how would give every monitor two more endpoints."""
    digest = hashlib.sha256(f"bridge probe {device_name}".encode()).digest()
    return str(UUID(bytes=digest[:16], version=4))


class Probe:
    def __init__(self, name: str, seconds: float) -> None:
        self.result = Result()
        self._name, self._deadline = name, Deadline(seconds)
        self._entered: list[Agent] = []
        self._request_id: str | None = None

    async def run(self) -> None:
        """Fill in `result`. Raises `BridgeError`."""
        try:
            await self._run_within_deadline()
        except BridgeError as error:
            self.result.code = error.code
            raise
        finally:
            await self._close()

    async def _run_within_deadline(self) -> None:
        replaced = Stopped(
            "replaced", "another probe is using these endpoints; give each monitor its own --name"
        )
        is_waiting_for_turn = False
        try:
            async with asyncio.timeout(self._deadline.remaining):
                # In a thread, since the cookie's file may be a pipe or on a disk that hangs.
                cookie = await asyncio.to_thread(read_variable, "BRIDGE_COOKIE")
                while not await self._attempt(cookie):
                    is_waiting_for_turn = True
                    await self._close()
                    # The pause is random, so that two probes do not keep replacing each other.
                    await asyncio.sleep(random.uniform(0.1, 0.5 * self.result.attempts))
                    is_waiting_for_turn = False
        except BadVariable as error:
            raise Misconfigured(str(error)) from None
        except TimeoutError:
            within = f"within {self._deadline.seconds:g} s"
            if is_waiting_for_turn:
                raise replaced from None
            if self._request_id:
                raise OutcomeUnknown(f"no response {within}", self._request_id) from None
            step = "connected" if self.result.connect_ms is None else "shown each other online"
            raise Unreachable(f"the two endpoints were not {step} {within}", "timeout") from None

    async def _attempt(self, cookie: str) -> bool:
        """Return False if another probe took over an endpoint, which is no fault of the bridge."""
        self.result.attempts += 1
        self.result.connect_ms = self._request_id = None
        responder, caller = (
            Agent(
                "bridge-probe",
                cookie=cookie,
                device_name=device_name,
                machine_id=machine_id(device_name),
                fail_fast=True,
            )
            for device_name in (f"{self._name} responder", f"{self._name} caller")
        )
        responder.on_request(METHOD)(_echo)
        try:
            began = monotonic()
            for agent in responder, caller:
                self._entered.append(agent)
                with explain_revoked(agent):
                    await agent.__aenter__()
            self.result.connect_ms = _milliseconds_since(began)
            await self._ask_unless_stopped(caller, responder)
        except Stopped as stopped:
            if stopped.code != "replaced":
                raise
            return False
        return True

    async def _ask_unless_stopped(self, caller: Agent, responder: Agent) -> None:
        asking = asyncio.create_task(self._ask(caller, responder.machine_id))
        stops = [asyncio.create_task(_wait_for_stop(agent)) for agent in (caller, responder)]
        tasks = [*stops, asking]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if asking.done() and not asking.exception():
                return
            if asking.done() and isinstance(asking.exception(), NotDelivered | OutcomeUnknown):
                notice = min(REPLACEMENT_NOTICE_SECONDS, self._deadline.remaining / 2)
                await asyncio.wait(stops, timeout=notice, return_when=asyncio.FIRST_COMPLETED)
            next(task for task in tasks if task.done()).result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _ask(self, caller: Agent, target: str) -> None:
        await caller.wait_for(
            lambda: any(view.machine_id == target and view.online for view in caller.directory)
        )
        self._request_id = str(uuid4())
        payload, began = {"nonce": str(uuid4())}, monotonic()
        answer = await caller.request(
            target, METHOD, payload, timeout=self._deadline.seconds, message_id=self._request_id
        )
        if answer != payload:
            raise BridgeError("wrong_response", "the response is not the payload that was sent")
        self.result.round_trip_ms = _milliseconds_since(began)

    async def _close(self) -> None:
        agents, self._entered = self._entered, []
        with suppress(TimeoutError):
            async with asyncio.timeout(min(CLOSE_SECONDS, self._deadline.remaining)):
                await asyncio.gather(*(agent.close() for agent in agents))


async def _echo(request: Message) -> Payload:
    return request.payload


async def _wait_for_stop(agent: Agent) -> None:
    with explain_revoked(agent):
        await agent.serve_forever()


def _milliseconds_since(began: float) -> float:
    return round((monotonic() - began) * 1000, 1)
