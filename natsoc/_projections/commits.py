"""Cutting the unfiltered stream into whole commits, and noticing what is missing from it."""

from typing import NamedTuple

from natsoc._format.commits import read_stamp
from natsoc._format.record import Record, was_sourced


class Whole(NamedTuple):
    """A commit, or with no records a stretch of the stream that is gone."""

    records: list[Record]
    end: int


class Commits:
    def __init__(self, after: int, *, allow_gaps: bool, filtered: bool) -> None:
        self.gap: tuple[int, int] | None = None
        """The first and last sequence of a gap that is not allowed. Nothing later is returned."""
        self.torn: Record | None = None
        """The last record of a commit that another follows too early. Nothing later is returned."""
        self._seen = after
        self._allow_gaps = allow_gaps
        self._filtered = filtered
        """Whether the stream mirrors only some subjects of another."""
        self._held: list[Record] = []
        self._held_id = ""
        self._idle = 0

    @property
    def unfinished(self) -> Record | None:
        """The last record so far of a commit whose end has not come."""
        return self._held[-1] if self._held else None

    def add(self, records: list[Record]) -> list[Whole]:
        whole: list[Whole] = []
        self._idle = 0
        for record in records:
            if record.sequence != self._seen + 1 and not self._skip_to(record.sequence - 1):
                break
            self._seen, stamp = record.sequence, read_stamp(record)
            if self._held and (stamp is None or stamp.commit != self._held_id):
                if not (self._allow_gaps or self._may_be_part):
                    self.torn = self.unfinished
                    break
                whole += self._release()
            self._held.append(record)
            if stamp is None or stamp.place == stamp.size or len(self._held) == 1000:
                whole += self._release()
            else:
                self._held_id = stamp.commit
        return whole

    def rest(self, head: int) -> list[Whole]:
        """What is left once the stream's head is reached."""
        if head > self._seen:
            return [*self._release(), Whole([], head)] if self._skip_to(head) else []
        self._idle += 1
        return self._release() if self._idle > 1 and self._may_be_part else []

    @property
    def _may_be_part(self) -> bool:
        """A copy of some subjects can lack the rest of a commit for good."""
        return self._filtered or any(map(was_sourced, self._held))

    def _skip_to(self, last_missing: int) -> bool:
        if not self._allow_gaps:
            self.gap = (self._seen + 1, last_missing)
        self._seen = last_missing
        return self._allow_gaps

    def _release(self) -> list[Whole]:
        records, self._held = self._held, []
        return [Whole(records, records[-1].sequence)] if records else []
