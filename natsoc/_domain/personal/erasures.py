"""Where a store's `Erased` events are.

A value in the clear is hidden if an `Erased` follows it. A read of part of a history does not see
that event, and asks here.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from natsoc._domain.personal.marks import Erased
from natsoc._format.layout import Layout
from natsoc._format.record import Record
from natsoc._log.session import Era, Session
from natsoc._time import Deadline

LastErased = dict[str, dict[str, int]]
"""By aggregate id and owner, the sequence of the newest `Erased`."""


@dataclass(slots=True)
class Erasures:
    """Finds one store's `Erased` events, and remembers them for the era."""

    layout: Layout
    erasure_in: Callable[[Record], Erased | None]
    _found: LastErased = field(default_factory=dict)
    _read_to: int = 0
    _era: Era | None = None

    async def read(self, session: Session, deadline: Deadline) -> LastErased:
        """Every erasure up to now. It reads only the events that are new since the last call."""
        filter = self.layout.filter_of_type(Erased.__event_name__)
        last, newest = await session.head(filter, deadline)
        if self._era is not session.era:
            self._era = session.era
            self._found = {}
            self._read_to = 0
        found = self._found
        scan = session.scan(filter, self._read_to, last, newest)
        while page := await scan.page(deadline):
            for record in page:
                self.note(found, record)
            if found is self._found:
                self._read_to = max(self._read_to, page[-1].sequence)
            deadline = session.deadline()
        return found

    def note(self, found: LastErased, record: Record) -> None:
        if erased := self.erasure_in(record):
            owners = found.setdefault(self.layout.id_in(record.subject), {})
            owners[erased.owner] = max(owners.get(erased.owner, 0), record.sequence)
