"""A timer's index: each aggregate's due time, as an entry in a bucket.

The entries share the bucket with the timer's checkpoint, so they can be lost only together with it.

A deposed worker must not erase a deadline. So each write is a compare-and-set. It expects a
revision that the worker wrote itself, or that the worker read before a write of its lease went
through.
"""

from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple

from natsoc._errors import Unsupported
from natsoc._format.timers import entry_key, entry_value, read_entry
from natsoc._leases.lease import Lease
from natsoc._log.session import Session
from natsoc._projections.sink import KvCheckpoint, KvStore
from natsoc._tasks import run_together
from natsoc._time import Deadline

_REMEMBERED = 25_000


class IndexEntry(NamedTuple):
    id: str
    due: int
    revision: int


class TimerCheckpoint(KvCheckpoint):
    def _open(self, session: Session, name: str) -> "TimerStore":
        return TimerStore(session, session.bucket("timers", self._bucket), name, self._lease)


class TimerStore(KvStore[None]):
    idempotent = True

    async def entries(self, beat: int) -> AsyncIterator[IndexEntry]:
        """Yield the entries that were written before the checkpoint's revision `beat`.

        An entry that has been replaced since is missed. That is safe: its aggregate is no longer
        due, or has an event after the checkpoint, for which the entry is written again.
        """
        stream = await self.bucket.describe(self.session.deadline())
        if stream.drops_old_messages:
            raise Unsupported(
                f"bucket {self.bucket.name} drops old values, so a timer would lose deadlines; use "
                "one with no TTL (max_age) and with discard: new"
            )
        entries = self.session.read_bucket(self.bucket, stream, beat, self.session.deadline())
        async for key, record in entries:
            if found := read_entry(self.key, key, record.data):
                yield IndexEntry(*found, record.sequence)


class Index:
    """Writes the index for the holder of `lease`."""

    def __init__(self, store: TimerStore, lease: Lease) -> None:
        self.revisions: dict[str, int] = {}  # by id
        self._store = store
        self._lease = lease
        self._written: dict[str, int] = {}
        """Some of the due times that this term has written, by id, to spare writing them again."""

    async def write(self, times: Mapping[str, int | None]) -> None:
        ids = [id for id, due in times.items() if self._needs_write(id, due)]
        deadline = self._store.session.deadline()
        bucket = self._store.bucket
        while ids:
            writes = (self.swap(id, times[id], self.revisions.get(id, 0), deadline) for id in ids)
            stored = await run_together(writes)
            ids = [id for id, is_stored in zip(ids, stored, strict=True) if not is_stored]
            if ids:
                keys = (entry_key(self._store.key, id) for id in ids)
                found = await run_together(bucket.get(key, deadline) for key in keys)
                await self._lease.write()  # A deposed worker must not use these revisions.
                for id, entry in zip(ids, found, strict=True):
                    self.revisions[id] = entry.sequence if entry else 0

    def _needs_write(self, id: str, due: int | None) -> bool:
        """An entry that another worker wrote is rewritten even if its time is the same.

        That worker would otherwise still know the entry's revision, and could replace it.
        """
        if due is None:
            return id in self.revisions
        return due != self._written.get(id)

    async def swap(self, id: str, due: int | None, revision: int, deadline: Deadline) -> bool:
        """Write the entry, or delete it if `due` is `None`. `False` if it is not at `revision`."""
        key = entry_key(self._store.key, id)
        bucket = self._store.bucket
        self._written.pop(id, None)
        if len(self._written) >= _REMEMBERED:
            self._written.clear()
        if due is None:
            is_gone = await bucket.delete(key, deadline, revision=revision)
            if is_gone:
                self.revisions.pop(id, None)
            return is_gone
        new = await bucket.put(key, entry_value(due), deadline, revision=revision)
        if new:
            self.revisions[id] = new
            self._written[id] = due
        return new is not None
