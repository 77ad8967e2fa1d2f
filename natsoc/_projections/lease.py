"""The right to work on a projection. No clocks are compared: a standby times the silence itself."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from time import monotonic
from typing import Any, Generic

from natsoc._projections.checkpoint import Deposed, Ledger, Row, Step, T, TransactionalLedger
from natsoc._tasks import clean_up, wake

_BEATS_PER_LEASE = 5
_logger = logging.getLogger("natsoc")


class Lease(Generic[T]):
    def __init__(self, ledger: Ledger[T], row: Row, on_write: Callable[[Row], None]) -> None:
        self.ledger = ledger
        self._on_write = on_write
        self._lock = asyncio.Lock()
        self._note(row)

    @property
    def until_due(self) -> float:
        """The seconds until the next beat is due."""
        return self._written + self.ledger.lease / _BEATS_PER_LEASE - monotonic()

    async def write(self, **changes: Any) -> None:
        async with self._lock:
            self._note(await self.ledger.swap(self.row, self.row._replace(**changes)))

    @asynccontextmanager
    async def step(self) -> AsyncIterator[Step[T]]:
        if isinstance(self.ledger, TransactionalLedger):
            # The open transaction holds the row, which keeps rivals out better than a beat would.
            async with self._lock:
                async with self.ledger.step(self.row) as step:
                    yield step
                self._note(step.row)
            return
        if self.until_due < -self.ledger.lease / _BEATS_PER_LEASE:
            await self.write()  # After a pause, learn of a takeover before causing any effect.
        # Beats go on beside a slow handler, so the swap is against the row as it is afterwards.
        outcome: Step[Any] = Step(None, self.row)
        yield outcome
        async with self._lock:
            self._note(await self.ledger.swap(self.row, outcome.row))

    @asynccontextmanager
    async def kept(
        self, name: str, on_loss: Callable[[], Awaitable[None]] | None = None
    ) -> AsyncIterator[None]:
        """Renew the lease for as long as the block runs."""
        ended = asyncio.get_running_loop().create_future()
        beating = asyncio.create_task(self._beat(name, ended, on_loss), name="natsoc lease")
        try:
            yield
        finally:
            wake(ended)  # It is not cancelled at once, since that costs a database connection.
            await clean_up(beating)

    async def _beat(
        self,
        name: str,
        ended: "asyncio.Future[None]",
        on_loss: Callable[[], Awaitable[None]] | None,
    ) -> None:
        while not ended.done():
            await asyncio.wait([ended], timeout=max(self.until_due, self.ledger.lease / 50))
            try:
                if self.until_due <= 0 and not ended.done():
                    await self.write()
            except Deposed:
                return await on_loss() if on_loss else None
            except Exception as error:
                _logger.warning("projection %s cannot renew its lease: %r", name, error)
                await asyncio.wait([ended], timeout=self.ledger.lease / _BEATS_PER_LEASE)

    def _note(self, row: Row) -> None:
        self.row, self._written = row, monotonic()
        self._on_write(row)


async def stand_by(ledger: Ledger[T], owner: str, on_wait: Callable[[Row], None]) -> Row | None:
    """Return the row once it is free to be taken, or `None` if there is none yet."""
    seen, since = None, 0.0
    while True:
        row = await ledger.load()
        if row is None or row.owner in ("", owner):
            return row
        if row != seen:
            seen, since = row, monotonic()
        elif monotonic() - since >= ledger.lease:
            return row
        on_wait(row)
        await asyncio.sleep(min(ledger.lease / _BEATS_PER_LEASE, 0.25))
