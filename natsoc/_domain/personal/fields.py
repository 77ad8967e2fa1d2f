"""The marked fields of one store's event classes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from natsoc._domain.event import Event
from natsoc._domain.personal.erased import read_erased
from natsoc._domain.personal.keyless import Keyless, MarkedClass
from natsoc._domain.personal.marks import Mark, find_marks
from natsoc._domain.personal.nested import may_hold_any_class, refuse_marked_parts
from natsoc._domain.personal.sealing import Opened, Secrets
from natsoc._domain.personal.split import Split, join, restore_zones, split
from natsoc._domain.values.payload import Payload
from natsoc._errors import InvalidInput
from natsoc._exposure import note_exposure
from natsoc._format.layout import Layout
from natsoc._format.personal import stored_owners
from natsoc._format.record import Record
from natsoc._format.zones import Zones, stored_zones


class MarkedFields:
    """Knows the marks of a store's event classes, and splits and joins its events by them.

    A store with no keyring has a `MarkedFields` too, which refuses every mark.
    """

    def __init__(
        self,
        store: str,
        layout: Layout,
        by_name: Mapping[str, Payload[Any] | None],
        name_of: Callable[[Record], str | None],
        *,
        has_keyring: bool,
    ) -> None:
        self._store = store
        self._layout = layout
        self._by_name = by_name
        self._name_of = name_of
        self._has_keyring = has_keyring
        self._marks: dict[type, Sequence[Mark]] = {}
        self._open_ended: set[type] = set()
        """The classes whose values may hold marks that their annotations do not show."""
        self.unmarked: set[type] = set()
        """The classes that are known to need no `split`."""
        self.keyless = Keyless(layout, self._marked_class)

    def marks_of(self, cls: type[Event]) -> Sequence[Mark]:
        """The marks of a class. Raises for a mark that this store cannot honour."""
        if cls not in self._marks:
            marks = find_marks(cls)
            for mark in marks:
                self._check_mark(cls, mark)
            self._marks[cls] = marks
            if may_hold_any_class(cls):
                self._open_ended.add(cls)
            elif not marks:
                self.unmarked.add(cls)
        return self._marks[cls]

    def _check_mark(self, cls: type[Event], mark: Mark) -> None:
        field = f"{cls.__name__}.{mark.field} is Personal"
        if not self._has_keyring:
            raise InvalidInput(f"{field}, so store {self._store} needs keyring=Keyring(...)")
        if mark.field in self._layout.attributes.values():
            raise InvalidInput(f"{field}, and a subject is readable; take it out of the layout")

    def split(
        self, payload: Payload[Any], id: str, event: Event, data: bytes, has_zones: bool
    ) -> Split | None:
        """`None` if the event has no marked field. `data` is its whole JSON."""
        marks = self.marks_of(payload.cls)
        parts = None
        if marks:
            note_exposure()
            parts = split(payload, marks, id, event, data, has_zones)
        if payload.cls in self._open_ended:
            refuse_marked_parts(event)
        return parts

    def read(self, payload: Payload[Any], record: Record, revision: int, secrets: Opened) -> Event:
        """The event with its decrypted values, and with replacements for those that are erased."""
        marks = self.marks_of(payload.cls)
        data = record.data or b"{}"
        secret_zones: dict[str, Zones] = {}
        if secrets.parts:
            data, secret_zones = join(data, secrets.parts)
        if secrets.erased:
            id = self._layout.id_in(record.subject)
            event = read_erased(payload, marks, data, revision, id, secrets.erased)
        else:
            event = payload.read(data, revision)
        if payload.may_have_times:
            clear_zones = stored_zones(record) or {}
            if clear_zones or secret_zones:
                restore_zones(event, marks, clear_zones, secret_zones)
        return event

    def owners_shown(self, record: Record, secrets: Secrets | None) -> set[str]:
        """The owners whose own values a read of this event gives, and not their replacements."""
        owners = stored_owners(record) | self.keyless.owners(record, secrets)
        return owners.difference(secrets.erased) if isinstance(secrets, Opened) else owners

    def filters(self) -> list[str]:
        """The filters that match the events with marked fields."""
        classes = dict.fromkeys(payload.cls for _, payload, _ in self._every_mark())
        return [self._layout.filter_of_type(cls.__event_name__) for cls in classes]

    def describe(self) -> str:
        """A text of all that decides which stored values are personal; empty if none are."""
        lines = [
            f"{name} {payload.revision} {mark.inputs} {mark.owner}"
            for name, payload, mark in self._every_mark()
        ]
        return "\n".join(sorted(lines))

    @property
    def ids_are_owners(self) -> bool:
        return any(mark.owner is None for _, _, mark in self._every_mark())

    def _every_mark(self) -> list[tuple[str, Payload[Any], Mark]]:
        """Each mark, once for every stored name of its class."""
        return [
            (name, payload, mark)
            for name, payload in self._by_name.items()
            if payload
            for mark in self.marks_of(payload.cls)
        ]

    def _marked_class(self, record: Record) -> MarkedClass | None:
        payload = self._by_name.get(self._name_of(record) or "")
        marks = self.marks_of(payload.cls) if payload else ()
        return (payload, marks) if payload and marks else None
