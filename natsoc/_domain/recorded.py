"""An event as it was stored."""

from datetime import datetime
from typing import Any, Generic, TypeVar

from natsoc._domain.event import Event
from natsoc._format.commits import event_id
from natsoc._format.events import stored_metadata
from natsoc._format.record import Record
from natsoc._format.tokens import Position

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
        return event_id(self._record)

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
        return stored_metadata(self._record)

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
