"""An aggregate's id, or its tenant, in a column of its row's key. No two may lead to one value."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from natsoc._errors import InvalidInput
from natsoc._format.headers import plain


class BadKey(InvalidInput):
    """An id can have no row of its own."""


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
        """Whether the database has said so."""

    def value_of(self, id: str) -> object:
        """It raises `BadKey` if there is none."""
        if self._takes_text(id):
            return id
        with suppress(ValueError):
            if str(value := self._parse(id)) == id:  # Else `007` and `7` would share a row.
                return value
        raise BadKey(
            f"the {self._holds} {id!r} does not fit the key {self.column}, which is "
            f"{self.column.type}; let row give None for it, or park or skip its events"
        )

    def tells_apart(self, ids: Iterable[str]) -> bool:
        """Whether it is known that no other id leads to their rows.

        Text may have a collation that ignores case, and a `VARCHAR(n)` drops trailing spaces.
        """
        if self._decorators:
            return False
        is_text = self._parse is str
        return not is_text or (self.is_plain_text and not any(id[-1] == " " for id in ids))

    def text_of(self, stored: object) -> str | None:
        """Of a value that the column gives back. `None` for an object of a decorator's own."""
        if not isinstance(stored, str | int | UUID):
            return None
        text = plain(stored) if isinstance(stored, str) else str(stored)
        return text.rstrip(" ") if self._is_padded else text

    def spellings(self, id: str) -> list[str]:
        """A decorator may change an id with no way back. But no id may lead where it does."""
        bound = self._bind(id)
        return [id] if self._bind(str(bound)) == bound else [id, str(bound)]

    def _takes_text(self, id: str) -> bool:
        """Whether its decorators turn the id into what the column holds."""
        bound = self._bind(id)
        return bound is not None and (self._parse is str or not isinstance(bound, str))

    def _bind(self, id: str) -> object:
        """What its decorators make of it; `None` if they refuse it."""
        value: object = id
        try:
            for decorator in self._decorators:
                with suppress(NotImplementedError):
                    value = decorator.process_bind_param(value, self._dialect)
        except Exception:
            return None
        return value


def _integer(id: str) -> int:
    if not -(2**63) <= (number := int(id)) < 2**63:
        raise ValueError
    return number
