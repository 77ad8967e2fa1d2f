"""The tail of a whole stream, markers included, as a projection reads it.

It scans by itself until it has caught up. It then listens to the log's hub, so that all such tails
share one consumer, and leaves again if it falls far behind.

The hub is trusted only for records that go on from the cursor with no gap. Whenever it differs in
any other way, the tail scans again, and so finds out for itself what is missing or replaced.
"""

import asyncio

from natsoc._errors import Unavailable
from natsoc._format.record import Record, stored_size
from natsoc._log.read.continuity import Replaced
from natsoc._log.read.hub import BUFFER_BYTES, RECORD_BYTES, Hub
from natsoc._log.read.reader import Reader
from natsoc._log.read.tail import Tail
from natsoc._tasks import wake


class WholeTail(Tail):
    part = None

    def __init__(self, hub: Hub, reader: Reader, after: int, time: int) -> None:
        super().__init__(reader, ">", after, time)
        self._hub = hub
        self._is_member = False
        self._buffer: list[Record] = []
        self._bytes = 0
        self._checked = 0
        """The hub's cursor before the last scan that found nothing."""
        self._is_idle = False
        """Whether the hub has found nothing new at the leader, since the last read."""
        self._error: Exception | None = None
        self._changed: asyncio.Future[None] | None = None

    def offer(self, record: Record) -> None:
        self._buffer.append(record)
        self._bytes += stored_size(record) + RECORD_BYTES
        self.head = max(self.head, record.sequence)
        if self._bytes > BUFFER_BYTES and len(self._buffer) > 1:
            self._leave()
        wake(self._changed)

    def note_silence(self, outage: Unavailable | None) -> None:
        if outage:
            self.fail(outage)
        else:
            self._is_idle = True
            wake(self._changed)

    def fail(self, error: Exception) -> None:
        self._leave()
        # A restore may have taken only what this tail has not read. Its own scan will tell.
        self._error = None if isinstance(error, Replaced) else error
        wake(self._changed)

    async def close(self) -> None:
        self._leave()
        await self._hub.wait_until_ended()

    def _leave(self) -> None:
        self._is_member = False
        self._buffer = []
        self._bytes = 0
        self._hub.leave(self)

    def _forget_unread(self) -> None:
        self._scan = None
        self._leave()

    async def _read(self) -> list[Record]:
        while self._is_member and self._era is self._reader.look.era:
            records = [record for record in self._buffer if record.sequence > self.cursor]
            is_idle = self._is_idle
            self._is_idle = False
            if records and records[0].sequence == self.cursor + 1:
                self._buffer = []
                self._bytes = 0
                self._scan = None
                return records
            if self._hub.cursor > max(self.cursor, self._checked):
                break
            if is_idle and self._hub.cursor < self.cursor:  # The stream has become shorter.
                break
            if is_idle:
                return []
            self._changed = asyncio.get_running_loop().create_future()
            await self._changed
        self._notice_restore()
        self._raise_any_error()
        if self._scan and self._scan.last <= self.cursor:
            self._scan = None  # It would end without asking the leader again.
        ahead = self._hub.cursor if self._is_member else 0
        records = await self._catch_up()
        self._checked = 0 if records else ahead
        return records

    def _raise_any_error(self) -> None:
        if error := self._error:
            self._error = None
            raise error

    async def _prepare_to_listen(self) -> None:
        if not self._is_member:
            self._is_member = True
            await self._hub.join(self)
            await self._hub.until_it_has_read()
            self._raise_any_error()
            await self._check_not_replaced(self._reader.deadline())  # before the hub began
