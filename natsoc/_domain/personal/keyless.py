"""Finding the marked values of a stored event that no key of their owner protects."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from natsoc._domain.personal.clear import find_clear
from natsoc._domain.personal.erased import find_misfiled, find_owners, is_plainly_owned
from natsoc._domain.personal.marks import Mark
from natsoc._domain.personal.sealing import Opened, Secrets
from natsoc._domain.values.payload import Payload
from natsoc._format.events import stored_revision
from natsoc._format.layout import Layout
from natsoc._format.personal import stored_marked, stored_owners
from natsoc._format.record import Record

MarkedClass = tuple[Payload[Any], Sequence[Mark]]


@dataclass(slots=True)
class Keyless:
    """Finds one store's unprotected values. An unreadable event has none, as no read shows it."""

    layout: Layout
    class_of: Callable[[Record], MarkedClass | None]
    """Gives a record's class and marks; `None` if the class is unknown, or has no marks."""

    def in_the_clear(self, record: Record, secrets: Secrets | None = None) -> list[Mark]:
        """The marks of the fields whose values are in the record's payload.

        An earlier release did not store which members it had replaced. For its encrypted events,
        the `secrets` tell. Without them, an old replacement can be mistaken for a value.
        """
        found = self.class_of(record)
        return self._find_clear(found, record, secrets) if found else []

    def marks(self, record: Record, secrets: Secrets | None = None) -> list[Mark]:
        """The marks whose values are in the clear, or under another key than their owner's."""
        found = self.class_of(record)
        if found is None:
            return []
        return self._find_clear(found, record, secrets) + self._find_misfiled(found, record)

    def owners(self, record: Record, secrets: Secrets | None) -> set[str]:
        """The owners of the values that `marks` finds."""
        found = self.class_of(record)
        marks = self.marks(record, secrets)
        if not found or not marks:
            return set()
        try:
            owners = self._owners_by_field(found, record)
        except Exception:
            return set()
        return set(filter(None, (owners[mark.field] for mark in marks)))

    def _find_clear(
        self, found: MarkedClass, record: Record, secrets: Secrets | None
    ) -> list[Mark]:
        payload, marks = found
        marked = stored_marked(record)
        if marked is not None and marked.issuperset([mark.member for mark in marks]):
            return []
        try:
            if marked is None and isinstance(secrets, Opened):
                marked = frozenset(name for part in secrets.parts for name in from_json(part))
                if destroyed := stored_owners(record).intersection(secrets.erased):
                    owners = self._owners_by_field(found, record)
                    marks = [mark for mark in marks if owners[mark.field] not in destroyed]
            return find_clear(payload, marks, record.data or b"{}", _revision(record), marked or ())
        except Exception:
            return []

    def _find_misfiled(self, found: MarkedClass, record: Record) -> list[Mark]:
        payload, marks = found
        encrypted_for = stored_owners(record)
        if not encrypted_for:
            return []
        id = self.layout.id_in(record.subject)
        if all(is_plainly_owned(mark, record.data, id, encrypted_for) for mark in marks):
            return []
        try:
            return find_misfiled(payload, marks, record.data, _revision(record), id, encrypted_for)
        except Exception:
            return []

    def _owners_by_field(self, found: MarkedClass, record: Record) -> dict[str, str | None]:
        id = self.layout.id_in(record.subject)
        return find_owners(*found, record.data, _revision(record), id)


def _revision(record: Record) -> int:
    return stored_revision(record, may_be_encrypted=True)
