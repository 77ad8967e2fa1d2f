"""The right to work, held by writing a checkpoint again and again.

No clocks are compared: a standby takes over when it has itself seen no write for a whole lease.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from time import monotonic
from typing import Any

from natsoc._errors import Unavailable
from natsoc._format.checkpoints import StoredCheckpoint
from natsoc._tasks import clean_up, wake
from natsoc._telemetry import logger

_BEATS_PER_LEASE = 5
_BLOCKED = (
    "projection %s could not renew its lease: the event loop was blocked for about %.1f s, and "
    "the lease is %g s, so another worker may repeat the events in hand; move blocking work to a "
    "thread, or raise lease"
)

Changes = Callable[[], Mapping[str, Any]]
"""Gives the fields to store. It is called when the write's turn has come, so they are current."""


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
        self, owner: str, on_wait: Callable[[StoredCheckpoint], None], patience: float
    ) -> StoredCheckpoint | None:
        """Return the checkpoint once it is free to be taken, or `None` if there is none yet.

        A silence of up to `patience` is borne, until the holder has kept to the lease for as long.
        """
        seen, since, regular_since = None, 0.0, monotonic()
        while (stored := await self.load()) and stored.owner not in ("", owner):
            now = monotonic()
            if seen and now - since >= self.lease:
                regular_since = now
            elif now - regular_since > patience:
                patience = 0
            if stored != seen:
                seen, since = stored, now
            elif now - since >= max(self.lease, patience):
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
        *,
        resumes: bool = False,
    ) -> None:
        """If it `resumes`, a write that landed without an answer does not cost it the lease."""
        self._resumes = resumes
        self._unanswered: set[StoredCheckpoint] = set()
        self.writing = asyncio.Lock()
        self.blocked = 0.0
        """The seconds for which the event loop was last blocked, if that risked the lease."""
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
        await self.update(lambda: changes)

    async def update(self, changes: Changes, *, only_if_new: bool = False) -> None:
        async with self.writing:
            new = self.stored._replace(**changes())
            if only_if_new and new == self.stored and not self.overdue:
                return
            try:
                await self._swap(self.stored, new)
            except Deposed:
                found = await self._store.load() if self._unanswered else None
                if not found or found._replace(beat=0) not in self._unanswered:
                    raise
                await self._swap(found, found._replace(**changes()))

    async def _swap(self, old: StoredCheckpoint, new: StoredCheckpoint) -> None:
        try:
            self.note_write(await self._store.swap(old, new))
        except Unavailable:
            if self._resumes:
                self._unanswered.add(new._replace(beat=0))
            raise
        self._unanswered.clear()

    @asynccontextmanager
    async def kept(
        self, name: str, on_loss: Callable[[], Awaitable[None]] | None = None
    ) -> AsyncIterator[None]:
        """Renew the lease for as long as the block runs."""
        loop = asyncio.get_running_loop()
        ended: asyncio.Future[None] = loop.create_future()

        watching: asyncio.TimerHandle

        def watch_loop(before: float) -> None:
            nonlocal watching
            if (gap := monotonic() - before) > self._store.lease:
                self.blocked = gap
                logger.warning(_BLOCKED, name, gap, self._store.lease)
            watching = loop.call_later(self._interval, watch_loop, monotonic())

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
        watching = loop.call_later(self._interval, watch_loop, monotonic())
        try:
            yield
        finally:
            watching.cancel()
            wake(ended)  # It is not cancelled at once, since that costs a database connection.
            await clean_up(renewing)
