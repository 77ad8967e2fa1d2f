"""Reading the whole stream as whole commits, for as long as nothing is lost from it.

The source reads every message, also those of other stores, so a jump in the sequences shows a loss.
`Gaps` says which missing messages are no loss, and which present ones are left out.
"""

from itertools import pairwise
from typing import NamedTuple

from natsoc._errors import HistoryLost
from natsoc._format.commits import commit_end, stands_alone
from natsoc._format.record import Locator, Record, locator_of, was_sourced
from natsoc._log.read.commits import Grouper, describe_tear, is_torn
from natsoc._projections.state import ProjectionState
from natsoc._projections.stores import Leg


class CommitPage(NamedTuple):
    """Whole commits."""

    records: list[Record]
    befores: list[Locator]
    """For each record, the end of the commit before its own."""
    end: Locator
    """How far the page reaches: beyond its last record, if the messages after that were deleted."""


class CommitSource:
    def __init__(self, state: ProjectionState, leg: Leg) -> None:
        after = leg.start
        self._session = state.session
        self._name = state.name
        self._seen = after.sequence
        self._end = Locator(after.sequence, after.time)
        """The end of the last whole commit."""
        self.tail = state.session.whole_tail(self._seen, after.time)
        self._ahead = after.ahead
        self._allow_gaps = state.definition.allow_gaps
        self._drops_torn = state.definition.drops_torn
        stores = [codec.layout.every for codec in leg.codecs.values()]
        self._gaps = state.session.gaps(after.first_head, stores, after.sequence)
        self._has_read_gaps = False
        self._held: list[Record] = []
        """The records in hand, kept if the gaps cannot be read, as the tail has moved on."""
        self._mirrors_part = state.session.stream.mirrors_part
        self._grouper = Grouper()
        self._idle_reads = 0
        self._lost = ""
        """Why nothing after the commits that were last returned can be trusted."""

    async def next(self) -> CommitPage | None:
        """Return the next whole commits, if there are any.

        Call `check` after each call. The commits that this returned are sound even if `check`
        raises.
        """
        if self._ahead:  # After a restore, new events could pass for the finished ones.
            deadline = self._session.deadline()
            await self._session.reader.check_not_replaced(
                self._ahead.sequence, self._ahead.time, deadline
            )
            self._ahead = None
        records = await self._read()
        self._idle_reads = 0 if records else self._idle_reads + 1
        start = self._end
        page = CommitPage([], [], start)
        for record in self._gaps.without(records):
            if record.sequence != self._seen + 1 and not self._skip_to(record.sequence - 1):
                break
            self._seen = record.sequence
            if not self._grouper.unfinished and stands_alone(record):
                page.records.append(record)
                page.befores.append(self._end)
                self._end = locator_of(record)
                continue
            self._add(page, self._group(record))
            if self._lost:
                break
        deleted = False
        if not records and self.tail.cursor > self._seen:
            deleted = self._skip_to(self.tail.cursor)
        if deleted or self._has_waited_in_vain():
            self._add(page, self._grouper.flush())
        if deleted:
            self._end = Locator(self._seen)
        return None if self._end is start else page._replace(end=self._end)

    async def check(self) -> None:
        """Raise `HistoryLost` if messages are missing after the commits from `next`."""
        if self._lost:
            raise HistoryLost(self._lost)
        unfinished = self._grouper.unfinished
        if self._idle_reads and unfinished:
            await self._session.check_not_torn(unfinished[-1], self._session.deadline())

    async def _read(self) -> list[Record]:
        if not self._held:
            self._held = await self.tail.next()
        records = self._held
        if not self._has_read_gaps or (not self._allow_gaps and self._lacks_some(records)):
            await self._gaps.read()
            self._has_read_gaps = True
        self._held = []
        return records

    def _lacks_some(self, records: list[Record]) -> bool:
        """Whether a message up to the tail's cursor is missing, and no known gap excuses it."""
        if self.tail.cursor - self._seen <= len(records):
            return False
        sequences = [self._seen, *(record.sequence for record in records), self.tail.cursor + 1]
        return not all(self._gaps.passed.covers(a + 1, b - 1) for a, b in pairwise(sequences))

    def _add(self, page: CommitPage, commits: list[list[Record]]) -> None:
        for commit in commits:
            page.records.extend(commit)
            page.befores.extend([self._end] * len(commit))
            self._end = locator_of(commit[-1])

    def _has_waited_in_vain(self) -> bool:
        """Whether to stop waiting for the rest of a commit.

        A copy of only some subjects can lack that rest for good. So the part that is there is
        handled after two idle reads, which take about three seconds.
        """
        is_idle = self._idle_reads > 1 and not self._lost
        return is_idle and (self._mirrors_part or any(map(was_sourced, self._grouper.unfinished)))

    def _group(self, record: Record) -> list[list[Record]]:
        """Add a record to the grouper, and return the commits that this ends.

        If the record shows that the commit before it is torn, that is a loss, unless `allow_gaps`.
        """
        held = self._grouper.unfinished[-1:]
        ended = self._grouper.add(record)
        is_cut_short = held and ended and ended[0][-1] is held[0]
        # Beyond the commit's end, its rest lay in a gap that has been passed.
        is_in_its_place = is_cut_short and record.sequence <= commit_end(held[0])
        if not is_in_its_place or self._mirrors_part or not is_torn(held[0], record, self._seen):
            return ended
        if self._allow_gaps:
            return ended[1:] if self._drops_torn else ended
        self._lost = str(describe_tear(self._session.stream.name, held[0]))
        return []

    def _skip_to(self, last_missing: int) -> bool:
        """Move past missing messages. Returns `False`, and notes the loss, if they are needed."""
        may_pass = self._allow_gaps or self._gaps.passed.covers(self._seen + 1, last_missing)
        if not may_pass:
            self._lost = (
                f"stream {self._session.stream.name} lacks sequences {self._seen + 1} to "
                f"{last_missing}, which projection {self._name} has not seen; restore them, or "
                "pass allow_gaps=True; if `natsoc purge` or `natsoc repair` has recorded them, "
                "reset it (docs/stored-data.md)"
            )
        self._seen = last_missing
        return may_pass
