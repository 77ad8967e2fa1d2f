"""Every match after a sequence, once and in order, without end.

Only the cursor says what has been read. History comes by scanning up to the leader's head, and a
consumer then makes new messages arrive at once. Whenever the consumer breaks or falls silent, the
leader is asked again.
"""

import asyncio
from time import monotonic

from natsoc._errors import Rejected, Unavailable
from natsoc._format.record import Record, stored_time
from natsoc._format.subjects import matches
from natsoc._log.read.reader import Head, Reader
from natsoc._log.read.scan import Pages, Scan
from natsoc._tasks import clean_up
from natsoc._telemetry import logger
from natsoc._time import Deadline
from natsoc._wire.consumer import Consumer
from natsoc._wire.denials import Denied

_POLL_SECONDS = 0.2


class Tail:
    def __init__(self, reader: Reader, filter: str, after: int, time: int | None) -> None:
        """`time` is when the message at `after` was stored: 0 if unknown, `None` if absent."""
        self.cursor = after  # Every match up to here has been returned.
        self.head = 0  # the newest sequence heard of
        self._reader = reader
        self._filter = filter
        self._era = reader.look.era
        self._last_read: tuple[int, Record | int] | None = None
        if after and time is not None:
            self._last_read = after, time
        self._scan: Pages | None = None
        self._consumer: Consumer | None = None
        self._last_look: tuple[Record | None, Head] | None = None
        """From the last search for the head: the stream's newest record, and the filter's head."""
        self._polling = False
        self._failures = 0
        """How many consumers in a row were refused, or never worked."""
        self._next_consumer_at = 0.0

    async def next(self) -> list[Record]:
        """The next records, markers included; none when the cursor is at the leader's head."""
        self._notice_restore()
        if records := await self._read():
            self.cursor = records[-1].sequence
            self._last_read = self.cursor, records[-1]
            self.head = max(self.head, self.cursor)
            self._reader.note_seen(self.cursor)  # A handler's loads then include its event.
        return records

    async def close(self) -> None:
        if self._consumer:
            consumer = self._consumer
            self._consumer = None
            await clean_up(consumer.delete())

    def _notice_restore(self) -> None:
        if self._era is not self._reader.look.era:
            self._era = self._reader.look.era
            self._forget_unread()

    def _forget_unread(self) -> None:
        """What was fetched ahead before a restore may no longer be in the stream."""
        self._scan = None
        self._drop_consumer(failed=False)

    async def _read(self) -> list[Record]:
        records = await self._listen() if self._consumer else []
        return records or await self._catch_up()

    async def _listen(self) -> list[Record]:
        while self._consumer and (records := await self._consumer.take()):
            if records[-1].sequence > self.cursor:
                return [record for record in records if record.sequence > self.cursor]
        return []

    async def _catch_up(self) -> list[Record]:
        reader = self._reader
        if self._scan is None:
            if self._polling:
                await asyncio.sleep(_POLL_SECONDS)
            deadline = reader.deadline()
            await self._check_not_replaced(deadline)
            self.head, newest = await self._find_head(deadline)
            if self._consumer and (self._consumer.broken or self.head > self.cursor):
                self._drop_consumer(failed=self._consumer.broken)
            self._scan = self._start_scan(newest)
        scan = self._scan
        self._scan = None  # After a failure, start again from the cursor.
        if records := await scan.page(reader.deadline()):
            # The caller may have paused through a restore since the last page.
            await self._check_not_replaced(reader.deadline())
            self._scan = scan
            return records
        self.cursor = max(self.cursor, scan.last)
        await self._prepare_to_listen()
        return []

    def _start_scan(self, newest: Record | None) -> Pages:
        return Scan(self._reader, self._filter, self.cursor, self.head, newest)

    async def _prepare_to_listen(self) -> None:
        if self._consumer is None:
            if self._reader.api.gets_one_reply or monotonic() < self._next_consumer_at:
                self._polling = True
            else:
                await self._start_consumer()

    async def _find_head(self, deadline: Deadline) -> Head:
        """The filter's head. For a wildcard the server looks through every subject under it, so an
        idle feed first asks whether the stream has changed at all.
        """
        reader = self._reader
        filter = self._filter
        if filter == ">" or not (filter[-1] == ">" or "*" in filter):
            return await reader.head(filter, deadline)
        head = await reader.head(">", deadline)
        _, newest = head
        if not newest or not matches(filter, newest.subject):
            if self._last_look and newest and self._last_look[0] == newest:
                return self._last_look[1]
            head = await reader.head(filter, deadline)
        self._last_look = newest, head
        return head

    async def _start_consumer(self) -> None:
        consumer = self._consumer = Consumer(self._reader.api, self._filter)
        try:
            briefly = Deadline.after(self._reader.connection.max_silence)
            await consumer.create(self.cursor + 1, briefly)
            await self._check_not_replaced(self._reader.deadline())
            self._polling = False
        except BaseException as error:
            self._drop_consumer(failed=isinstance(error, Rejected))
            if isinstance(error, Denied) or not isinstance(error, Unavailable | Rejected):
                raise
            if not self._polling:
                logger.warning("polling stream %s for now: %s", self._reader.stream.name, error)
            self._polling = True

    def _drop_consumer(self, failed: bool) -> None:
        if self._consumer:
            self._consumer.delete()
            if self._consumer.has_worked:
                self._failures = 0
            elif failed:
                self._failures += 1
            if self._failures > 1:  # A limit is in the way, and asking at once only adds load.
                self._next_consumer_at = monotonic() + min(self._failures**2, 30)
        self._consumer = None

    async def _check_not_replaced(self, deadline: Deadline) -> None:
        if self._last_read:
            sequence, seen = self._last_read
            time = stored_time(seen) if isinstance(seen, Record) else seen
            await self._reader.check_not_replaced(sequence, time, deadline)
