"""A place in a stream, and the token that carries it between services."""

import re
from functools import total_ordering
from hashlib import sha256
from typing import Any, NamedTuple, Self

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from natsoc._errors import InvalidInput

_UNKNOWN = "0" * 8
_TOKEN = r"([0-9a-f]{8})-([0-7][0-9a-f]{15})-([0-9a-f]{8})"


class Origin(NamedTuple):
    """Digests of a stream's name and of its incarnation, which may be unknown."""

    stream: str
    incarnation: str

    @classmethod
    def of(cls, stream: str, incarnation: str | None) -> Self:
        return cls(_digest(stream), _digest(incarnation) if incarnation else _UNKNOWN)

    def same_name(self, position: "Position") -> bool:
        """Whether `position` is from a stream of this name, perhaps an earlier or later one."""
        return self.stream == position._origin.stream

    def owns(self, position: "Position") -> bool:
        """Whether `position` is from this very stream, as far as the incarnations tell."""
        ours = self.incarnation
        theirs = position._origin.incarnation
        may_be_same = ours == theirs or _UNKNOWN in (ours, theirs)
        return may_be_same and self.same_name(position)


def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:8]


@total_ordering
class Position:
    """A place in one stream. Writes and reads return one.

    `str(position)` gives a token to pass between services, and `Position.parse` reads it. Positions
    of one stream can be compared; ordering those of two raises `InvalidInput`.
    """

    __slots__ = ("_origin", "_sequence")

    def __init__(self, _origin: Origin, _sequence: int, /) -> None:
        self._origin = _origin
        self._sequence = _sequence

    @property
    def sequence(self) -> int:
        """The stream sequence of the message at this place."""
        return self._sequence

    @classmethod
    def parse(cls, token: str) -> Self:
        """Read the token that `str(position)` gave. Raises `InvalidInput` for any other text."""
        match = re.fullmatch(_TOKEN, token) if isinstance(token, str) else None
        if not match:
            raise InvalidInput(f"{token!r:.60} is not a position token; pass str(position) whole")
        return cls(Origin(match[1], match[3]), int(match[2], 16))

    def __str__(self) -> str:
        # The sequence comes before the incarnation, so tokens sort whether or not they have one.
        return f"{self._origin.stream}-{self._sequence:016x}-{self._origin.incarnation}"

    def __repr__(self) -> str:
        return f"<Position {self._sequence} {self}>"

    def __hash__(self) -> int:
        return hash((self._origin.stream, self._sequence))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Position):
            return NotImplemented
        return self._sequence == other._sequence and self._origin.owns(other)

    def __lt__(self, other: "Position") -> bool:
        if not isinstance(other, Position):
            return NotImplemented
        if not self._origin.owns(other):
            raise InvalidInput(f"positions {self} and {other} are of different streams")
        return self._sequence < other._sequence

    @classmethod
    def __get_pydantic_core_schema__(cls, _: Any, __: GetCoreSchemaHandler) -> CoreSchema:
        def read(value: Any) -> Position:
            return value if isinstance(value, Position) else cls.parse(value)

        return core_schema.json_or_python_schema(
            json_schema=core_schema.no_info_after_validator_function(
                read, core_schema.str_schema(pattern=f"^{_TOKEN}$")
            ),
            python_schema=core_schema.no_info_plain_validator_function(read),
            serialization=core_schema.to_string_ser_schema(),
        )
