"""Reading a range of the stream in pages."""

from typing import Protocol

from natsoc._format.record import Record
from natsoc._format.subjects import matcher
from natsoc._log.read.reader import Reader
from natsoc._time import Deadline
from natsoc._wire.stream_api import PAGE_MESSAGES, Page

_LONGEST_RUN = 256
_LONG = 10_000
"""A scan over more sequences than this may do its own filtering."""
_SAMPLE = 64
"""The size of such a scan's first page, which shows how dense the matches are."""
_MANY_SUBJECTS = 200_000
_MESSAGES_PER_SCALE = 400_000
_LARGEST_SCALE = 8


class Pages(Protocol):
    """What a tail needs of a `Scan`. The layer above may know a cheaper way to some records."""

    last: int

    async def page(self, deadline: Deadline) -> list[Record]: ...


class Scan:
    """The matches of a filter between two sequences, a page at a time and one page ahead.

    `last` must be a sequence that the leader has reported. Abandoning a scan leaves nothing behind.

    For each filtered page the server counts the matches that are left, subject by subject. So where
    much of the stream matches, a long scan asks for all, and filters them itself.
    """

    def __init__(
        self,
        reader: Reader,
        filter: str,
        after: int,
        last: int,
        newest: Record | None = None,
        *,
        is_narrow: bool = False,
        page_scale: int = 1,
    ) -> None:
        self.cursor = after
        self.last = last
        self._reader = reader
        self._filter = filter
        self._newest = newest
        self._page_scale = page_scale
        self._ahead: Page | None = None
        may_be_wide = filter != ">" and (filter[-1] == ">" or "*" in filter) and not is_narrow
        is_long = may_be_wide and last - after > _LONG
        self._matches = matcher([filter]) if is_long else None
        self._is_dense = is_long
        self._is_sampling = is_long
        self._leader_run = 1
        """How many records to take from the leader. It doubles while replicas give nothing."""

    async def page(self, deadline: Deadline, wanted: int | None = None) -> list[Record]:
        """The next records, markers included; none at the end. `wanted` limits reading ahead."""
        if self.cursor >= self.last:
            return []
        while True:
            if self._newest and self._newest.sequence == self.cursor + 1:
                records = read = [self._newest]
            else:
                read = await self._from_replica(deadline, wanted)
                read = read or await self._from_leader(deadline)
                records = self._select(read)
            cursor = read[-1].sequence if read else self.last
            wants_more = cursor < self.last and (wanted is None or wanted > len(records))
            if wants_more and self._leader_run == 1:
                ahead = self._start(cursor, Deadline.after(deadline.seconds), wanted)
                await self._reader.connection.drained()  # before the caller takes the CPU
                self._ahead = ahead
            self.cursor = min(cursor, self.last)
            if cursor > self.last:
                return [record for record in records if record.sequence <= self.last]
            if records or cursor == self.last:
                return records

    def _select(self, read: list[Record]) -> list[Record]:
        """The records that match. Their share decides who filters the next page."""
        if not self._matches or not read:
            return read
        records = read
        if self._is_dense:
            records = [record for record in read if self._matches(record.subject)]
        share = 1 / 8 if self._reader.stream.subject_count > _MANY_SUBJECTS else 3 / 4
        self._is_dense = len(records) >= share * (read[-1].sequence - self.cursor)
        self._is_sampling = False
        return records

    def _start(self, after: int, deadline: Deadline, wanted: int | None) -> Page:
        scale = self._scale_after(after)
        count = min(self.last - after, wanted or scale * PAGE_MESSAGES)
        filter = ">" if self._is_dense else self._filter
        count = _SAMPLE if self._is_sampling else count
        return self._reader.api.start_page(filter, after + 1, count, deadline, scale)

    def _scale_after(self, after: int) -> int:
        """How many times the usual size a page should have.

        In a stream with gaps, the server visits every later file for each page, to count what is
        left. Pages grow with that work, so that a message costs about the same in any stream.
        """
        stream = self._reader.stream
        left = 0 if stream.is_gapless else min(stream.last_sequence - after, stream.messages)
        return max(self._page_scale, min(left // _MESSAGES_PER_SCALE, _LARGEST_SCALE))

    async def _from_replica(self, deadline: Deadline, wanted: int | None) -> list[Record]:
        if self._reader.api.gets_one_reply:
            self._ahead = None
            self._leader_run = _LONGEST_RUN
            return []
        page = self._ahead or self._start(self.cursor, deadline, wanted)
        self._ahead = None
        await page.done
        records = self._reader.api.read_page(page)
        self._leader_run = 1 if records else min(self._leader_run * 2, _LONGEST_RUN)
        return records

    async def _from_leader(self, deadline: Deadline) -> list[Record]:
        """The leader gives one message a round trip, so replicas are soon asked again."""
        records: list[Record] = []
        cursor = self.cursor
        size = 0
        while cursor < self.last and len(records) < self._leader_run and size < 2**20:
            record = await self._reader.next_match(self._filter, cursor, deadline, self.last)
            if record is None:
                break
            records.append(record)
            cursor = record.sequence
            size = size + len(record.data)
            if deadline.remaining < deadline.seconds / 2:
                break
        return records
