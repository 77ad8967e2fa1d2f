"""The bucket of keys, and the cache in front of it.

An entry is absent, then a key, and at last a tombstone. Each step is a compare-and-set, so nothing
can bring a destroyed key back, or replace one that a writer may have.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from natsoc._cache import Cache
from natsoc._domain.personal.keys import cipher
from natsoc._domain.personal.keys.master_check import MasterCheck
from natsoc._domain.personal.keys.replicas import Replicas
from natsoc._domain.personal.keys.search_lock import SearchLock
from natsoc._domain.personal.sealing import FoundKey, Keys, Unreadable
from natsoc._errors import Unavailable, Unsupported
from natsoc._format.personal import key_entry, wrapped_key
from natsoc._format.record import Record
from natsoc._log.session import Bucket, Era, Session, Stream
from natsoc._time import Deadline

CACHED_KEYS = 100_000
_FEW = 32
"""Up to this many keys are quicker to read one by one than through the bucket's changes."""
_READ_AHEAD = 100
"""How many of the bucket's changes are worth reading for each key that is wanted.

Entries cost far less in pages than one by one, and later events are likely to need them.
"""
_TOMBSTONE = key_entry(None)


@dataclass(slots=True, eq=False)
class Vault(Keys):
    """A keyring's keys, during one era of its log's stream."""

    session: Session
    era: Era
    bucket: Bucket
    masters: cipher.MasterKeys
    replicas: Replicas
    _cache: Cache[str, bytes] = field(default_factory=lambda: Cache(CACHED_KEYS))
    _confirmed: tuple[str, int] = ("", 0)
    """The bucket's creation time, and a revision up to which no cached key was destroyed."""
    _is_fit: bool = False
    _master_check: MasterCheck = field(init=False)
    searching: SearchLock = field(default_factory=SearchLock)

    encrypt = staticmethod(cipher.encrypt)
    decrypt = staticmethod(cipher.decrypt)

    def __post_init__(self) -> None:
        self._master_check = MasterCheck(self.session, self.bucket, self.open, self._file)

    async def to_read(
        self, names: Collection[str], deadline: Deadline, *, confirm: bool
    ) -> dict[str, FoundKey]:
        cache = self._cache
        if confirm and len(names) > _FEW:
            await self._catch_up(len(names), deadline)
            confirm = False
        found: dict[str, FoundKey] = {}
        if not confirm:
            for name in names:
                if key := cache.use(name):
                    found[name] = key
        if len(found) < len(names):
            found |= await self._fetch([name for name in names if name not in found], deadline)
        return found

    async def to_write(self, name: str, deadline: Deadline, is_used: bool) -> FoundKey:
        """Only a key that the history uses may come from the cache: the guard vouches for it."""
        if is_used:
            return (await self.to_read([name], deadline, confirm=False))[name]
        if self.session.stream.read_only:
            raise self.session.stream.read_only_error()
        await self._check_fit(deadline)
        if fault := await self._master_check.find_fault(deadline):
            return fault
        return await self._file(name, deadline)

    async def _file(self, name: str, deadline: Deadline) -> FoundKey:
        """The key of that name, which is made unless the bucket has it."""
        confirmed = self._confirmed
        made = cipher.new_key()
        key: FoundKey = made

        def unless_present(entry: Record | None) -> bytes | None:
            nonlocal key
            key = self.open(name, entry) if entry and entry.data else made
            return key_entry(self.masters.wrap(made)) if key is made else None

        # A server that cannot open its files would accept a write at revision 0 over an existing
        # key. Its count of entries is still right, so that is asked first.
        exists = await self.bucket.has(name, deadline)
        entry = await self.bucket.get(name, deadline) if exists else None
        await self.update(name, entry, unless_present, deadline)
        return self._keep(name, key, confirmed)

    async def destroy(self, name: str, entry: Record | None, deadline: Deadline) -> bool:
        """Replace a key by a tombstone. Returns false if it was a tombstone already."""
        self._cache.pop(name, None)

        def unless_destroyed(present: Record | None) -> bytes | None:
            return None if is_tombstone(present) else _TOMBSTONE

        await self.update(name, entry, unless_destroyed, deadline)
        return not is_tombstone(entry)

    async def update(
        self,
        name: str,
        entry: Record | None,
        change: Callable[[Record | None], bytes | None],
        deadline: Deadline,
    ) -> bool:
        """The one write to the bucket: a compare-and-set, from `entry` as it was last read.

        `change` gives the new value, or `None` to leave it. Returns whether one was stored.
        """
        async for failures in deadline.retry_loop(keep_margin=True):
            if failures:
                entry = await self.bucket.get(name, deadline)
            value = change(entry)
            if not value:
                return False
            revision = entry.sequence if entry else 0
            if await self.bucket.put(name, value, deadline, revision=revision):
                return True
        raise Unavailable(f"cannot write the key {name} to {self.bucket.name}; try later")

    async def describe(self, deadline: Deadline) -> Stream | None:
        """The bucket's stream, as a majority of its servers knows it.

        This is for an erasure or a rotation, which must miss no key and leave no old value.
        """
        if stream := await self.bucket.describe_at_quorum(deadline):
            self._refuse_unfit(stream)
        return stream

    async def _fetch(self, names: list[str], deadline: Deadline) -> dict[str, FoundKey]:
        confirmed = self._confirmed
        entries = await self.bucket.get_many(names, deadline)
        # A deposed leader lacks the newest keys.
        if None in entries and await self.bucket.describe_at_quorum(deadline):
            entries = await self.bucket.get_many(names, deadline)
        return {
            name: self._keep(name, self.open(name, entry), confirmed)
            for name, entry in zip(names, entries, strict=True)
        }

    def open(self, name: str, entry: Record | None) -> FoundKey:
        """Unwrap the key in an entry of the bucket."""
        if entry is None or not entry.data:
            cure = "restore the bucket, or name the right one"
            return self._unreadable(name, "is missing, and was not erased", cure)
        try:
            wrapped = wrapped_key(entry.data)
        except ValueError:
            cure = "restore it, or upgrade"
            return self._unreadable(name, "is damaged, or from a later natsoc", cure)
        if wrapped is None:
            return None
        return self.masters.unwrap(wrapped) or self._unreadable(
            name, "was wrapped by another master key, or is damaged", "add that key to master_keys"
        )

    def _unreadable(self, name: str, problem: str, cure: str) -> Unreadable:
        return Unreadable(f"a key in bucket {self.bucket.name} {problem}", cure, name)

    def _keep(self, name: str, key: FoundKey, confirmed: tuple[str, int]) -> FoundKey:
        """Cache a key that was read, and return it.

        `confirmed` is the value of `_confirmed` from before the read. If that has advanced since,
        it may have passed the key's tombstone, and so the key is not cached.
        """
        if not isinstance(key, bytes):
            self._cache.pop(name, None)
        elif confirmed is self._confirmed:
            self._cache.keep(name, key)
        return key

    async def _catch_up(self, wanted: int, deadline: Deadline) -> None:
        """Read what the bucket has stored since the last look: its tombstones and its new keys.

        Where that is too much for `wanted` keys, the cache starts afresh instead.
        """
        stream = await self.bucket.describe_at_quorum(deadline)
        confirmed = self._confirmed
        created, after = confirmed
        now = (stream.created, stream.last_sequence) if stream else ("", 0)
        most = min(CACHED_KEYS, _READ_AHEAD * wanted + len(self._cache))
        if stream and created in (stream.created, "") and 0 <= stream.last_sequence - after <= most:
            entries = self.session.read_bucket(
                self.bucket, stream, stream.last_sequence, deadline, after
            )
            # They are kept only at the end: a lagging replica shows a key before its tombstone.
            keys = {name: self.open(name, entry) async for name, entry in entries}
            for name, key in keys.items():
                self._keep(name, key, confirmed)
        else:
            self._cache.clear()
        if now != self._confirmed:
            self._confirmed = now

    async def _check_fit(self, deadline: Deadline) -> None:
        """Check the bucket's settings, before this process makes its first key."""
        if self._is_fit:
            return
        if stream := await self.bucket.find(deadline):
            self._refuse_unfit(stream)
            self._is_fit = True

    def _refuse_unfit(self, stream: Stream) -> None:
        if stream.drops_old_messages or stream.is_in_memory or stream.per_subject != 1:
            raise Unsupported(
                f"bucket {self.bucket.name} could lose a key, or keep a destroyed one; use one "
                "with file storage, a history of 1, no TTL (max_age) and discard: new"
            )


def is_tombstone(entry: Record | None) -> bool:
    if entry is None or b"null" not in entry.data:
        return False
    try:
        return wrapped_key(entry.data) is None
    except ValueError:
        return False
