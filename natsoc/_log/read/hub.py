"""Many readers on one consumer.

Each feed or projection reads its history by itself. New messages come from a hub, which follows a
filter that covers them all. A member that falls too far behind reads history again.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextvars import Context
from typing import Protocol

import anyio

from natsoc._errors import Unavailable
from natsoc._format.record import Record, stored_size, stored_time
from natsoc._log.read.reader import Head, Reader
from natsoc._log.read.scan import Pages
from natsoc._log.read.tail import Tail
from natsoc._telemetry import logger
from natsoc._time import AFTER_OUTAGE, Deadline, RetryLoop
from natsoc._wire.denials import Denied

BUFFER_BYTES = 512 * 1024
RECORD_BYTES = 200
"""What a record takes in memory, beside its stored size."""


PartsOf = Callable[[str], Iterable[str]]
"""Gives the filters, narrower than the hub's, that members may follow and that match a subject."""
PartPages = Callable[[int, Record], Pages]
"""Gives a part's records after a sequence, up to its newest, more cheaply than a scan."""


class Member(Protocol):
    @property
    def part(self) -> str | None:
        """The member's own filter; `None` if it wants all that the hub has."""

    def offer(self, record: Record) -> None: ...

    def note_silence(self, outage: Unavailable | None) -> None:
        """Tell a member that wants all: the leader has nothing new, or cannot be reached."""

    def fail(self, error: Exception) -> None:
        """Tell a member that the hub has ended with `error`, and has dropped it."""


class Hub:
    """Follows `filter` while it has members, and offers each of them its records."""

    def __init__(self, reader: Reader, filter: str, parts_of: PartsOf = lambda _: ()) -> None:
        self.cursor = 0
        """Its members are offered every record after this sequence."""
        self._reader = reader
        self.filter = filter
        self._parts_of = parts_of
        self._members: dict[str | None, set[Member]] = {}  # by part
        self._task: asyncio.Task[None] | None = None
        self._ending: set[asyncio.Task[None]] = set()
        self._begun = asyncio.Event()
        self._has_read = asyncio.Event()

    async def join(self, member: Member) -> None:
        """From now on the member is offered every record of its part that a scan would miss."""
        self._members.setdefault(member.part, set()).add(member)
        if self._task is None:
            self._begun = asyncio.Event()
            self._has_read = asyncio.Event()
            self._task = asyncio.create_task(self._run(), name="natsoc feeds", context=Context())
        await self._begun.wait()

    async def until_it_has_read(self) -> None:
        """Wait until the hub's first read has ended, which shows whether it may have a consumer."""
        await self._has_read.wait()

    def leave(self, member: Member) -> None:
        members = self._members.get(member.part, set())
        members.discard(member)
        if not members:
            self._members.pop(member.part, None)
        task = self._task
        if task and not self._members:
            self._task = None
            self._begun.set()
            self._has_read.set()
            self._ending.add(task)
            task.add_done_callback(self._ending.discard)
            task.cancel()

    async def wait_until_ended(self) -> None:
        """If the last member has left, wait until the hub's consumer is deleted."""
        if self._ending:
            with anyio.CancelScope(shield=True):
                await asyncio.wait(self._ending)

    async def _run(self) -> None:
        reader = self._reader
        begun = self._begun
        has_read = self._has_read
        try:
            self.cursor, newest = await reader.head(self.filter, reader.deadline())
            tail = Tail(reader, self.filter, self.cursor, stored_time(newest) if newest else None)
            begun.set()
            try:
                await self._follow(tail)
            finally:
                await tail.close()
        except Exception as error:
            if self._task is asyncio.current_task():
                members = [member for part in self._members.values() for member in part]
                self._members = {}
                self._task = None
                for member in members:
                    member.fail(error)
        finally:
            begun.set()
            has_read.set()

    async def _follow(self, tail: Tail) -> None:
        retries = RetryLoop(AFTER_OUTAGE)
        async for _ in retries:
            try:
                records = await tail.next()
            except Unavailable as error:
                if isinstance(error, Denied) or self._reader.connection.closed:
                    raise
                logger.warning("still following %s: %s", self.filter, error)
                self._note_silence(error)
                continue
            retries.reset()
            self._has_read.set()
            self.cursor = tail.cursor
            for record in records:
                for part in (*self._parts_of(record.subject), None):
                    for member in tuple(self._members.get(part, ())):
                        member.offer(record)
            if not records:
                self._note_silence(None)

    def _note_silence(self, outage: Unavailable | None) -> None:
        for member in tuple(self._members.get(None, ())):
            member.note_silence(outage)


class SharedTail(Tail):
    """A tail that gets new messages from a hub. Its filter is the hub's, or a part of that."""

    def __init__(
        self,
        hub: Hub,
        pages: PartPages | None,
        reader: Reader,
        filter: str,
        after: int,
        time: int | None,
    ) -> None:
        super().__init__(reader, filter, after, time)
        self.part = None if filter == hub.filter else filter
        self._pages = pages
        self._hub = hub
        self._buffer: list[Record] | None = None
        """The records that the hub has offered; `None` if some may have been missed."""
        self._bytes = 0
        self._is_live = False
        """Whether it has read all that came before the buffer."""
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    def offer(self, record: Record) -> None:
        if self._buffer is not None:
            self._buffer.append(record)
            self._bytes += stored_size(record) + RECORD_BYTES
            if self._bytes > BUFFER_BYTES and len(self._buffer) > 1:
                self._buffer = None
            self._changed.set()

    def note_silence(self, outage: Unavailable | None) -> None:
        """A feed keeps waiting, whether the stream is idle or out of reach."""

    def fail(self, error: Exception) -> None:
        self._buffer = None
        self._error = error
        self._changed.set()

    async def close(self) -> None:
        self._buffer = None
        self._changed.set()
        self._hub.leave(self)
        await self._hub.wait_until_ended()

    def _forget_unread(self) -> None:
        self._buffer = None

    async def _read(self) -> list[Record]:
        if error := self._error:
            self._error = None
            raise error
        if self._buffer is None:
            self._buffer = []
            self._bytes = 0
            self._is_live = False
            self._scan = None
            try:
                await self._hub.join(self)
            except BaseException:
                self._buffer = None
                raise
            return []
        if not self._is_live:
            records = await self._catch_up()
            self._is_live = not records or records[-1].sequence >= self.head
            return records
        if not self._buffer:
            self._changed.clear()
            await self._changed.wait()
            return []
        records = self._buffer
        self._buffer = []
        self._bytes = 0
        return [record for record in records if record.sequence > self.cursor]

    async def _find_head(self, deadline: Deadline) -> Head:
        if self.part is None:
            return await super()._find_head(deadline)
        return await self._reader.head(self._filter, deadline)

    def _start_scan(self, newest: Record | None) -> Pages:
        if self._pages and newest:
            return self._pages(self.cursor, newest)
        return super()._start_scan(newest)

    async def _prepare_to_listen(self) -> None:
        return
