"""The right to work, which its holder keeps by writing a checkpoint again and again.

Each write is a compare-and-set, so a holder learns at its next write that it has been deposed. A
holder that has nothing to store still writes several times in each lease; such a write is a *beat*.
No clocks are compared: a standby takes over when it has itself seen no write for a whole lease.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from itertools import count
from time import monotonic
from typing import Any

from natsoc._errors import Unavailable
from natsoc._format.checkpoints import StoredCheckpoint
from natsoc._tasks import clean_up
from natsoc._telemetry import logger

_BEATS_PER_LEASE = 5
_LEASES_PER_GROUP = 25
_SECONDS_BETWEEN_GROUPS = 0.02
_lease_numbers = count()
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
    """For how many seconds a holder may be silent before a standby takes over."""

    @property
    def poll_seconds(self) -> float:
        """How often a standby reads the checkpoint."""
        return min(self.lease / _BEATS_PER_LEASE, 1.0)

    @abstractmethod
    async def load(self) -> StoredCheckpoint | None: ...

    @abstractmethod
    async def swap(self, old: StoredCheckpoint | None, new: StoredCheckpoint) -> StoredCheckpoint:
        """Store `new`, with a higher beat, if `old` is what is stored; else raise `Deposed`."""


class Silence:
    """What a standby has seen of a holder's writes. `now` is in seconds on the monotonic clock.

    The holder may be silent for a lease, or for `patience` if that is longer. The patience ends
    once the holder has written on time for as long as the patience itself.
    """

    def __init__(self, lease: float, now: float, patience: float = 0) -> None:
        self._lease = lease
        self._patience = patience
        self._seen: StoredCheckpoint | None = None
        self._since = now
        self._regular_since = now

    def has_lasted(self, stored: StoredCheckpoint, now: float) -> bool:
        """Whether the holder of `stored`, which has just been read, may be replaced."""
        if self._seen and now - self._since >= self._lease:
            self._regular_since = now
        elif now - self._regular_since > self._patience:
            self._patience = 0
        if stored != self._seen:
            self._seen = stored
            self._since = now
        return now - self._since >= max(self._lease, self._patience)


class Lease:
    """The holder's side of a lease. Every write of the checkpoint through it also renews it."""

    def __init__(
        self,
        store: LeaseStore,
        taken: StoredCheckpoint,
        on_write: Callable[[StoredCheckpoint], None],
        *,
        resumes: bool = False,
    ) -> None:
        """With `resumes`, a write that landed without an answer does not lose the lease."""
        self._resumes = resumes
        self._unanswered: set[StoredCheckpoint] = set()
        self.writing = asyncio.Lock()
        self.blocked = 0.0
        """The seconds for which the event loop was last blocked, if that risked the lease."""
        self._store = store
        self._interval = store.lease / _BEATS_PER_LEASE
        self._offset = next(_lease_numbers) // _LEASES_PER_GROUP * _SECONDS_BETWEEN_GROUPS
        self._on_write = on_write
        self.note_write(taken)

    @property
    def overdue(self) -> bool:
        """Whether a beat was missed, as after a pause of the process."""
        return monotonic() > self._due + self._interval

    def note_write(self, stored: StoredCheckpoint) -> None:
        self.stored = stored
        self._due = monotonic() + self._interval
        self._on_write(stored)

    async def write(self, **changes: Any) -> None:
        await self.update(lambda: changes)

    async def update(self, changes: Changes, *, only_if_new: bool = False) -> None:
        """Store `changes()`. Raises `Deposed` if somebody else has written the checkpoint."""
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
        renewing: asyncio.Task[None] | None = None
        timer: asyncio.TimerHandle

        def beat(before: float) -> None:
            nonlocal renewing, timer
            now = monotonic()
            if now - before > self._store.lease:
                self.blocked = now - before
                logger.warning(_BLOCKED, name, self.blocked, self._store.lease)
            is_due = now >= self._due - 0.75 * self._interval
            if is_due and (renewing is None or renewing.done()):
                renewing = loop.create_task(self._renew(name, on_loss), name="natsoc lease")
            timer = loop.call_later(self._seconds_to_beat(), beat, now)

        timer = loop.call_later(self._seconds_to_beat(), beat, monotonic())
        try:
            yield
        finally:
            timer.cancel()
            if renewing:  # It is not cancelled at once, since that costs a database connection.
                await clean_up(renewing)

    def _seconds_to_beat(self) -> float:
        """The leases of a group beat at the same instants, and so share their system calls.

        Groups are small, since a thousand writes in flight set off full garbage collections.
        """
        return self._interval - (monotonic() - self._offset) % self._interval

    async def _renew(self, name: str, on_loss: Callable[[], Awaitable[None]] | None) -> None:
        try:
            await self.write()
        except Deposed:
            if on_loss:
                await on_loss()
        except Exception as error:
            logger.warning("projection %s cannot renew its lease: %r", name, error)
