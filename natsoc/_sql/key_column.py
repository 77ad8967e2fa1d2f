"""One column of a row's key, which holds an aggregate's id or its tenant.

No two ids may lead to the same value in the column, or two aggregates would share a row.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from natsoc._errors import InvalidInput
from natsoc._format.headers import plain


class BadKey(InvalidInput):
    """An id cannot have a row of its own, since the key cannot hold it or tell it from another."""


class KeyColumn:
    def __init__(self, column: sa.Column[Any], dialect: sa.Dialect, holds: str) -> None:
        self.column = column
        self._holds = holds
        self._dialect = dialect
        self._decorators: list[sa.TypeDecorator[Any]] = []
        kind = column.type
        while isinstance(kind, sa.TypeDecorator):
            self._decorators.append(kind)
            kind = kind.load_dialect_impl(dialect)
        self._is_padded = isinstance(kind, sa.CHAR | sa.NCHAR) and dialect.name == "postgresql"
        self._parse: Callable[[str], object] = str
        if isinstance(kind, sa.Integer):
            self._parse = _integer
        elif isinstance(kind, sa.Uuid):
            self._parse = UUID if kind.as_uuid else lambda id: str(UUID(id))
        self.is_plain_text = False
        """Whether the database has said that the column holds text, and compares it exactly."""

    def value_of(self, id: str) -> object:
        """The column's value for an id. Raises `BadKey` if the id does not fit the column."""
        if self._takes_text(id):
            return id
        with suppress(ValueError):
            value = self._parse(id)
            if str(value) == id:  # Else `007` and `7` would share a row.
                return value
        raise BadKey(
            f"the {self._holds} {id!r} does not fit the key {self.column}, which is "
            f"{self.column.type}; let row give None for it, or park or skip its events"
        )

    def tells_apart(self, ids: Iterable[str]) -> bool:
        """Whether it is certain that no other id leads to the row of one of these.

        It may not be: text can have a collation that ignores case, and a `VARCHAR(n)` drops
        trailing spaces.
        """
        if self._decorators:
            return False
        if self._parse is not str:
            return True
        return self.is_plain_text and not any(id[-1] == " " for id in ids)

    def text_of(self, stored: object) -> str | None:
        """The text of a value from the column. `None` if a decorator has made it an object."""
        if not isinstance(stored, str | int | UUID):
            return None
        text = plain(stored) if isinstance(stored, str) else str(stored)
        return text.rstrip(" ") if self._is_padded else text

    def spellings(self, id: str) -> list[str]:
        """The texts that the column may give back for this id.

        A `TypeDecorator` may change an id as it is stored, and not change it back. The changed text
        counts only if that text, used as an id itself, would not lead to the same value.
        """
        bound = self._bind(id)
        return [id] if self._bind(str(bound)) == bound else [id, str(bound)]

    def _takes_text(self, id: str) -> bool:
        """Whether the id can be passed as text: the column or one of its decorators takes that."""
        bound = self._bind(id)
        return bound is not None and (self._parse is str or not isinstance(bound, str))

    def _bind(self, id: str) -> object:
        """What the column's decorators make of an id; `None` if they refuse it."""
        value: object = id
        try:
            for decorator in self._decorators:
                with suppress(NotImplementedError):
                    value = decorator.process_bind_param(value, self._dialect)
        except Exception:
            return None
        return value


def _integer(id: str) -> int:
    number = int(id)
    if not -(2**63) <= number < 2**63:
        raise ValueError
    return number
