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
        self._zoneless = [c.key for c in table.c if _drops_zones(c.type, dialect)]
        # A column that `row` leaves out gets its default again, as it would in a rebuild.
        insert = _INSERTS[dialect.name](table)
        others = [c.key for c in table.c if not (c.primary_key or c.computed or c.identity)]
        self._upsert = insert.on_conflict_do_nothing(index_elements=key)
        if new := {name: insert.excluded[name] for name in others}:
            self._upsert = insert.on_conflict_do_update(index_elements=key, set_=new)
        self._delete = table.delete().where(*(c == sa.bindparam(c.key) for c in key))

    def columns(self, given: object) -> dict[str, Any] | None:
        """What `row` has returned, as a value."""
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
        """In their order, with one statement for each run of rows that have the same columns."""
        for names, run in groupby(values, lambda each: each.value and tuple(each.value)):
            write = self._remove if names is None else self._put
            await write(list(run), db)

    async def try_to_write(
        self, values: Sequence[Derived], db: AsyncConnection
    ) -> Exception | None:
        """All or none. Returns why the table refuses them, if it does."""
        try:
            async with db.begin_nested():
                await self.write(values, db)
        except (BadKey, OverflowError, StatementError) as error:
            if isinstance(error, DBAPIError) and error.connection_invalidated:
                raise
            return error
        return None

    async def write_together(self, values: Sequence[Derived], db: AsyncConnection) -> list[Derived]:
        """One for each aggregate, in any order that the table takes. Returns those that it refuses.

        Deletions come last, since one can cascade to a row that is about to be moved.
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
        """Those whose aggregates have a row."""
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
            # Nor has one that the database cannot even look for.
            alone = values if len(keys) > 1 else ()
            return [each for each in alone if await self.with_rows([each], db)]
        return [each for each in values if each.id in ids]

    async def clear(self, db: AsyncConnection) -> None:
        if await db.scalar(sa.select(sa.literal(1)).select_from(self.table).limit(1)) is None:
            return
        before = await db.run_sync(count_dependants, self.table)
        await db.execute(self.table.delete())
        after = await db.run_sync(count_dependants, self.table)
        if changed := [name for name in before if before[name] != after.get(name)]:
            raise InvalidInput(
                f"emptying table {self.table.name} would cascade to {' and '.join(changed)}, so "
                "nothing was changed; raise its revision to refresh it in place, or first stop and "
                "reset what fills the other"
            )

    async def _write_what_fits(self, values: list[Derived], db: AsyncConnection) -> list[Derived]:
        """One by one, until no more fit. Going back and forth frees a chain in two turns."""
        is_backwards = False
        for _ in range(_MOST_TURNS):
            refused = [
                each._replace(error=error)
                for each in (reversed(values) if is_backwards else values)
                if (error := await self.try_to_write([each], db)) is not None
            ]
            is_stuck = len(refused) == len(values)
            values = refused[::-1] if is_backwards else refused
            if is_stuck:
                break
            is_backwards = not is_backwards
        return values

    async def _make_anew(
        self, values: list[Derived], gone: list[Derived], db: AsyncConnection
    ) -> bool:
        """Delete their rows and insert them again, if nothing could tell that from an update.

        Only so can two swap a unique value.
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
        # An upsert leaves the key as it is, so a row that is another id's still shows that.
        if others := keys.keys() - await self.key.with_own_row(keys, db):
            raise BadKey(
                f"the key {self.key} does not tell the id {quoted(min(others))} from others, as "
                "when it ignores case, so they would share a row; give it a type and a collation "
                "that do"
            )

    async def _remove(self, values: list[Derived], db: AsyncConnection) -> None:
        if found := await self.with_rows(values, db):
            await db.execute(self._delete, [self.key.values_of(each.id) for each in found])


def refuses_values(error: Exception) -> bool:
    """As a constraint or a column's type does. With asyncpg, only the SQLSTATE shows the latter."""
    if isinstance(error, IntegrityError | DataError) or not isinstance(error, DBAPIError):
        return True
    return str(getattr(error.orig, "sqlstate", "")).startswith("22")


def _drops_zones(kind: sa.types.TypeEngine[Any], dialect: sa.Dialect) -> bool:
    """SQLite keeps a time's wall clock, and no zone."""
    while isinstance(kind, sa.TypeDecorator):
        kind = kind.load_dialect_impl(dialect)
    return dialect.name == "sqlite" and isinstance(kind, sa.DateTime | sa.Time)


def _in_utc(value: object) -> object:
    if isinstance(value, datetime) and value.utcoffset() is not None:
        return value.astimezone(UTC)
    if isinstance(value, time) and value.utcoffset() is not None:
        return datetime.combine(date(2000, 1, 2), value).astimezone(UTC).timetz()
    return value
