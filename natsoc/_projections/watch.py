"""Waiting for a checkpoint to reach a position, in whichever process does the work."""

import asyncio
from collections.abc import Iterable
from typing import Any

from natsoc._errors import Unavailable
from natsoc._format.tokens import Position
from natsoc._log.session import Replaced, Session
from natsoc._projections import live
from natsoc._projections.checkpoint import Ledger, Row
from natsoc._tasks import clean_up, run_with_timeout, wait_at_most, wake

_POLL_SECONDS = 0.1


class Watch:
    """All the waiters of a process share one reader of the checkpoint."""

    def __init__(self, session: Session, name: str, ledger: Ledger[Any]) -> None:
        self.row: Row | None = None
        self.error: Exception | None = None
        """Why the checkpoint cannot be read, if so."""
        self.shown = -1
        """The sequence up to which the read model shows this stream, by `row`."""
        self.fatal: Exception | None = None
        """What ended the last run in this process, until the checkpoint moves on."""
        self._session = session
        self._name = name
        self._ledger = ledger
        self._waiters: dict[asyncio.Future[bool], int] = {}
        self._glances: set[asyncio.Future[bool]] = set()
        """The waiters that have no timer, and take the first answer."""
        self._poller: asyncio.Task[None] | None = None
        self._hint: asyncio.Future[None] | None = None
        self._listening = False
        self._writes = 0
        session.on_close(self.settle)

    def observe(self, row: Row | None) -> None:
        """Take in a row that this process has just written."""
        self._writes += 1
        self.note(row)
        self._release(self._waiters)

    def note(self, row: Row | None) -> None:
        """Take in a row that was read. It may be from before a reset, so it answers nobody."""
        if self.fatal and row and (not self.row or _place(row) != _place(self.row)):
            self.fatal = None
        self.row, self.shown = row, -1
        if row and row.state not in ("replaced", "clearing"):
            position = Position.parse(row.position)
            admitted = self._session.stream.origin.owns(position)
            if admitted and not isinstance(self.fatal, Replaced):
                self.shown = position.sequence

    def fail(self, error: Exception | None) -> None:
        self.fatal = error
        self.note(self.row)

    async def read(self, seconds: float) -> Row | None:
        """Ask the checkpoint store, on behalf of those who are waiting already."""
        asking, writes = list(self._waiters), self._writes
        row = await run_with_timeout(self._ledger.load(), seconds)
        if self._ledger.durable and writes == self._writes:  # or else it may be the older news
            self.note(row)
            self._release(asking)
        return row

    async def reaches(self, sequence: int, timeout: float) -> bool:
        durable = self._ledger.durable
        if not durable and (sequence <= self.shown or not timeout):
            return sequence <= self.shown
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[bool] = loop.create_future()
        self._waiters[waiter] = sequence
        timer = loop.call_later(timeout or self._session.timeout, _answer, waiter, False)
        if not timeout:
            self._glances.add(waiter)
        if durable:  # What was seen before may have been reset since.
            wake(self._hint)
            self._poller = self._poller or asyncio.create_task(self._poll(), name="natsoc watch")
        try:
            return await waiter
        finally:
            timer.cancel()
            self._glances.discard(waiter)
            del self._waiters[waiter]
            if not self._waiters:
                wake(self._hint)

    async def settle(self) -> None:
        """Let a read end that nobody waits for any more, so that its engine can be disposed of."""
        if self._poller and self._idle:
            await clean_up(asyncio.wait([self._poller]))

    @property
    def _idle(self) -> bool:
        return all(waiter.done() for waiter in self._waiters)

    def _release(self, waiters: Iterable["asyncio.Future[bool]"]) -> None:
        for waiter in waiters:
            if not waiter.done() and self._waiters[waiter] <= self.shown:
                waiter.set_result(True)

    async def _poll(self) -> None:
        try:
            while not self._idle:
                self._hint = hint = asyncio.get_running_loop().create_future()
                await self._listen()
                glances = list(self._glances)
                try:
                    await self.read(self._session.timeout)
                    self.error = None
                except Exception as error:
                    self.error = error
                for waiter in glances:
                    _answer(waiter, False)
                if not self._idle:
                    await (
                        asyncio.sleep(_POLL_SECONDS)
                        if self.error
                        else wait_at_most(hint, _POLL_SECONDS)
                    )
        finally:
            self._poller = None

    async def _listen(self) -> None:
        try:
            if not self._listening:
                await live.listen(self._session, self._name, lambda: wake(self._hint))
                self._listening = True
        except Unavailable:
            return  # Polling does without hints.


def _place(row: Row) -> tuple[int, str]:
    return row.epoch, row.position


def _answer(waiter: "asyncio.Future[bool]", reached: bool) -> None:
    if not waiter.done():
        waiter.set_result(reached)
