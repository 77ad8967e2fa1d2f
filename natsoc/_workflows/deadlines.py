"""A timer's derived values: each aggregate's due time, in the agenda and in the index."""

from typing import Any

from natsoc._projections.derived import Deriving
from natsoc._projections.folding import Derived, FoldingAhead
from natsoc._projections.jobs import Item
from natsoc._projections.term import Term
from natsoc._workflows.agenda import AT_ONCE, Agenda
from natsoc._workflows.index import Index, TimerStore
from natsoc._workflows.rule import Rule


class Deadlines(Deriving[None]):
    """A timer's handler. It keeps each aggregate's due time up to date, and fires nothing."""

    def __init__(self, term: Term, rule: Rule[Any], agenda: Agenda) -> None:
        stored = term.lease.stored
        folding = FoldingAhead(rule.repository, rule.time_of, term.session, stored)
        super().__init__(term, rule.repository, folding)
        assert isinstance(term.state.store, TimerStore)
        self.agenda = agenda
        self.index = Index(term.state.store, term.lease)
        self._store = term.state.store
        self._beat = stored.beat

    async def load(self) -> None:
        async for id, due, revision in self._store.entries(self._beat):
            self.index.revisions[id] = revision
            self.agenda.set(id, due)

    async def write(self, items: list[Item], target: None) -> list[Derived]:
        return await self._store_all(await self._folding.after(items))

    async def replace(self, values: list[Derived], target: None, is_last: bool) -> list[Derived]:
        await self._store_all(values)
        return []

    async def _store_all(self, values: list[Derived]) -> list[Derived]:
        """Store the due times, in the agenda and in the index.

        An aggregate whose time could not be derived is made due at once. The look at it then meets
        the error again, and holds up no other aggregate.
        """
        values = [
            each if each.error is None else Derived(each.id, each.record, AT_ONCE)
            for each in values
        ]
        times = {each.id: each.value for each in values}
        for id, due in times.items():
            self.agenda.set(id, due)
        await self.index.write(times)
        return values
