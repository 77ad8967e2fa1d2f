"""Writing a `StateTable`'s rows. A value is an aggregate's columns, or `None` for no row."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time
from itertools import groupby
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DataError, DBAPIError, IntegrityError, StatementError
from sqlalchemy.ext.asyncio import AsyncConnection

from natsoc._errors import InvalidInput
from natsoc._format.tenants import quoted
from natsoc._projections.folding import Derived
from natsoc._sql.catalog import Ties, count_dependants, find_ties
from natsoc._sql.key_column import BadKey
from natsoc._sql.row_key import RowKey

_INSERTS: dict[str, Callable[[sa.Table], Any]] = {
    "sqlite": sqlite.insert,
    "postgresql": postgresql.insert,
}
_MOST_TURNS = 32


class Rows:
    """The statements that write and delete a table's rows."""

    def __init__(self, table: sa.Table, dialect: sa.Dialect, per_tenant: bool) -> None:
        if not isinstance(table, sa.Table):
            hint = "; pass its __table__" if hasattr(table, "__table__") else ""
            raise InvalidInput(f"table must be a SQLAlchemy Table, not {table!r:.60}{hint}")
        if dialect.name not in _INSERTS:
            raise InvalidInput(
                f"a StateTable works on SQLite and PostgreSQL, not on {dialect.name}"
            )
        self.table = table
        self.key = RowKey(table, dialect, per_tenant)
        key = self.key.columns
        self._names = frozenset(table.c.keys())
        self._zoneless = [column.key for column in table.c if _drops_zones(column.type, dialect)]
        # A column that `row` leaves out gets its default again, as it would in a rebuild.
        insert = _INSERTS[dialect.name](table)
        new = {
            column.key: insert.excluded[column.key]
            for column in table.c
            if not (column.primary_key or column.computed or column.identity)
        }
        if new:
            self._upsert = insert.on_conflict_do_update(index_elements=key, set_=new)
        else:
            self._upsert = insert.on_conflict_do_nothing(index_elements=key)
        self._delete = table.delete().where(*(column == sa.bindparam(column.key) for column in key))

    def columns(self, given: object) -> dict[str, Any] | None:
        """Check what the application's `row` has returned, and turn it into a value."""
        if given is None:
            return None
        if not isinstance(given, Mapping):
            raise InvalidInput(f"row must return a mapping or None, not {type(given).__name__}")
        if not self._names.issuperset(given):
            unknown = [name for name in given if name not in self._names]
            raise InvalidInput(f"row returns {unknown}, which table {self.table.name} lacks")
        columns = dict(given)
        for name in self._zoneless:
            if name in columns:
                columns[name] = _in_utc(columns[name])
        return columns

    async def ties(self, db: AsyncConnection) -> Ties:
        return await db.run_sync(find_ties, self.table)

    async def write(self, values: Sequence[Derived], db: AsyncConnection) -> None:
        """Write the values in order: one statement for each run of rows with the same columns."""
        for names, run in groupby(values, lambda each: each.value and tuple(each.value)):
            write = self._remove if names is None else self._put
            await write(list(run), db)

    async def try_to_write(
        self, values: Sequence[Derived], db: AsyncConnection
    ) -> Exception | None:
        """Write all the values or none. Returns the error if the table refuses them."""
        try:
            async with db.begin_nested():
                await self.write(values, db)
        except (BadKey, OverflowError, StatementError) as error:
            if isinstance(error, DBAPIError) and error.connection_invalidated:
                raise
            return error
        return None

    async def write_together(self, values: Sequence[Derived], db: AsyncConnection) -> list[Derived]:
        """Write one value for each aggregate, in any order that the table accepts.

        Returns the values that it refuses. Deletions come last, since one can cascade to a row that
        is about to be moved.
        """
        left = [each for each in values if each.value is not None]
        gone = [each for each in values if each.value is None]
        if await self.try_to_write([*left, *gone], db) is None:
            return []
        if await self._make_anew(left, gone, db):
            return []
        left = await self._write_what_fits(left, db)
        if gone:
            left = await self._write_what_fits([*gone, *left], db)
        return left

    async def with_rows(self, values: Sequence[Derived], db: AsyncConnection) -> list[Derived]:
        """The values whose aggregates have a row in the table."""
        keys = {}
        for each in values:
            with suppress(BadKey):  # Such an id has no row.
                keys[each.id] = self.key.values_of(each.id)
        try:
            async with db.begin_nested():
                ids = await self.key.with_own_row(keys, db)
        except StatementError as error:
            if not refuses_values(error):
                raise
            # An id that the database cannot even look for has no row. Find the others one by one.
            if len(keys) <= 1:
                return []
            return [each for each in values if await self.with_rows([each], db)]
        return [each for each in values if each.id in ids]

    async def clear(self, db: AsyncConnection) -> None:
        if await db.scalar(sa.select(sa.literal(1)).select_from(self.table).limit(1)) is None:
            return
        before = await db.run_sync(count_dependants, self.table)
        await db.execute(self.table.delete())
        after = await db.run_sync(count_dependants, self.table)
        changed = [name for name in before if before[name] != after.get(name)]
        if changed:
            raise InvalidInput(
                f"emptying table {self.table.name} would cascade to {' and '.join(changed)}, so "
                "nothing was changed; raise its revision to refresh it in place, or first stop and "
                "reset what fills the other"
            )

    async def _write_what_fits(self, values: list[Derived], db: AsyncConnection) -> list[Derived]:
        """Write the values one by one, in turns, until no more fit. Returns the rest, with errors.

        Every other turn goes backwards. So a chain of rows, each of which waits for the next to
        give up a unique value, is written in two turns.
        """
        is_backwards = False
        for _ in range(_MOST_TURNS):
            refused = []
            in_turn = values[::-1] if is_backwards else values
            for each in in_turn:
                error = await self.try_to_write([each], db)
                if error is not None:
                    refused.append(each._replace(error=error))
            is_stuck = len(refused) == len(values)
            values = refused[::-1] if is_backwards else refused
            if is_stuck:
                break
            is_backwards = not is_backwards
        return values

    async def _make_anew(
        self, values: list[Derived], gone: list[Derived], db: AsyncConnection
    ) -> bool:
        """Delete the rows and insert them again, if nothing could tell that from an update.

        Only in this way can two rows swap a unique value. Returns whether the rows were written.
        """
        has_identity = any(column.identity for column in self.table.c if not column.primary_key)
        if len(values) < 2 or has_identity or (await self.ties(db)).is_watched:
            return False
        deletions = [each._replace(value=None) for each in values]
        return await self.try_to_write([*gone, *deletions, *values], db) is None

    async def _put(self, values: list[Derived], db: AsyncConnection) -> None:
        keys = {each.id: self.key.values_of(each.id) for each in values}
        await db.execute(self._upsert, [each.value | keys[each.id] for each in values])
        if self.key.tells_apart(keys):
            return
        # An upsert leaves the key as it is, so a row that belongs to another id still shows that
        # id.
        others = keys.keys() - await self.key.with_own_row(keys, db)
        if others:
            raise BadKey(
                f"the key {self.key} does not tell the id {quoted(min(others))} from others, as "
                "when it ignores case, so they would share a row; give it a type and a collation "
                "that do"
            )

    async def _remove(self, values: list[Derived], db: AsyncConnection) -> None:
        if found := await self.with_rows(values, db):
            await db.execute(self._delete, [self.key.values_of(each.id) for each in found])


def refuses_values(error: Exception) -> bool:
    """Whether the error says that a constraint or a column's type refuses the values.

    With asyncpg, only the SQLSTATE class 22 shows that a type does.
    """
    if isinstance(error, IntegrityError | DataError) or not isinstance(error, DBAPIError):
        return True
    return str(getattr(error.orig, "sqlstate", "")).startswith("22")


def _drops_zones(kind: sa.types.TypeEngine[Any], dialect: sa.Dialect) -> bool:
    """Whether a column of this type keeps only a time's wall clock, as SQLite does."""
    while isinstance(kind, sa.TypeDecorator):
        kind = kind.load_dialect_impl(dialect)
    return dialect.name == "sqlite" and isinstance(kind, sa.DateTime | sa.Time)


def _in_utc(value: object) -> object:
    if isinstance(value, datetime) and value.utcoffset() is not None:
        return value.astimezone(UTC)
    if isinstance(value, time) and value.utcoffset() is not None:
        return datetime.combine(date(2000, 1, 2), value).astimezone(UTC).timetz()
    return value
