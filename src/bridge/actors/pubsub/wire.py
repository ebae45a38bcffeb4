"""The format between instances: MessagePack arrays, published on the receiver's channel.

To keep upgrades rolling, only add: fields with defaults at the end of a record, or new tags. A
release counts what it does not understand and skips it, and refuses such an item in a batch.
"""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw, Struct

from bridge import metrics
from bridge.actors.messages import Parcel
from bridge.protocol.frames import Problem

VERSION = 1


class Probe(Struct, array_like=True, tag=1, gc=False):
    """An instance sends this to itself. Its return proves that nothing before it was missed."""

    sent_at: float


class Sync(Struct, array_like=True, tag=2, gc=False):
    """Asks for a `Report`. With a new epoch, it also ends the old one for good."""

    epoch: int
    settled: int  # The sender has applied the reports up to this parcel number.
    wants: int  # Bytes that wait for credit.
    published: int  # The number of the last parcel sent.


class Batch(Struct, array_like=True, tag=3, gc=False):
    """Parcels with consecutive numbers. It is accepted only if it follows the last one exactly."""

    epoch: int
    settled: int
    wants: int
    first: int
    size: int  # The credit that it uses.
    parcels: list[Parcel | None]  # None stands for an item that this release cannot read.


class Refusal(Struct, array_like=True, gc=False):
    number: int
    count: int  # So many frames at the end of that parcel were refused; 0 means all of them.
    problem: Problem


class Report(Struct, array_like=True, tag=4, gc=False):
    """Each report repeats all that the sender has not confirmed, so any may be lost."""

    epoch: int
    settled: int  # Parcels up to this number were delivered, apart from `refusals`.
    refusals: list[Refusal]
    credit: int  # Bytes that may be published beyond `settled`.
    has_gap: bool
    unknown_up_to: int  # The receiver has no record of the parcels up to this number.


class Barrier(Struct, array_like=True, tag=5, gc=False):
    """Asks an instance to say when it has acted on every lease change published before this."""

    token: int


class BarrierAck(Struct, array_like=True, tag=6, gc=False):
    token: int


Record = Probe | Sync | Batch | Report | Barrier | BarrierAck

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[int, str, list[Record]]).decode
_UNREADABLE = (ValueError, RecursionError)


def encode(origin: str, records: list[Record]) -> bytes:
    return _encode((VERSION, origin, records))


def decode(data: bytes) -> tuple[str, list[Record]]:
    """The sender's name, and the records that this release understands."""
    with suppress(*_UNREADABLE):
        version, origin, records = _decode(data)
        if version == VERSION:
            return origin, records
    match _read(data, tuple[int, str, list[Raw]]):
        case version, origin, raw_records if version == VERSION:
            return origin, [record for raw in raw_records if (record := _read_record(raw))]
    metrics.bus_unreadable.value += 1
    return "", []


def _read_record(raw: Raw) -> Record | None:
    record: Record | None = _read(raw, Record)
    if record is None:
        metrics.bus_unreadable.value += 1
        # A batch must still be accepted, so that its unreadable items can be refused.
        match _read(raw, list[Raw]):
            case [tag, *fields] if _read(tag, int) == Batch.__struct_config__.tag:
                head, items = fields[:5], _read(fields[5], list[Raw]) if fields[5:] else None
                if items is not None and (record := _read(_encode([tag, *head, []]), Batch)):
                    record.parcels = [_read(item, Parcel) for item in items]
    return record


def _read(data: bytes | Raw, shape: Any) -> Any:
    with suppress(*_UNREADABLE):
        return msgspec.msgpack.decode(data, type=shape)
    return None
