"""Whether a store has tenants: whose an id is, and whether the stored events agree."""

import asyncio
from collections.abc import Callable
from copy import copy

from natsoc._domain.context import current_context
from natsoc._errors import InvalidInput, Unavailable, Unsupported
from natsoc._format.commits import is_marker
from natsoc._format.events import has_version
from natsoc._format.ids import Id, id_text
from natsoc._format.layout import Layout
from natsoc._format.record import Record
from natsoc._format.subjects import covers
from natsoc._format.tenants import PER_TENANT, full_id, is_per_tenant, read_tenant_filter
from natsoc._log.session import Era, Session
from natsoc._tasks import ignore_outcome
from natsoc._time import Deadline


class Tenancy:
    """One store's."""

    def __init__(self, store: str, layout: Layout) -> None:
        self.per_tenant = layout.per_tenant
        self.identify: Callable[[Id], str] = self._in_tenant if self.per_tenant else id_text
        """The full id for an id that the application gives now."""
        self._store = store
        self._layout = layout
        self._agrees_in: Era | None = None
        self._reading: asyncio.Task[None] | None = None

    def tenant(self) -> str | None:
        """The one that a call which is made now is for; `None` if the store is shared."""
        if not self.per_tenant:
            return None
        tenant = current_context.get().tenant
        if tenant is None:
            raise InvalidInput(
                f"store {self._store} is per_tenant, and this call has no tenant; make it inside "
                "`with natsoc.context(tenant=...)`"
            )
        return tenant

    def _in_tenant(self, id: Id) -> str:
        return full_id(self.tenant(), id_text(id))

    def is_in_doubt(self, session: Session, head: Record) -> bool:
        """Whether a load that has found this event has to `check`."""
        return self._agrees_in is not session.era and (self.per_tenant or is_per_tenant(head))

    async def check(self, session: Session, deadline: Deadline) -> None:
        """Raise if the store's first event was written under the other `per_tenant` setting.

        That read can be slow in a large stream, so calls share it, and it is made until it has
        found an event.
        """
        if self._agrees_in is session.era:
            return
        if self._reading is None or self._reading.done():
            self._reading = session.start_task(self._read(session), "natsoc first event")
            self._reading.add_done_callback(ignore_outcome)
        reading = self._reading
        await asyncio.wait([reading], timeout=deadline.remaining)
        if not reading.done() or reading.cancelled():
            raise Unavailable(f"the first event of store {self._store} was not read; try later")
        if error := reading.exception():
            raise copy(error)

    async def _read(self, session: Session) -> None:
        era = session.era
        deadline = session.deadline()
        firsts = [await session.first_match(each, deadline) for each in self._filters(session)]
        found = [record for record in firsts if record and self._may_be_own(record)]
        if not found:
            return
        first = min(found, key=lambda record: record.sequence)
        if not is_marker(first) and self._has_tenant(first) != self.per_tenant:
            raise Unsupported(
                f"store {self._store} has per_tenant={self.per_tenant}, but its first event, at "
                f"sequence {first.sequence}, {'lacks' if self.per_tenant else 'has'} the header "
                f"{PER_TENANT}, so its aggregates would look new; set per_tenant back, and copy "
                "them to a store of another name (docs/tenants.md)"
            )
        self._agrees_in = era

    def _filters(self, session: Session) -> list[str]:
        """For its events under either setting. With the default layout, one covers both."""
        every = self._layout.every
        others = [
            other
            for other in self._layout.under_the_other_setting()
            if session.stream.captures(other) and not covers(every, other)
        ]
        return others if any(covers(other, every) for other in others) else [every, *others]

    def _may_be_own(self, record: Record) -> bool:
        """Outside the store's subjects, an event with a tenant may be another store's."""
        named = read_tenant_filter(record)
        if named is None:
            return self.per_tenant or bool(self._layout.matches(record.subject))
        is_same_layout = named.template.replace("{tenant}.", "") == self._layout.template_of_filter
        return is_same_layout or bool(self._layout.matches(record.subject))

    def _has_tenant(self, record: Record) -> bool:
        """Another program's event does not say, so it is taken for what the layout can read."""
        if is_per_tenant(record):
            return True
        is_foreign = not has_version(record)
        return is_foreign and self.per_tenant and bool(self._layout.matches(record.subject))
