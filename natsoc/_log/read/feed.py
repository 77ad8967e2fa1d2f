"""Following a log: history, then new messages, without end."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Self

from natsoc._errors import InvalidInput, Unavailable
from natsoc._format.commits import is_marker
from natsoc._format.record import Record
from natsoc._format.subjects import check_filter
from natsoc._format.tokens import Position
from natsoc._log.read.reader import Reader
from natsoc._log.read.tail import Tail
from natsoc._log.read.tears import count_sound
from natsoc._tasks import wake
from natsoc._telemetry import logger
from natsoc._time import AFTER_OUTAGE, RetryLoop
from natsoc._wire.denials import Denied


class Feed:
    """A log's messages without end. `Log.follow` makes one.

    Enter it with `async with`, and then iterate over its records with `async for`.
    """

    def __init__(
        self,
        _reader: Reader,
        filter: str | None,
        after: Position | int | None,
        _tail: Callable[[Reader, str, int, int | None], Tail] = Tail,
        _must_check_fit: bool = True,
        /,
    ) -> None:
        self._reader = _reader
        self._filter = ">" if filter is None else check_filter(filter)
        start = _reader.stream.check_place("after", after)
        self._tail = _tail(_reader, self._filter, start, 0 if isinstance(after, Position) else None)
        self._on_page: Callable[[list[Record]], Awaitable[None]] | None = None
        """Called with each page. It must succeed before the page's first record is handed out."""
        self._page: list[Record] = []  # read, but not yet checked or passed to `_on_page`
        self._pending: list[Record] = []  # ready to be handed out, the next one last
        self._handed = start  # The loop has been given every match up to this sequence,
        self._finished = start  # and has asked for more after every match up to this one.
        self._task: asyncio.Task[object] | None = None
        self._waiters: dict[asyncio.Future[None], int] = {}
        self._phase = "new"
        self._must_check_fit = _must_check_fit
        """Whether it has yet to check that the stream is fit. It checks only at its start."""

    async def __aenter__(self) -> Self:
        if self._phase != "new":
            raise InvalidInput("a feed can be entered once; call follow again")
        self._phase = "open"
        return self

    async def __aexit__(self, *_: object) -> None:
        self._phase = "closed"
        self._finish()
        for waiter in self._waiters:
            wake(waiter)
        await self._tail.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Record:
        if self._phase == "reading":
            raise InvalidInput("two tasks are reading one feed; give each its own")
        if self._phase == "new":
            raise InvalidInput("enter the feed first: async with log.follow(...) as feed")
        self._task = asyncio.current_task()
        self._finish()
        while self._phase == "open" and not self._pending:
            if not self._page:
                self._handed = self._tail.cursor
            self._finish()
            self._phase = "reading"
            try:
                self._pending = (await self._read())[::-1]
            finally:
                if self._phase == "reading":
                    self._phase = "open"
                else:  # It was closed meanwhile, and the read may have started a consumer since.
                    await self._tail.close()
        if self._phase == "closed":
            raise StopAsyncIteration
        self._handed = self._pending[-1].sequence
        return self._pending.pop()

    async def caught_up(self) -> None:
        """Wait until the loop over this feed has finished with all that the log holds now."""
        target, _ = await self._reader.head(self._filter, self._reader.deadline())
        if self._task is asyncio.current_task() and self._finished < target:
            if self._handed >= target:
                return
            raise InvalidInput("the task that reads a feed cannot wait for it to catch up")
        if self._finished < target and self._phase != "closed":
            waiter = asyncio.get_running_loop().create_future()
            self._waiters[waiter] = target
            try:
                await waiter
            finally:
                del self._waiters[waiter]
        if self._finished < target:
            raise Unavailable(f"the feed of {self._filter} was closed before it caught up")

    def _finish(self) -> None:
        self._finished = self._handed
        for waiter, target in self._waiters.items():
            if target <= self._finished:
                wake(waiter)

    async def _read(self) -> list[Record]:
        self._reader.deadline()  # which refuses a call from another event loop
        async for _ in RetryLoop(AFTER_OUTAGE):
            try:
                if not self._page:
                    records = await self._tail.next()
                    self._page = [record for record in records if not is_marker(record)]
                if self._must_check_fit:
                    await self._reader.check_fit(self._reader.deadline())
                    self._must_check_fit = False
                page = self._page[: await count_sound(self._reader, self._page)]
                if self._on_page and page:
                    await self._on_page(page)
                del self._page[: len(page)]
                return page
            except Unavailable as error:
                if isinstance(error, Denied) or self._reader.connection.closed:
                    raise
                logger.warning("still following %s: %s", self._filter, error)
            if self._phase == "closed":
                break
        return []
