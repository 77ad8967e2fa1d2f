"""Waiting for a checkpoint to reach a position, in whichever process does the work."""

import asyncio
from typing import Any

from natsoc._log.position import Position, origin_of
from natsoc._log.session import Session
from natsoc._projections import live
from natsoc._projections.checkpoint import Ledger, Row
from natsoc._wire.clock import run_apart, wait_at_most, wake

_POLL_SECONDS = 0.1


class Watch:
    """All the waiters of a process share one reader of the checkpoint."""

    def __init__(self, session: Session, name: str, ledger: Ledger[Any]) -> None:
        self.row: Row | None = None
        self.error: Exception | None = None
        """Why the checkpoint cannot be read, if so."""
        self.shown = -1
        """The sequence up to which the read model shows this stream, by `row`."""
        self._session = session
        self._name = name
        self._ledger = ledger
        self._waiters: dict[asyncio.Future[bool], int] = {}
        self._poller: asyncio.Task[None] | None = None
        self._hint: asyncio.Future[None] | None = None
        self._listening = False

    def observe(self, row: Row | None) -> None:
        """Take in a row that was just read from the checkpoint store, or written to it."""
        self.row, self.shown = row, -1
        if row and row.state not in ("replaced", "clearing"):
            position = Position.parse(row.position)
            if self._session.stream.origin.admits(origin_of(position)):
                self.shown = position.sequence
        for waiter, sequence in self._waiters.items():
            if sequence <= self.shown:
                _answer(waiter, True)

    async def reaches(self, sequence: int, timeout: float) -> bool:
        if not self._ledger.durable and sequence <= self.shown:
            return True
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[bool] = loop.create_future()
        self._waiters[waiter] = sequence
        timer = loop.call_later(timeout, _answer, waiter, False)
        if self._ledger.durable:  # What was seen before may have been reset since.
            wake(self._hint)
            self._poller = self._poller or asyncio.create_task(self._poll(), name="natsoc watch")
        try:
            return await waiter
        finally:
            timer.cancel()
            del self._waiters[waiter]
            if not self._waiters:
                wake(self._hint)

    async def _poll(self) -> None:
        try:
            while not all(waiter.done() for waiter in self._waiters):
                self._hint = hint = asyncio.get_running_loop().create_future()
                try:
                    if not self._listening:
                        await live.listen(self._session, self._name, lambda: wake(self._hint))
                        self._listening = True
                    self.observe(await run_apart(self._ledger.load(), self._session.link.timeout))
                    self.error = None
                except Exception as error:
                    self.error = error
                    await asyncio.sleep(_POLL_SECONDS)
                if not all(waiter.done() for waiter in self._waiters):
                    await wait_at_most(hint, _POLL_SECONDS)
        finally:
            self._poller = None


def _answer(waiter: "asyncio.Future[bool]", reached: bool) -> None:
    if not waiter.done():
        waiter.set_result(reached)
