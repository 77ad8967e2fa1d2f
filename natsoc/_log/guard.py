"""The condition on a write."""

from dataclasses import dataclass
from typing import Self

from natsoc._checks import check_count
from natsoc._errors import Conflict
from natsoc._format.subjects import check_filter


@dataclass(frozen=True, slots=True)
class Guard:
    """A condition on a write: the newest message that matches `filter` has this stream `sequence`.

    A `sequence` of 0 says that no message matches. On a cluster, all writers under a wildcard guard
    must use the identical filter: the server does not see a write in flight that is unguarded, or
    guarded by another string.
    """

    filter: str
    sequence: int

    def __post_init__(self) -> None:
        filter = check_filter(self.filter)
        sequence = check_count("a guard's sequence", self.sequence)
        if filter is not self.filter or sequence is not self.sequence:  # members of an enum
            object.__setattr__(self, "filter", filter)
            object.__setattr__(self, "sequence", sequence)

    @classmethod
    def stream(cls, sequence: int) -> Self:
        """A guard that the stream's newest message, on any subject, has this sequence."""
        return cls(">", sequence)


def stale_guard(filter: str, expected: int, actual: int) -> Conflict:
    return Conflict(
        f"guard {filter} expected sequence {expected} but found {actual}, so nothing was stored; "
        "read again and decide again",
        filter=filter,
        expected=expected,
        actual=actual,
    )
