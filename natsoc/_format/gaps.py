"""The markers that say which sequences were deleted on purpose, and sets of such sequences."""

import math
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Literal, Self

from pydantic import BaseModel, model_validator

from natsoc._format.commits import new_commit_id
from natsoc._format.tokens import Position

GAPS = "gaps"
"""The last token of such a marker's subject."""
ANY_STORE = ">"
"""The `store` of messages that were gone before they were recorded, so that nobody knows whose they
were."""
NO_STORE = ""
"""The `store` of torn commits, which no reader was meant to get."""
MOST_BYTES = 32 * 1024

_FRAME_BYTES = 500
"""What a marker takes beside its store and its ranges, headers included."""


class Ranges:
    """A set of sequences, in 16 bytes for each stretch of them."""

    __slots__ = ("_firsts", "_lasts")

    def __init__(self) -> None:
        self._firsts = array("Q")
        self._lasts = array("Q")

    def add(self, first: int, last: int) -> None:
        """`first` must be no lower than any that was added before."""
        if self._lasts and first <= self._lasts[-1] + 1:
            self._lasts[-1] = max(self._lasts[-1], last)
        else:
            self._firsts.append(first)
            self._lasts.append(last)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self._firsts, self._lasts, strict=True)

    def __len__(self) -> int:
        """How many stretches it has."""
        return len(self._firsts)

    def __contains__(self, sequence: int) -> bool:
        at = bisect_right(self._firsts, sequence)
        return at > 0 and sequence <= self._lasts[at - 1]

    @property
    def count(self) -> int:
        return sum(self._lasts) - sum(self._firsts) + len(self._firsts)

    @property
    def last(self) -> int:
        return self._lasts[-1] if self._lasts else 0

    def sequences(self) -> Iterator[int]:
        for first, last in self:
            yield from range(first, last + 1)

    def lacks(self, first: int, last: int) -> Iterator[tuple[int, int]]:
        """The stretches from `first` to `last` that are not in this set."""
        at = bisect_right(self._lasts, first - 1)
        while at < len(self._firsts) and self._firsts[at] <= last:
            if self._firsts[at] > first:
                yield first, self._firsts[at] - 1
            first = self._lasts[at] + 1
            at += 1
        if first <= last:
            yield first, last

    def covers(self, first: int, last: int) -> bool:
        at = bisect_right(self._firsts, first)
        return first > last or (at > 0 and last <= self._lasts[at - 1])


class GapMarker(BaseModel):
    """One part of a *record of gaps*: all that one run of `purge` or `repair` will delete."""

    format: Literal[1]
    record: str
    part: int
    parts: int
    head: Position
    """The stream's head when the run began. It says which incarnation the sequences belong to."""
    store: str
    """The filter of the store whose events these are; or `ANY_STORE`, or `NO_STORE`."""
    ranges: list[tuple[int, int]]

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        bounds = [1, *chain.from_iterable(self.ranges), self.head.sequence]
        if bounds != sorted(bounds) or not 1 <= self.part <= self.parts:
            raise ValueError("its ranges or its parts are out of order")
        return self


def new_record(head: Position, by_store: Mapping[str, Ranges], max_message: int) -> Iterator[bytes]:
    """The payloads of the markers that make up a new record of gaps."""
    range_bytes = len(f"[{head.sequence},{head.sequence}],")
    longest_store = max((len(store.encode()) for store in by_store), default=0)
    room = min(MOST_BYTES, max_message) - _FRAME_BYTES - longest_store
    size = max(room // range_bytes, 1)
    parts = sum(math.ceil(len(ranges) / size) for ranges in by_store.values())
    record = new_commit_id()
    part = 0
    for store, ranges in by_store.items():
        rest = iter(ranges)
        while some := list(islice(rest, size)):
            part += 1
            marker = GapMarker(
                format=1, record=record, part=part, parts=parts, head=head, store=store, ranges=some
            )
            yield marker.model_dump_json().encode()
