"""An event as it was stored, and the headers that say more about it."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Generic, TypeVar

from natsoc._domain.event import Event
from natsoc._errors import DecodeError, InvalidInput
from natsoc._log.position import Position
from natsoc._log.record import Record, header, id_of
from natsoc._wire.headers import needle

VERSION = "Natsoc-Version"
REVISION = "Natsoc-Revision"
METADATA = "Natsoc-Metadata"
TYPE = "Natsoc-Type"

_VERSION, _REVISION, _METADATA = map(needle, (VERSION, REVISION, METADATA))

E_co = TypeVar("E_co", bound=Event, covariant=True)


class Recorded(Generic[E_co]):
    """A stored event, `data`, with where and when it was stored."""

    __slots__ = ("_data", "_record", "aggregate_id", "store", "version")

    def __init__(
        self, _record: Record, _data: E_co, store: str, aggregate_id: str, version: int | None, /
    ) -> None:
        self._record = _record
        self._data = _data
        self.store = store
        self.aggregate_id = aggregate_id
        self.version = version
        """`None` only in a projection, for an event whose writer stored no version."""

    @property
    def data(self) -> E_co:
        return self._data

    @property
    def event_id(self) -> str:
        """Unique, and kept when the event is copied to another stream."""
        return id_of(self._record)

    @property
    def position(self) -> Position:
        return self._record.position

    @property
    def time(self) -> datetime:
        return self._record.time

    @property
    def subject(self) -> str:
        return self._record.subject

    @property
    def headers(self) -> dict[str, str]:
        return self._record.headers

    @property
    def metadata(self) -> dict[str, Any]:
        try:
            metadata = json.loads(header(self._record, _METADATA) or b"{}")
        except (ValueError, RecursionError):
            metadata = None
        if not isinstance(metadata, dict):
            raise undecodable(self._record, f"its {METADATA} header is not a JSON object")
        return metadata

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Recorded):
            return NotImplemented
        return self._record == other._record and self._data == other._data

    def __hash__(self) -> int:
        return hash(self._record)

    def __repr__(self) -> str:
        return (
            f"<Recorded {self.store} {self.aggregate_id!r} version {self.version}: {self._data!r}>"
        )


def encode_metadata(metadata: Mapping[str, Any] | None) -> str | None:
    if metadata is None:
        return None
    if not isinstance(metadata, Mapping):
        raise InvalidInput(f"metadata must be a mapping, not {type(metadata).__name__}")
    try:
        text = json.dumps(dict(metadata), allow_nan=False, separators=(",", ":"))
        if json.loads(text) != dict(metadata):
            raise ValueError("it would read back changed (a tuple, or a key that is not text)")
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"metadata must be plain JSON: {error}") from None
    return text if metadata else None


def stored_version(record: Record) -> int | None:
    return _number(record, _VERSION, VERSION)


def stored_revision(record: Record) -> int:
    return _number(record, _REVISION, REVISION) or 1


def _number(record: Record, needle: bytes, name: str) -> int | None:
    value = header(record, needle)
    if value is None:
        return None
    if len(value) < 19 and value.isdigit() and (number := int(value)):
        return number
    raise undecodable(record, f"its {name} header is {value!r:.40}, not a number from 1")


def undecodable(record: Record, why: str) -> DecodeError:
    return DecodeError(
        f"cannot read the event at sequence {record.sequence} on {record.subject}: {why}",
        subject=record.subject,
        sequence=record.sequence,
    )
