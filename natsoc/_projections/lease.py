"""The right to work on a projection. No clocks are compared: a standby times the silence itself."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from time import monotonic
from typing import Any, Generic

from natsoc._projections.checkpoint import Ledger, Row, Step, T, TransactionalLedger

_BEATS_PER_LEASE = 5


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
