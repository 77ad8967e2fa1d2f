"""A table with one row for each aggregate."""

from collections.abc import Callable, Iterable, Mapping
from inspect import iscoroutinefunction
from typing import Any, Generic
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DataError, DBAPIError, IntegrityError, StatementError
from sqlalchemy.ext.asyncio import AsyncConnection

from natsoc._domain.event import E, Recorded
from natsoc._domain.history.isolation import S
from natsoc._domain.personal.marks import Erased
from natsoc._domain.repository import Repository
from natsoc._domain.store import EventStore
from natsoc._errors import InvalidInput
from natsoc._leases.lease import Lease
from natsoc._projections.definition import check_function
from natsoc._projections.folding import Folding
from natsoc._projections.projection import Projection
from natsoc._projections.state import ProjectionState
from natsoc._sql.checkpoint import SqlCheckpoint
from natsoc._telemetry import logger

_BATCH = 1000
_INSERTS: dict[str, Callable[[sa.Table], Any]] = {
    "sqlite": sqlite.insert,
    "postgresql": postgresql.insert,
}


class StateTable(Projection[AsyncConnection]):
    """Keeps one row of `table` for each aggregate of `repository`, with its id as the primary key.

    `row(state, event)` gets the state and the last event folded into it, and must change neither.
    It returns the columns, or `None` for no row. A column that it leaves out gets its default. It
    is called once for each aggregate in a batch. The key is text, an integer or a `Uuid`.

    The latest 25,000 states stay in memory (or the repository's `cache`, if more), and 1,000 with
    long histories. Any other aggregate's history is read again at its next event.
    """

    def __init__(
        self,
        name: str,
        repository: Repository[S, E],
        table: sa.Table,
        row: Callable[[S, Recorded[E]], Mapping[str, Any] | None],
        *,
        checkpoint: SqlCheckpoint,
    ) -> None:
        if not isinstance(repository, Repository):
            raise InvalidInput(f"a StateTable needs a Repository, not {type(repository).__name__}")
        if not isinstance(checkpoint, SqlCheckpoint):
            raise InvalidInput("a StateTable needs checkpoint=SqlCheckpoint(engine)")
        check_function("row", row, "state", "event", kind="a plain")
        if iscoroutinefunction(row):
            raise InvalidInput("row must not be async; it only turns a state into columns")
        self._folding: Folding[Any, Any] = Folding(repository)
        rows = _Rows(table, checkpoint._engine.name, row, self._folding, repository.store)
        super().__init__(
            name,
            [repository.store],
            rows.write,
            checkpoint=checkpoint,
            clear=rows.clear,
            batch_size=_BATCH,
        )

    async def _begin_term(self, state: ProjectionState, lease: Lease) -> None:
        self._folding.begin_term(lease.stored)


class _Rows(Generic[S, E]):
    def __init__(
        self,
        table: sa.Table,
        dialect: str,
        row: Callable[[S, Recorded[E]], Mapping[str, Any] | None],
        folding: Folding[S, E],
        store: EventStore[E],
    ) -> None:
        if not isinstance(table, sa.Table):
            hint = "; pass its __table__" if hasattr(table, "__table__") else ""
            raise InvalidInput(f"table must be a SQLAlchemy Table, not {table!r:.60}{hint}")
        if len(table.primary_key) != 1:
            raise InvalidInput(
                f"table {table.name} needs a primary key of one column, for the aggregate's id"
            )
        if dialect not in _INSERTS:
            raise InvalidInput(f"a StateTable works on SQLite and PostgreSQL, not on {dialect}")
        self._table, self._row, self._folding = table, row, folding
        self._store = store
        self._key = key = table.primary_key.columns[0]
        self._key_type = _key_type(key)
        self._names = frozenset(table.c.keys())
        # A column that `row` leaves out gets its default again, as it would in a rebuild.
        insert = _INSERTS[dialect](table)
        others = [c.key for c in table.c if c is not key and not c.computed and not c.identity]
        self._upsert = insert.on_conflict_do_nothing(index_elements=[key])
        if new := {name: insert.excluded[name] for name in others}:
            self._upsert = insert.on_conflict_do_update(index_elements=[key], set_=new)
        self._delete = table.delete().where(key == sa.bindparam("gone"))

    async def write(self, events: list[Recorded[E]], db: AsyncConnection) -> None:
        gone: list[dict[str, Any]] = []
        rows: dict[str, dict[str, Any]] = {}  # by id
        results = await self._folding.fold(events)
        # In the order of their last events, as a unique column passes from one row to another.
        for state, event in sorted(results, key=lambda result: result[1]._record.sequence):
            key = self._key_value(event.aggregate_id)
            if (columns := self._row(state, event)) is None:
                gone.append({"gone": key})
            elif isinstance(columns, Mapping):
                rows[event.aggregate_id] = {**columns, self._key.key: key}
            else:
                raise InvalidInput(
                    f"row must return a mapping or None, not {type(columns).__name__}"
                )
        if gone:
            await db.execute(self._delete, gone)
        if self._store._keyring:
            await self._put_or_drop(rows, db)
        else:
            await self._put(rows.values(), db)

    async def _put(self, rows: Iterable[dict[str, Any]], db: AsyncConnection) -> None:
        by_columns: dict[tuple[str, ...], list[dict[str, Any]]] = {}
        for row in rows:
            by_columns.setdefault(tuple(row), []).append(row)
        for names, alike in by_columns.items():
            if unknown := [name for name in names if name not in self._names]:
                raise InvalidInput(f"row returns {unknown}, which table {self._table.name} lacks")
            await db.execute(self._upsert, alike)

    async def _put_or_drop(self, rows: dict[str, dict[str, Any]], db: AsyncConnection) -> None:
        """A table can refuse a replacement, and must not keep the erased value instead."""
        try:
            async with db.begin_nested():
                await self._put(rows.values(), db)
        except StatementError as error:
            if not _refuses_values(error):
                raise
            if len(rows) > 1:
                for id, row in rows.items():
                    await self._put_or_drop({id: row}, db)
                return
            ((id, row),) = rows.items()
            history = await self._store.read(id)
            if not any(isinstance(event.data, Erased) for event in history.events):
                raise
            await db.execute(self._delete, {"gone": row[self._key.key]})
            logger.error(
                "table %s has no row for %s %r, since it refuses the replacements of its "
                "erased values; let row give None for those, and allow that in the table",
                self._table.name,
                self._store.name,
                id,
            )

    async def clear(self, db: AsyncConnection) -> None:
        await db.execute(self._table.delete())

    def _key_value(self, id: str) -> object:
        if self._key_type is str:
            return id
        if str(value := self._key_type(id)) != id:  # Else two ids could share a row.
            raise InvalidInput(f"the id {id!r} is not a plain {self._key_type.__name__}")
        return value


def _refuses_values(error: StatementError) -> bool:
    """As a constraint or a column's type does. With asyncpg, only the SQLSTATE shows the latter."""
    if isinstance(error, IntegrityError | DataError) or not isinstance(error, DBAPIError):
        return True
    return str(getattr(error.orig, "sqlstate", "")).startswith("22")


def _key_type(key: sa.Column[Any]) -> type[str | int | UUID]:
    if isinstance(key.type, sa.Integer):
        return int
    return UUID if isinstance(key.type, sa.Uuid) and key.type.as_uuid else str
