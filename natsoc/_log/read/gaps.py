"""Which missing messages are no loss. Projections, `check`, `export` and `purge` all ask here.

`purge` and `repair` *record* the sequences that they are going to delete, and only then delete
them. A record is one or more markers, and counts from the sequence of its last one.

What a record means to a reader depends on when that reader began:

- One that began after the record leaves its sequences out, whether or not they are deleted yet. So
  it sees nothing of a purged aggregate but `Removed`, also while the purge is under way.
- One that began before it may have had the first events of such an aggregate. It passes only the
  sequences of stores that it does not read, and of torn commits, which count for nobody.

What is left of a commit counts as whole, if all that it lacks can be passed.
"""

import asyncio
from collections.abc import Iterable, Sequence
from heapq import merge
from itertools import pairwise

from pydantic import ValidationError

from natsoc._format.commits import commit_end, commit_start, marker_subject
from natsoc._format.gaps import ANY_STORE, GAPS, NO_STORE, GapMarker, Ranges
from natsoc._format.record import Record, was_sourced
from natsoc._format.subjects import overlap
from natsoc._log.read.reader import Reader
from natsoc._log.read.scan import Scan
from natsoc._telemetry import logger

_SLICE = 10_000
"""How many ranges are merged before other tasks may run."""


class Gaps:
    """The recorded gaps, as one reader sees them. Until its first `read`, it knows of none."""

    def __init__(
        self, reader: Reader, began_at: int, stores: Iterable[str] = (ANY_STORE,), after: int = 0
    ) -> None:
        """The reader began when the stream's head was `began_at`. It reads the stores with these
        filters, from the sequence `after` on."""
        self.passed = Ranges()
        """The sequences that this reader passes over."""
        self.torn = Ranges()
        """The part of `passed` that belongs to torn commits."""
        self.newest = 0
        """The sequence from which the latest record counts."""
        self._reader = reader
        self._began_at = began_at
        self._stores = list(stores)
        self._after = after
        self._read_to = after  # A record comes after all that it names.
        self._parts: dict[str, dict[int, tuple[str, Ranges]]] = {}
        """The parts so far of each record whose last marker has not been read."""
        if reader.stream.starts_at > 1:
            self.passed.add(1, reader.stream.starts_at - 1)

    async def read(self) -> None:
        """Take in the records that are new. If it fails, it has changed nothing."""
        reader = self._reader
        filter = gaps_filter(reader)
        head, newest = await reader.head(filter, reader.deadline())
        scan = Scan(reader, filter, self._read_to, head, newest, is_narrow=True)
        parts = {record: dict(own) for record, own in self._parts.items()}
        found: list[tuple[str, Ranges]] = []
        last = self.newest
        while page := await scan.page(reader.deadline()):
            for message in page:
                marker = self._parse(message)
                if marker is None:
                    continue
                own = parts.setdefault(marker.record, {})
                own[marker.part] = marker.store, self._ranges_in(marker)
                if len(own) == marker.parts:
                    last = message.sequence
                    whole = parts.pop(marker.record).values()
                    found += [part for part in whole if self._may_pass(part[0], last)]
        passed = await _union(self.passed, [ranges for _, ranges in found])
        torn = await _union(self.torn, [ranges for store, ranges in found if store == NO_STORE])
        self.passed = passed
        self.torn = torn
        self.newest = last
        self._parts = parts
        self._read_to = max(self._read_to, head)

    def without(self, records: list[Record]) -> list[Record]:
        """`records` without those that this reader passes over."""
        passed = self.passed
        if not records or records[0].sequence > passed.last:
            return records
        return [record for record in records if record.sequence not in passed]

    def ends(self, record: Record) -> bool:
        """Whether the rest of this record's commit can be passed."""
        return self.passed.covers(record.sequence + 1, commit_end(record))

    def completes(self, commit: Sequence[Record]) -> bool:
        """Whether every message that is missing from this commit can be passed."""
        sequences = [commit_start(commit[0]) - 1, *(record.sequence for record in commit)]
        between = (self.passed.covers(a + 1, b - 1) for a, b in pairwise(sequences))
        return all(between) and self.ends(commit[-1])

    def _may_pass(self, store: str, recorded_at: int) -> bool:
        if recorded_at <= self._began_at or store == NO_STORE:
            return True
        return not any(overlap(store, own) for own in self._stores)

    def _parse(self, message: Record) -> GapMarker | None:
        """The marker in `message`; `None` if it is damaged, or names another stream's sequences."""
        if was_sourced(message) and not self._reader.stream.is_mirror:
            return None
        try:
            marker = GapMarker.model_validate_json(message.data)
        except ValidationError:
            logger.warning("ignoring the damaged record of gaps at sequence %d", message.sequence)
            return None
        stream = self._reader.stream
        is_own = stream.is_mirror or stream.origin.owns(marker.head)
        return marker if is_own and marker.head.sequence < message.sequence else None

    def _ranges_in(self, marker: GapMarker) -> Ranges:
        ranges = Ranges()
        for first, last in marker.ranges:
            if last > self._after:
                ranges.add(first, last)
        return ranges


def gaps_filter(reader: Reader) -> str:
    """A mirror has its origin's sequences, and so goes by that stream's records."""
    stream = reader.stream
    return marker_subject(stream.mirrored or stream.name, GAPS)


async def _union(known: Ranges, more: list[Ranges]) -> Ranges:
    if not more:
        return known
    union = Ranges()
    for count, (first, last) in enumerate(merge(known, *more), 1):
        union.add(first, last)
        if count % _SLICE == 0:
            await asyncio.sleep(0)
    return union
