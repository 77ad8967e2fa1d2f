"""Joining the present tenant to an id, and checking a store's `per_tenant` against its events.

If `per_tenant` is changed on a store that has events, its subjects change, and every aggregate
would look new. So the store's first event is read once in each era, to see which setting wrote it.
"""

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
    """How one store treats tenants."""

    def __init__(self, store: str, layout: Layout) -> None:
        self.per_tenant = layout.per_tenant
        self.identify: Callable[[Id], str] = self._in_tenant if self.per_tenant else id_text
        """Turns an id from the application into a full id, with the present tenant."""
        self._store = store
        self._layout = layout
        self._agrees_in: Era | None = None
        """The era in which the store's first event was found to agree with `per_tenant`."""
        self._reading: asyncio.Task[None] | None = None

    def tenant(self) -> str | None:
        """The tenant of the present call; `None` if the store is shared."""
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
        """Whether a load that has found `head` must call `check`.

        It repeats the first test of `check`, so that most loads need not make a coroutine.
        """
        return self._agrees_in is not session.era and (self.per_tenant or is_per_tenant(head))

    async def check(self, session: Session, deadline: Deadline) -> None:
        """Raise if the store's first event was written under the other `per_tenant` setting.

        Reading that event can be slow in a large stream, so concurrent calls share one read. While
        the store has no event, each call reads again.
        """
        if self._agrees_in is session.era:
            return
        if self._reading is None or self._reading.done():
            self._reading = session.connection.start_task(self._read(session), "natsoc first event")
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
        firsts = [
            await session.reader.first_match(each, deadline) for each in self._filters(session)
        ]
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
        """Filters that match the store's events under either setting.

        With the default layout, one filter covers both.
        """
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
        """Whether the event was written in a tenant.

        Another program's event has no header that says so. It counts as a tenant's if a
        `per_tenant` layout matches its subject.
        """
        if is_per_tenant(record):
            return True
        is_foreign = not has_version(record)
        return is_foreign and self.per_tenant and bool(self._layout.matches(record.subject))
