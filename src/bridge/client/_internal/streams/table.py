"""All of an agent's streams: opens them, and gives each incoming frame to the one that it names."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import TypeVar
from uuid import uuid4

import msgspec
from msgspec import Raw

from bridge.client._internal.codec import encode_message, failure_payload, write_payload
from bridge.client._internal.handlers import UNKNOWN_METHOD, Handlers
from bridge.client._internal.sender import Sender
from bridge.client._internal.streams.budget import Budget
from bridge.client._internal.streams.flush import SentEnds
from bridge.client._internal.streams.frames import (
    OPENED_KEY,
    STREAMS_PER_READER,
    Abort,
    Cancel,
    Credit,
    Data,
    End,
    Frame,
    Open,
    is_object,
    read_frame,
    read_raw,
    write_error,
)
from bridge.client._internal.streams.producer import Producer
from bridge.client._internal.streams.reader import FIRST_CREDIT, Reader
from bridge.client._internal.streams.side import Side
from bridge.client.errors import NotDelivered
from bridge.client.messages import Message, Sendable
from bridge.protocol.envelope import Envelope
from bridge.protocol.frames import EndpointView, Problem
from bridge.protocol.rules import is_method

T = TypeVar("T")
Key = tuple[str, str]  # The peer's machine id, and the stream's id.

PRODUCED_STREAMS = 256
# Answers that nobody waits for are dropped once this many frames are waiting to be sent.
ANSWER_BACKLOG = 4096

_FROM_PRODUCER = {shape.METHOD: shape for shape in (Data, End, Abort)}
_FROM_READER = {shape.METHOD: shape for shape in (Credit, Cancel)}


class Streams:
    def __init__(self, sender: Sender, handlers: Handlers) -> None:
        self.budget = Budget()
        self._sender, self._handlers = sender, handlers
        self._readers: dict[Key, Reader] = {}  # The least recently granted comes first.
        self._producers: dict[Key, Producer] = {}
        self._generators: set[asyncio.Task[None]] = set()  # With those that are still cleaning up.
        self._sent_ends = SentEnds(sender)
        self._is_grant_due = False

    async def read(
        self,
        peer: str,
        method: str,
        payload: Sendable,
        timeout: float,
        decode: Callable[[bytes], T],
    ) -> AsyncGenerator[T, None]:
        """After a `break`, asyncio closes the dropped generator, which cancels the stream."""
        stream_id = str(uuid4())
        ids = {"message_id": stream_id, "target": peer}
        # This refuses the same methods and payloads as a request does.
        encode_message(self._sender.frame_limit, payload, type="request", method=method, **ids)
        if len(self._readers) >= STREAMS_PER_READER:
            why = f"this agent is already reading {STREAMS_PER_READER} streams"
            raise NotDelivered(Problem("too_many_streams", why, True), stream_id)
        reader = Reader(self._sender, peer, stream_id, self._on_reader_change)
        self._readers[peer, stream_id] = reader
        try:
            reader.open(Open(stream_id, method, FIRST_CREDIT, write_payload(payload)), timeout)
            while items := await reader.next_items():
                for item in items:
                    yield decode(read_raw(item))
        finally:
            reader.cancel()

    def _on_reader_change(self, reader: Reader) -> None:
        if reader.is_over:
            self._readers.pop((reader.peer, reader.id), None)
        if not self._is_grant_due:  # Frames that arrive together get one grant.
            self._is_grant_due = True
            asyncio.get_running_loop().call_soon(self._grant)

    def _grant(self) -> None:
        self._is_grant_due = False
        for reader in self.budget.grant(list(self._readers.values()), monotonic()):
            if self._readers.pop(key := (reader.peer, reader.id), None):
                self._readers[key] = reader

    # Incoming frames. None of this waits, so no handler can delay it.

    def on_message(self, envelope: Envelope, is_closing: bool) -> None:
        peer, raw = envelope.source or "", bytes(envelope.payload)
        if envelope.type == "request":
            self._on_request(envelope, is_closing)
        elif shape := _FROM_PRODUCER.get(envelope.method or ""):
            self._on_event(self._readers, peer, raw, shape)
        elif shape_from_reader := _FROM_READER.get(envelope.method or ""):
            self._on_event(self._producers, peer, raw, shape_from_reader)

    def _on_event(
        self, sides: Mapping[Key, Side], peer: str, raw: bytes, shape: type[Frame]
    ) -> None:
        frame = read_frame(raw, shape) or read_frame(raw, Frame)
        if frame is None:
            return
        if side := sides.get((peer, frame.stream)):
            side.heard_at = monotonic()
        match side, frame:
            case Reader() as reader, Data() as data:
                spent = reader.spent
                reader.on_data(data)
                self.budget.record(reader.spent - spent, reader.heard_at)
            case Reader() as reader, End() as end:
                reader.on_end(end)
            case Reader() as reader, Abort() as abort:
                reader.on_abort(abort)
            case Producer() as producer, Credit(credit=credit):
                producer.on_credit(credit)
            case Producer() as producer, Cancel():
                producer.stop()
            case Side() as broken, _:
                broken.break_off("protocol_violation", "a frame is malformed")
            case None, Data():
                self._answer(peer, Cancel(frame.stream))
            case None, Credit():
                why = "it no longer has this stream, as after a reconnect or a restart"
                self._answer(peer, Abort(frame.stream, write_error("unknown_stream", why)))

    def _on_request(self, envelope: Envelope, is_closing: bool) -> None:
        request = Message(envelope)
        peer, opening = request.source, read_frame(request.raw, Open)
        if request.method != Open.METHOD:
            self._respond(request, failure_payload(*UNKNOWN_METHOD))
        elif opening is None or not _is_valid(opening) or (peer, opening.stream) in self._producers:
            why = "the request to open a stream is malformed, or its id is in use"
            self._respond(request, failure_payload("invalid_request", why))
        elif self._respond(request, {OPENED_KEY: opening.stream}):
            if is_closing:
                why = "the agent is closing; this stream did not run"
                self._decline((peer, opening.stream), "busy", why)
            else:
                inner = {"method": opening.method, "payload": Raw(read_raw(opening.payload))}
                self._produce(opening, Message(msgspec.structs.replace(envelope, **inner)))

    def _produce(self, opening: Open, request: Message) -> None:
        key = peer, _ = request.source, opening.stream
        handler = self._handlers.of_stream(request.method)
        if handler is None:
            self._decline(key, *UNKNOWN_METHOD)
        elif (
            max(len(self._producers), len(self._generators)) >= PRODUCED_STREAMS
            or sum(each.peer == peer for each in self._producers.values()) >= STREAMS_PER_READER
        ):
            self._decline(key, "busy", "too many streams are open; this one did not run")
        else:
            forget = partial(self._forget_producer, key)
            producer = self._producers[key] = Producer(self._sender, peer, opening, forget)
            self._generators.add(task := producer.start(handler, request))
            task.add_done_callback(self._generators.discard)

    def _decline(self, key: Key, code: str, message: str) -> None:
        peer, stream_id = key
        self._answer(peer, End(stream_id, 0, write_error(code, message)))
        self._sent_ends.record(peer)

    def _forget_producer(self, key: Key) -> None:
        if (producer := self._producers.pop(key)).has_sent_end:
            self._sent_ends.record(producer.peer)

    def _respond(self, request: Message, payload: Sendable) -> bool:
        return self._sender.outbox.offer(self._sender.response(request, payload), ANSWER_BACKLOG)

    def _answer(self, peer: str, frame: Frame) -> None:
        if self._sender.outbox.backlog < ANSWER_BACKLOG:
            with suppress(NotDelivered):
                self._sender.queue("event", peer, frame.METHOD, frame, lambda _: None)

    # What ends streams from outside.

    def on_directory(self, old: Iterable[EndpointView], new: Iterable[EndpointView]) -> None:
        """Test each stream whose peer's entry changed. The bridge refuses the frame if it has gone.

        The snapshot itself proves nothing, since it may be older than the stream.
        """
        before, after = ({view.machine_id: view for view in views} for views in (old, new))
        for side in self._sides():
            if after.get(side.peer) != before.get(side.peer):
                side.keep_alive()

    def break_all(self, code: str, message: str) -> None:
        for side in self._sides():
            side.break_off(code, message)

    async def close(self, patience: float) -> None:
        """Break every stream, but give those whose generator has ended time to deliver the rest."""
        why = "closed", "the agent was closed"
        finishing = [each for each in self._producers.values() if each.has_all_items]
        for side in self._sides():
            if side not in finishing:
                side.break_off(*why)
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                for producer in finishing:
                    await producer.stopped.wait()
                await self._sent_ends.flush()
        self.break_all(*why)
        await self._wait_for_generators()

    async def _wait_for_generators(self) -> None:
        """Wait until the generators of broken streams have run their `finally`."""
        others = self._generators - {asyncio.current_task()}
        self._generators.clear()  # Two that both close the agent must not wait for each other.
        await asyncio.gather(*others, return_exceptions=True)

    def _sides(self) -> list[Side]:
        return [*self._readers.values(), *self._producers.values()]


def _is_valid(opening: Open) -> bool:
    return bool(is_method(opening.method)) and is_object(opening.payload)
