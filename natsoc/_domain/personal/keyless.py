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
    """Of one store. An event that cannot be read has no such value, since no read gives it."""

    layout: Layout
    class_of: Callable[[Record], MarkedClass | None]
    """`None` for an event whose class is unknown, or has no marks."""

    def in_the_clear(self, record: Record, secrets: Secrets | None = None) -> list[Mark]:
        """The marks of the fields that its payload has values for.

        An earlier release did not store which members it had replaced. For its encrypted events,
        this goes by the `secrets`. Without those it can take an old replacement for a value.
        """
        found = self.class_of(record)
        return self._find_clear(found, record, secrets) if found else []

    def marks(self, record: Record, secrets: Secrets | None = None) -> list[Mark]:
        """Of its values that are in the clear, or under the key of another owner than today's."""
        if (found := self.class_of(record)) is None:
            return []
        return self._find_clear(found, record, secrets) + self._find_misfiled(found, record)

    def owners(self, record: Record, secrets: Secrets | None) -> set[str]:
        """Of those values."""
        found = self.class_of(record)
        marks = self.marks(record, secrets)
        try:
            owners = self._owners_by_field(found, record) if found and marks else {}
        except Exception:
            return set()
        return {owner for mark in marks if (owner := owners[mark.field])}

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
        if not (encrypted_for := stored_owners(record)):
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
