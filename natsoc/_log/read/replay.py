"""Reading history up to the newest message."""

from datetime import datetime
from typing import Self

from natsoc._checks import check_count, check_time
from natsoc._errors import InvalidInput
from natsoc._format.commits import count_until
from natsoc._format.record import Record, stored_time, was_ingested
from natsoc._format.subjects import MARKERS, check_filter
from natsoc._format.times import to_nanoseconds
from natsoc._format.tokens import Position
from natsoc._log.guard import Guard
from natsoc._log.read.reader import Reader
from natsoc._log.read.scan import Scan
from natsoc._log.read.tears import count_sound
from natsoc._time import Deadline
from natsoc._wire.stream_api import first_since


class Replay:
    """A log's messages up to the newest. `Log.replay` makes one.

    Iterate over its records with `async for`. Afterwards, `guard` is the guard for the next write.
    """

    def __init__(
        self,
        _reader: Reader,
        filter: str | None,
        after: Position | int | None,
        since: datetime | None,
        until: Position | int | datetime | None,
        limit: int | None,
        at_least: Position | None,
        /,
    ) -> None:
        stream = _reader.stream
        self._reader = _reader
        self._filter = ">" if filter is None else check_filter(filter)
        self._after = stream.check_place("after", after)
        self._since = None if since is None else check_time("since", since)
        self._found_since = True
        """Whether the server told where `since` begins."""
        self._limit = None if limit is None else check_count("limit", limit)
        self._floor = stream.check_position(at_least)
        self._until_time = check_time("until", until) if isinstance(until, datetime) else None
        self._until: int | None = None
        if until is not None and not isinstance(until, datetime):
            self._until = stream.check_place("until", until)
            if isinstance(until, Position):
                self._floor = max(self._floor, self._until)
        self._scan: Scan | None = None
        self._head = 0
        self._newest: Record | None = None
        self._unchecked = False
        """Whether the stream may have been restored from a backup since the first page."""
        self._page: list[Record] = []
        self._selected: list[Record] = []
        """The records that are handed out next, once their commits are known not to be torn."""
        self._pending: list[Record] = []
        self._previous: Record | None = None
        self._cut = False
        """Whether `until` or `limit` has left records out."""
        self._busy = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Record:
        if not self._pending:
            if self._busy:
                raise InvalidInput("two tasks are reading one replay; give each its own")
            self._busy = True
            try:
                await self._fill()
            finally:
                self._busy = False
        return self._pending.pop()

    @property
    def guard(self) -> Guard:
        """The guard for a write that rests on all of this history.

        It raises `InvalidInput` unless the replay has been read up to the newest match.
        """
        in_hand = self._page or self._selected or self._pending
        unread = in_hand or self._cut or (self._unchecked and self._newest)
        if not self._scan or unread or self._scan.cursor < self._head:
            raise InvalidInput(
                f"the replay of {self._filter} has not reached the newest message, so a write "
                "cannot rest on it; read it to the end, without until or limit"
            )
        return Guard(self._filter, self._head)

    async def _fill(self) -> None:
        deadline = self._reader.deadline()
        if self._scan is None:
            self._scan = await self._begin(deadline)
        scan = self._scan
        while not self._selected:
            if not (self._page or self._cut or self._limit == 0):
                # Between two pages the caller may have paused through a restore.
                self._unchecked |= self._after < scan.cursor < scan.last
                self._page = await scan.page(deadline, self._limit)
            if self._unchecked and self._newest and (not self._page or scan.cursor >= scan.last):
                sequence = self._newest.sequence
                time = stored_time(self._newest)
                await self._reader.check_not_replaced(sequence, time, deadline)
                self._unchecked = False
            if not self._page:
                raise StopAsyncIteration
            self._selected = self._select(self._page)
            self._page = []
            deadline = self._reader.deadline()  # A page with nothing to return is progress too.
        count = await count_sound(self._reader, self._selected)
        self._pending = self._selected[:count][::-1]
        del self._selected[:count]

    async def _begin(self, deadline: Deadline) -> Scan:
        reader = self._reader
        after = self._after
        self._head, newest = await reader.head(self._filter, deadline, self._floor)
        await reader.check_fit(deadline)
        self._newest = newest
        if self._since and self._head > after:
            after = max(after, await self._last_before(self._since, deadline))
        last = self._head if self._until is None else min(self._until, self._head)
        self._after = after
        return Scan(reader, self._filter, after, last, newest)

    async def _last_before(self, since: datetime, deadline: Deadline) -> int:
        """The last sequence before `since`; 0 if the server's answer cannot be confirmed.

        The server's search by time passes over messages that it cannot read. Only the message just
        before its answer shows that it has passed over none.
        """
        (first,) = await self._reader.ask([first_since(since)], deadline, self._head)
        end = first.sequence - 1 if first else self._head
        last = None if first else self._newest
        if end and not last:
            last = await self._reader.record_at(end, deadline, self._head)
        self._found_since = stored_time(last) < to_nanoseconds(since) if last else end == 0
        return end if self._found_since else 0

    def _select(self, records: list[Record]) -> list[Record]:
        records = [record for record in records if not record.subject.startswith(MARKERS)]
        if since := self._since:
            # An ingested record keeps its first time, which the server's search knows nothing of.
            records = [
                record
                for record in records
                if (self._found_since and not was_ingested(record)) or record.time >= since
            ]
        count = len(records)
        if self._until_time and records:
            count = count_until(records, self._until_time, self._previous)
            self._previous = records[-1]
        if self._limit is not None:
            count = min(count, self._limit)
            self._limit -= count
        self._cut = count < len(records)
        return records[:count]
