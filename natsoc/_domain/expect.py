"""What a write expects of an aggregate's version."""

from enum import Enum
from typing import Final

from natsoc._errors import NoSuchAggregate, WrongVersion
from natsoc._format.tenants import own_id, quoted


class Expect(Enum):
    """The type of `ANY` and `EXISTS`, which `expect=` takes in place of a version."""

    ANY = "ANY"
    EXISTS = "EXISTS"

    def __repr__(self) -> str:
        return self.value


ANY: Final = Expect.ANY
"""Append whatever the aggregate's version is."""
EXISTS: Final = Expect.EXISTS
"""Append if the aggregate has any event."""


def check_version(
    store: str, id: str, filter: str, expect: int | Expect | None, version: int
) -> None:
    if expect is None or expect is ANY:
        return
    holds = version > 0 if expect is EXISTS else version == expect
    if not holds:
        raise wrong_version(store, id, filter, expect, version)


def wrong_version(
    store: str, id: str, filter: str, expect: int | Expect, version: int
) -> WrongVersion:
    expected = expect if isinstance(expect, int) else None
    wanted = "to exist" if expected is None else f"at version {expected}"
    kind = NoSuchAggregate if expected is None else WrongVersion
    cure = "check its id, or create it first" if expected is None else "load it and decide again"
    return kind(
        f"{store} {quoted(id)} was expected {wanted} but is at version {version}, so nothing "
        f"was stored; {cure}",
        filter=filter,
        expected=expected,
        actual=version,
        aggregate_id=own_id(id),
    )
