"""The parked events of a projection, as an immutable value, and the limits on them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pydantic_core import to_json

from natsoc._format.checkpoints import ParkedEvents
from natsoc._format.tenants import own_id, tenant_of

AggregateKey = tuple[str, str]
"""A store's name, and a full id in it."""

_ERROR_BYTES = 300
_AGGREGATE_BYTES = _ERROR_BYTES + 125
_SEQUENCE_BYTES = 23
"""What each parked event adds to the checkpoint: its sequence and its short id."""


class ParkingLimits(NamedTuple):
    size: int
    """In bytes. The list is part of the checkpoint, which has to fit into one message."""
    aggregates: int = 1000
    events: int = 10_000


class Reason(NamedTuple):
    """Why an event is parked. The fields are empty if it only waits behind another event."""

    error: str = ""
    attempts: int = 0
    crashes: int = 0


@dataclass(frozen=True, slots=True)
class Parking:
    """All that is parked. Each change returns a new value, so a change can be tried out."""

    by_aggregate: Mapping[AggregateKey, ParkedEvents] = field(default_factory=dict)
    count: int = 0
    """How many events are parked."""
    _size: int = 0
    """The bytes that the aggregates may take in the checkpoint, without their sequences."""

    @classmethod
    def of(cls, stored: Iterable[ParkedEvents]) -> "Parking":
        parking = cls()
        for each in stored:
            parking = parking._put(each.aggregate, each)
        return parking

    def fits(self, limits: ParkingLimits) -> bool:
        return (
            len(self.by_aggregate) <= limits.aggregates
            and self.count <= limits.events
            and self._size + self.count * _SEQUENCE_BYTES <= limits.size
        )

    def holder_of(self, sequence: int) -> AggregateKey | None:
        holders = (key for key, each in self.by_aggregate.items() if sequence in each.sequences)
        return next(holders, None)

    def add(self, key: AggregateKey, sequence: int, reason: Reason, time: int) -> "Parking":
        if old := self.by_aggregate.get(key):
            return self._put(key, replace(old, sequences=(*old.sequences, sequence)))
        error = _shorten(reason.error)
        store, id = key
        new = ParkedEvents(
            store,
            own_id(id),
            (sequence,),
            error,
            reason.attempts,
            time,
            reason.crashes,
            tenant_of(id),
        )
        return self._put(key, new)

    def remove(self, key: AggregateKey, sequence: int) -> "Parking":
        old = self.by_aggregate[key]
        at = old.sequences.index(sequence)
        new = replace(old, sequences=old.sequences[:at] + old.sequences[at + 1 :])
        if at == 0:
            new = replace(new, error="", attempts=0, crashes=0)
        return self._put(key, new if new.sequences else None)

    def with_reason(self, key: AggregateKey, reason: Reason) -> "Parking":
        shortened = reason._replace(error=_shorten(reason.error))
        return self._put(key, replace(self.by_aggregate[key], **shortened._asdict()))

    def _put(self, key: AggregateKey, new: ParkedEvents | None) -> "Parking":
        entries = dict(self.by_aggregate)
        count = self.count
        if old := entries.get(key):
            count -= len(old.sequences)
        if new:
            entries[key] = new
            count += len(new.sequences)
        else:
            del entries[key]
        added = len(entries) - len(self.by_aggregate)
        return Parking(entries, count, self._size + added * _size_of(key))


def _size_of(key: AggregateKey) -> int:
    store, id = key
    tenant = tenant_of(id)
    size = _AGGREGATE_BYTES + len(to_json((store, own_id(id))))
    return size if tenant is None else size + len(to_json({"tenant": tenant}))


def _shorten(error: str) -> str:
    error = error[: _ERROR_BYTES - 2]
    while len(to_json(error)) > _ERROR_BYTES:
        error = error[:-10]
    return error
