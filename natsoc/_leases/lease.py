"""The right to work, held by writing a checkpoint again and again.

No clocks are compared: a standby takes over when it has itself seen no write for a whole lease.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from time import monotonic
from typing import Any

from natsoc._format.buckets import StoredCheckpoint
from natsoc._tasks import clean_up, wake
from natsoc._telemetry import logger

_BEATS_PER_LEASE = 5


class Deposed(Exception):
    """Somebody else has written the checkpoint."""


class LeaseStore(ABC):
    lease: float
    """In seconds."""

    @abstractmethod
    async def load(self) -> StoredCheckpoint | None: ...

    @abstractmethod
    async def swap(self, old: StoredCheckpoint | None, new: StoredCheckpoint) -> StoredCheckpoint:
        """Store `new`, with a higher beat, if `old` is what is stored; else raise `Deposed`."""

    async def stand_by(
        self, owner: str, on_wait: Callable[[StoredCheckpoint], None]
    ) -> StoredCheckpoint | None:
        """Return the checkpoint once it is free to be taken, or `None` if there is none yet."""
        seen, since = None, 0.0
        while (stored := await self.load()) and stored.owner not in ("", owner):
            if stored != seen:
                seen, since = stored, monotonic()
            elif monotonic() - since >= self.lease:
                break
            on_wait(stored)
            await asyncio.sleep(min(self.lease / _BEATS_PER_LEASE, 0.25))
        return stored


class Lease:
    def __init__(
        self,
        store: LeaseStore,
        taken: StoredCheckpoint,
        on_write: Callable[[StoredCheckpoint], None],
    ) -> None:
        self.writing = asyncio.Lock()
        self._store = store
        self._interval = store.lease / _BEATS_PER_LEASE
        self._on_write = on_write
        self.note_write(taken)

    @property
    def overdue(self) -> bool:
        """Whether a beat was missed, as after a pause of the process."""
        return monotonic() > self._due + self._interval

    def note_write(self, stored: StoredCheckpoint) -> None:
        self.stored, self._due = stored, monotonic() + self._interval
        self._on_write(stored)

    async def write(self, **changes: Any) -> None:
        async with self.writing:
            self.note_write(await self._store.swap(self.stored, self.stored._replace(**changes)))

    @asynccontextmanager
    async def kept(
        self, name: str, on_loss: Callable[[], Awaitable[None]] | None = None
    ) -> AsyncIterator[None]:
        """Renew the lease for as long as the block runs."""
        ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        async def renew() -> None:
            while not ended.done():
                pause = max(self._due - monotonic(), self._interval / 10)
                await asyncio.wait([ended], timeout=pause)
                try:
                    if monotonic() >= self._due and not ended.done():
                        await self.write()
                except Deposed:
                    return await on_loss() if on_loss else None
                except Exception as error:
                    logger.warning("projection %s cannot renew its lease: %r", name, error)
                    await asyncio.wait([ended], timeout=self._interval)

        renewing = asyncio.create_task(renew(), name="natsoc lease")
        try:
            yield
        finally:
            wake(ended)  # It is not cancelled at once, since that costs a database connection.
            await clean_up(renewing)
