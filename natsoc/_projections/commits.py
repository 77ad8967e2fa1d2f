"""Cutting the unfiltered stream into whole commits, and noticing what is missing from it."""

from typing import NamedTuple

from natsoc._log.record import Record, stamp_of


class Whole(NamedTuple):
    """A commit, or with no records a stretch of the stream that is gone."""

    records: list[Record]
    end: int


class Commits:
    def __init__(self, after: int, *, allow_gaps: bool, mirror: bool) -> None:
        self.gap: tuple[int, int] | None = None
        """The first and last sequence of a gap that is not allowed. Nothing later is returned."""
        self._seen = after
        self._allow_gaps = allow_gaps
        self._mirror = mirror
        self._held: list[Record] = []
        self._held_id = ""
        self._idle = 0

    def add(self, records: list[Record]) -> list[Whole]:
        whole: list[Whole] = []
        self._idle = 0
        for record in records:
            if record.sequence != self._seen + 1 and not self._skip_to(record.sequence - 1):
                break
            self._seen, stamp = record.sequence, stamp_of(record)
            if self._held and (stamp is None or stamp.commit != self._held_id):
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
        # A stream that copies another can stop inside a commit: a mirror for a while, and a
        # filtered source for good.
        self._idle += 1
        return self._release() if self._idle > 1 and not self._mirror else []

    def _skip_to(self, last_missing: int) -> bool:
        if not self._allow_gaps:
            self.gap = (self._seen + 1, last_missing)
        self._seen = last_missing
        return self._allow_gaps

    def _release(self) -> list[Whole]:
        records, self._held = self._held, []
        return [Whole(records, records[-1].sequence)] if records else []
