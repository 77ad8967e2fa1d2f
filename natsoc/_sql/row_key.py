"""An aggregate as the primary key of its row: its id, after its tenant if it has one."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection

from natsoc._errors import InvalidInput
from natsoc._format.ids import id_text
from natsoc._format.tenants import SEPARATOR
from natsoc._sql.catalog import is_plain_text
from natsoc._sql.key_column import KeyColumn

KeyValues = dict[str, object]
"""The values of one row's key, by column."""

_FOUND_AT_ONCE = 1000
"""How many keys one query looks for, so that the statement stays of a bounded size."""


class RowKey:
    """Converts between aggregates' full ids and the primary keys of their rows."""

    def __init__(self, table: sa.Table, dialect: sa.Dialect, per_tenant: bool) -> None:
        self.columns = list(table.primary_key.columns)
        _check_columns(table, self.columns, per_tenant)
        names = ["tenant", "id"] if per_tenant else ["id"]
        self._parts = [
            KeyColumn(column, dialect, name)
            for column, name in zip(self.columns, names, strict=True)
        ]
        self._find = sa.select(*self.columns).where(_is_among_keys(self.columns, dialect))

    def __str__(self) -> str:
        return ", ".join(map(str, self.columns))

    async def look_at_columns(self, db: AsyncConnection) -> None:
        """Ask which key columns are plain text, since those need no reading back after a write."""
        for part in self._parts:
            part.is_plain_text = await db.run_sync(is_plain_text, part.column)

    def values_of(self, id: str) -> KeyValues:
        """The key of an aggregate's row. Raises `BadKey` if its id does not fit."""
        if len(self._parts) == 1:
            return {self.columns[0].key: self._parts[0].value_of(id)}
        texts = zip(self._parts, id.split(SEPARATOR), strict=True)
        return {part.column.key: part.value_of(text) for part, text in texts}

    def tells_apart(self, ids: Iterable[str]) -> bool:
        """Whether it is certain that no other aggregate leads to the row of one of these."""
        by_column = zip(*(id.split(SEPARATOR) for id in ids), strict=True)
        return all(map(KeyColumn.tells_apart, self._parts, by_column))

    async def all_ids(self, db: AsyncConnection) -> list[str]:
        """The ids of all the table's rows. A key that no aggregate could have is left out."""
        ids = []
        for key in await db.execute(sa.select(*self.columns)):
            with suppress(InvalidInput):
                ids.append(SEPARATOR.join(map(id_text, key)))
        return ids

    async def with_own_row(self, keys: Mapping[str, KeyValues], db: AsyncConnection) -> set[str]:
        """The ids in `keys` that have a row under exactly their key, and not just an equal one."""
        wanted: list[Any] = [tuple(values.values()) for values in keys.values()]
        if len(self._parts) == 1:
            wanted = [value for (value,) in wanted]
        stored: list[Sequence[object]] = []
        for start in range(0, len(wanted), _FOUND_AT_ONCE):
            stored += await db.execute(self._find, {"keys": wanted[start : start + _FOUND_AT_ONCE]})
        return self._ids_among(stored, keys)

    def _ids_among(self, stored: Sequence[Sequence[object]], ids: Collection[str]) -> set[str]:
        """The `ids` whose keys are among `stored`, which has keys as the columns give them back."""
        texts = {tuple(map(KeyColumn.text_of, self._parts, key)) for key in stored}
        has_own_objects = [None in column for column in zip(*texts, strict=True)]

        def spellings(id: str) -> Iterable[tuple[str | None, ...]]:
            parts = zip(self._parts, id.split(SEPARATOR), has_own_objects, strict=True)
            by_column: list[Sequence[str | None]] = []
            for part, text, is_object in parts:
                # A decorator that gives back objects of its own has to be trusted.
                by_column.append([None] if is_object else part.spellings(text))
            return product(*by_column)

        return {id for id in ids if texts and not texts.isdisjoint(spellings(id))}


def _check_columns(table: sa.Table, columns: list[sa.Column[Any]], per_tenant: bool) -> None:
    if not per_tenant and len(columns) != 1:
        raise InvalidInput(
            f"table {table.name} needs a primary key of one column, for the aggregate's id"
        )
    has_tenant_name = ["tenant" in column.name.lower() for column in columns]
    if per_tenant and (len(columns) != 2 or has_tenant_name == [False, True]):
        raise InvalidInput(
            f"table {table.name} is for a per_tenant store, so it needs a primary key of two "
            "columns: first the tenant, then the aggregate's id"
        )


def _is_among_keys(columns: list[sa.Column[Any]], dialect: sa.Dialect) -> sa.ColumnElement[bool]:
    if len(columns) == 1:
        return columns[0].in_(sa.bindparam("keys", expanding=True))
    pair = sa.tuple_(*columns)
    keys = sa.bindparam("keys", expanding=True, type_=pair.type)
    if dialect.name != "sqlite":
        return pair.in_(keys)
    # SQLite uses its index for pairs only if they come from a SELECT.
    return pair.in_(sa.select(sa.text("*")).select_from(sa.text(":keys").bindparams(keys)))
