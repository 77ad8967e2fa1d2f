"""Where a projection's checkpoint goes: in memory or in a bucket. SQL is in `_sql`."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar, cast

from natsoc._checks import check_seconds
from natsoc._format.buckets import check_bucket_name, key_token
from natsoc._format.checkpoints import StoredCheckpoint
from natsoc._leases.lease import Changes, Deposed, Lease, LeaseStore
from natsoc._log.session import Bucket, Replaced, Session
from natsoc._tasks import clean_up

T = TypeVar("T")
Handle = Callable[[Any, T], Awaitable[object]]


class TargetLost(Replaced):
    """The log that a saga writes to has lost some of the saga's commits. This ends the run."""


class CheckpointStore(LeaseStore, Generic[T]):
    """Stores one projection's checkpoint. `T` is the type of the handler's second argument.

    These default methods write the checkpoint after the handler's effects, and apart from them. The
    store for SQL overrides them, so that both share one transaction.
    """

    durable = True
    """Whether the checkpoint outlives the process."""
    transactional = False
    """Whether a step's effects are rolled back if its write of the checkpoint fails."""
    idempotent = False
    """Whether handling an event again changes nothing, so that there is nothing to clear."""

    async def begin_term(self, stored: StoredCheckpoint) -> None:
        return

    @property
    def address(self) -> Hashable:
        """Equal for two stores that hold one checkpoint."""
        return id(self)

    async def check_reset_to_now(self) -> None:
        """Raise if a reset to the stream's end would pass over work that has been lost."""

    async def check_never_ran(self) -> None:
        """Called when there is no checkpoint. Raises if the read model has outlived one."""
        return

    async def note_run(self) -> None:
        """Leave the sign that `check_never_ran` looks for."""
        return

    def wrap(self, handle: Handle[T]) -> Handle[T]:
        """Return the function to call in place of the handler. It gets the target from `step`."""
        return handle

    def details(self) -> dict[str, Any]:
        """The store's own fields of the checkpoint, to be stored with the progress."""
        return {}

    @asynccontextmanager
    async def step(self, lease: Lease, changes: Changes) -> AsyncIterator[T]:
        """The block in which the handler runs. It gives the target, and then stores `changes()`."""
        if lease.overdue:
            await lease.write()  # Learn of a takeover before causing any effect.
        yield cast(T, None)
        await lease.update(changes)

    async def is_gone(self) -> bool:
        """Whether writes fail because the place that held the checkpoint has been removed."""
        return False

    def is_own_failure(self, error: Exception) -> bool:
        """Whether an error that came out of a handler says that this store is out of order."""
        return False

    async def reset(
        self,
        name: str,
        first: StoredCheckpoint,
        clear: Callable[[T], Awaitable[None]],
        on_write: Callable[[StoredCheckpoint], None],
    ) -> None:
        """Run `clear` and store `first` under a new epoch, which deposes any worker."""
        old = await self.load()
        # If `clear` does not finish, the next worker finds this state and runs it again.
        epoch = old.epoch + 1 if old else 1
        clearing = first._replace(epoch=epoch, owner="reset", state="clearing")
        lease = Lease(self, await self.overwrite(clearing), on_write)
        try:
            async with lease.kept(name):
                await clear(cast(T, None))
        except BaseException:
            await clean_up(lease.write(owner=""))
            raise
        with suppress(Deposed):  # Whoever took over has found that state, or has reset it again.
            await lease.write(owner="", state="")

    async def relocated(self, new: StoredCheckpoint) -> StoredCheckpoint:
        """Return `new` with this store's `details` also moved to the copy of the stream."""
        return new

    async def overwrite(self, new: StoredCheckpoint) -> StoredCheckpoint:
        return await self.swap(await self.load(), new)


class Checkpoint(ABC, Generic[T]):
    """Where a durable projection keeps its place.

    Use a `KvCheckpoint`, a `SqlCheckpoint` or a `LogCheckpoint`.
    """

    def _check(self, *, concurrency: int, batch_size: int | None, has_clear: bool) -> None:
        """Raise `InvalidInput` if this kind of checkpoint cannot work with these arguments."""
        return

    @abstractmethod
    def _open(self, session: Session, name: str) -> CheckpointStore[T]: ...


class MemoryStore(CheckpointStore[None]):
    lease = 3600.0
    durable = False
    stored: StoredCheckpoint | None = None

    async def load(self) -> StoredCheckpoint | None:
        return self.stored

    async def swap(self, old: StoredCheckpoint | None, new: StoredCheckpoint) -> StoredCheckpoint:
        if old is not self.stored:
            raise Deposed
        self.stored = new
        return new


class KvCheckpoint(Checkpoint[None]):
    """Keeps a projection's place in a NATS bucket. Each event is handled at least once.

    A standby takes over after `lease` seconds of silence. The checkpoint cannot fence the handler's
    effects, so a worker that has been replaced may still finish the events that it has in hand. The
    first run creates `bucket`, by default `natsoc-checkpoints-<stream>`.
    """

    def __init__(self, *, bucket: str | None = None, lease: float = 5.0) -> None:
        self._bucket = check_bucket_name(bucket)
        self._lease = check_seconds("lease", lease)

    def _open(self, session: Session, name: str) -> CheckpointStore[None]:
        bucket = session.bucket("checkpoints", self._bucket)
        return KvStore(session, bucket, name, self._lease)


@dataclass
class KvStore(CheckpointStore[T]):
    session: Session
    bucket: Bucket
    name: str
    lease: float
    _deleted_at = 0

    @cached_property
    def key(self) -> str:
        return key_token(self.name)

    @property
    def address(self) -> Hashable:
        stream = self.session.stream  # Each account can have a stream and a bucket of these names.
        return stream.origin, stream.created, self.bucket.name, self.name

    async def load(self) -> StoredCheckpoint | None:
        entry = await self.bucket.get(self.key, self.session.deadline())
        if entry and entry.data:
            return StoredCheckpoint.from_bytes(self.key, entry.data, entry.sequence)
        self._deleted_at = entry.sequence if entry else 0
        return None

    async def swap(self, old: StoredCheckpoint | None, new: StoredCheckpoint) -> StoredCheckpoint:
        return await self.overwrite(new, old.beat if old else self._deleted_at)

    async def overwrite(self, new: StoredCheckpoint, beat: int | None = None) -> StoredCheckpoint:
        """Store `new`; with `beat`, only if the key is at that revision.

        It takes one write, since a busy worker could make a read and a swap fail for ever.
        """
        value = new.to_bytes()
        revision = await self.bucket.put(self.key, value, self.session.deadline(), revision=beat)
        if revision is None:
            raise Deposed
        return new._replace(beat=revision)
