"""Filling a table from a batch of events, so that its rows are what they would be event by event.

Usually only each aggregate's last row is written. But where rows are tied to one another, by a
unique column, a foreign key or a trigger, the rows in between can matter, and all are written.

If the table refuses the batch, its commits are written one by one. A commit is atomic, so if its
rows do not fit in the order of its events, they may be written in another order.
"""

from collections.abc import Callable, Mapping
from copy import deepcopy
from itertools import groupby
from typing import Any

from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine

from natsoc._domain.event import Recorded
from natsoc._domain.personal.marks import Erased
from natsoc._domain.repository import Repository
from natsoc._format.tenants import quoted
from natsoc._projections.derived import Deriving
from natsoc._projections.folding import Derived, Folding
from natsoc._projections.jobs import Item, wanted_in
from natsoc._projections.term import Term
from natsoc._sql.rows import Rows, refuses_values
from natsoc._telemetry import logger

RowFunction = Callable[[Any, Recorded[Any]], Mapping[str, Any] | None]


class Filling(Deriving[AsyncConnection]):
    """A `StateTable`'s handler."""

    def __init__(
        self,
        term: Term,
        repository: Repository[Any, Any],
        engine: AsyncEngine,
        rows: Rows,
        row: RowFunction,
    ) -> None:
        folding = Folding(repository, self._columns, term.session, term.lease.stored)
        super().__init__(term, repository, folding)
        self._store = repository.store
        self._engine = engine
        self._rows = rows
        self._row = row
        self._erased: set[str] = set()
        self._state_moves_on = False
        """Whether a state may be changed in place, between its row being made and written."""

    async def write(self, items: list[Item], target: AsyncConnection) -> list[Derived]:
        values = await self._write_rows(items, target)
        if not self._store._keyring:
            return values
        for item in items:
            if (item.passed or item.parks) and self._store._codec.erasure_in(item.record):
                id = item.aggregate[1]
                sequence = item.record.sequence
                if not any(value.id == id and value.sequence > sequence for value in values):
                    await self._drop(id, "its Erased event is skipped or parked", target)
        return values

    async def replace(
        self, values: list[Derived], target: AsyncConnection, is_last: bool = True
    ) -> list[Derived]:
        failed = [value for value in values if value.error is not None]
        sound = [value for value in values if value.error is None]
        gone = [value for value in sound if value.value is None]
        if gone and not is_last:  # A deletion could cascade to a row that has yet to be moved.
            failed += await self._rows.with_rows(gone, target)
            sound = [value for value in sound if value.value is not None]
        for refused in await self._rows.write_together(sound, target):
            if not (is_last and await self._drop_if_erased(refused, target)):
                failed.append(refused)
        return sorted(failed, key=lambda value: value.sequence)

    async def stored_ids(self) -> list[str]:
        async with self._engine.connect() as db:
            return await self._rows.key.all_ids(db)

    async def _write_rows(self, items: list[Item], db: AsyncConnection) -> list[Derived]:
        wanted = wanted_in(items)
        has_keyring = self._store._keyring is not None
        has_repeats = len({item.aggregate for item in wanted}) < len(wanted)
        if has_repeats and not any(await self._rows.ties(db)):
            values = await self._fold(items, each=False)
            if await self._write_in_order(values, db):
                return values
            if has_keyring and not await self.replace(values, db):
                return values
        values = await self._fold(items, each=has_repeats)
        if len(wanted) == len(values) == 1 and values[0].error is None and not has_keyring:
            await self._rows.write(values, db)  # There is nothing else to try.
        elif not await self._write_in_order(values, db):
            commit_of = {item.record.sequence: item.before for item in wanted}
            for _, commit in groupby(values, lambda value: commit_of[value.sequence]):
                if failed := await self._write_commit(list(commit), db):
                    return failed
        return [value for value in values if value.error is None]

    async def _fold(self, items: list[Item], *, each: bool) -> list[Derived]:
        self._state_moves_on = each or any(item.passed for item in items)
        return await self._folding.after(items, each=each)

    def _columns(self, state: object, event: Recorded[Any]) -> dict[str, Any] | None:
        columns = self._rows.columns(self._row(state, event))
        if columns and self._state_moves_on:
            for name, value in columns.items():
                if isinstance(value, list | dict | set):
                    columns[name] = deepcopy(value)
        return columns

    async def _write_in_order(self, values: list[Derived], db: AsyncConnection) -> bool:
        if any(value.error is not None for value in values):
            return False
        return not values or await self._rows.try_to_write(values, db) is None

    async def _write_commit(self, values: list[Derived], db: AsyncConnection) -> list[Derived]:
        """Write one commit's values, and return those that have failed."""
        if len(values) > 1 and await self._write_in_order(values, db):
            return []
        last = {value.id: value for value in values}
        return await self.replace(list(last.values()), db)

    async def _drop_if_erased(self, refused: Derived, db: AsyncConnection) -> bool:
        """Delete the old row if the table refused the new one, and the aggregate has an `Erased`.

        A table can refuse the replacements of erased values, and must not keep the erased values
        instead. Returns whether the row was deleted.
        """
        if not self._store._keyring or refused.error is None or not refuses_values(refused.error):
            return False
        if refused.id not in self._erased:
            history = await self._store._read(refused.id)
            if not any(isinstance(event.data, Erased) for event in history.events):
                return False
            self._erased.add(refused.id)
        why = (
            "it refuses the replacements of its erased values; let row give None for those, and "
            "allow that in the table"
        )
        await self._drop(refused.id, why, db)
        return True

    async def _drop(self, id: str, why: str, db: AsyncConnection) -> None:
        await self._rows.write([Derived(id, None)], db)
        table = self._rows.table.name
        name = f"{self._store.name} {quoted(id)}"
        logger.error("table %s has no row for %s, since %s", table, name, why)
