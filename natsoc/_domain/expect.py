"""What a write expects of an aggregate's version."""

from enum import Enum
from typing import Final

from natsoc._checks import check_count


class Expect(Enum):
    ANY = "ANY"
    EXISTS = "EXISTS"

    def __repr__(self) -> str:
        return self.value


ANY: Final = Expect.ANY
"""Append whatever the aggregate's version is."""
EXISTS: Final = Expect.EXISTS
"""Append if the aggregate has any event."""


def check_expect(expect: int | Expect | None) -> int | Expect | None:
    return expect if expect is None or isinstance(expect, Expect) else check_count("expect", expect)


def meets(version: int, expect: int | Expect | None) -> bool:
    return (
        expect is None or expect is ANY or (version > 0 if expect is EXISTS else version == expect)
    )


def expected(expect: int | Expect | None) -> int | None:
    return expect if isinstance(expect, int) else None
