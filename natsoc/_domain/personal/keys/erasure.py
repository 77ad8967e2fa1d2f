"""Erasing one owner.

The names of the owner's keys say which aggregates have their data. In each aggregate, two steps
follow in this order, and each can be repeated after a crash:

1. `Erased` is stored, under the guard. From then on no write can use the owner's key.
2. That key is destroyed.

A value from before its field was marked has no key. For such a value, `Erased` makes reads hide it.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from natsoc._domain.personal.generations import FIRST, after_erasure
from natsoc._domain.personal.holder import ErasableStore, ReadHistory
from natsoc._domain.personal.keys.clear_values import ClearValueSearch, owners_in_the_clear
from natsoc._domain.personal.keys.vault import Vault, is_tombstone
from natsoc._domain.personal.marks import Erased
from natsoc._errors import REPAIR_EVENT, DecodeError, HistoryLost, InvalidInput
from natsoc._format.personal import KeyName, aggregate_in, is_note, keys_of
from natsoc._format.record import Record
from natsoc._format.tenants import own_id, quoted, tenant_of
from natsoc._format.tokens import Position
from natsoc._log.session import Session, Step
from natsoc._tasks import run_together
from natsoc._telemetry import logger

_AT_ONCE = 64
_ENTRIES_AT_ONCE = 1000

_StoreAndId = tuple[str, str]
"""A store's name, and a full id."""


@dataclass(slots=True)
class _Found:
    """What the owner has in one aggregate."""

    keys: dict[int, Record | None] = field(default_factory=dict)  # by generation
    has_clear_values: bool = False

    @property
    def is_readable(self) -> bool:
        return self.has_clear_values or any(map(_is_alive, self.keys.values()))


@dataclass(slots=True)
class _Ending:
    """Decides what an erasure does in one aggregate.

    A key that no event uses is left alone: a write that is under way may have chosen it.
    """

    session: Session
    store: ErasableStore
    owner: str
    found: _Found
    needs_event: bool = False
    ended: int = 0
    """How many generations are over once the erasure has run."""
    in_the_clear: Sequence[int] = ()
    """The sequences of the events that have values of the owner under no key."""

    async def choose(self, step: Step, read_history: ReadHistory) -> Erased | None:
        """`Erased`, if the owner has data in the clear or under a key that was found."""
        keys = self.found.keys
        must_end = self.found.has_clear_values and await self._shows_clear_values(read_history)
        if step.is_removed:
            # Nothing can use its keys again. Its events may be purged, and live on in a file.
            must_end |= any(map(_is_alive, keys.values()))
            self.ended = max(keys, default=-1) + 1
        else:
            generation = step.generations.get(self.owner, FIRST)
            must_end |= generation.is_used and generation.number in keys
            if must_end and generation.is_used:
                keys.setdefault(generation.number)
            if must_end:
                generation = after_erasure(generation)
            self.ended = generation.number
        self.needs_event = must_end
        return Erased(owner=self.owner) if must_end else None

    async def _shows_clear_values(self, read_history: ReadHistory) -> bool:
        """Whether the owner has values under no key, which no later `Erased` hides yet."""
        records = await read_history()
        clear = await owners_in_the_clear(self.store, self.session, records)
        self.in_the_clear = [record.sequence for record, owner in clear if owner == self.owner]
        if not self.in_the_clear:
            return False
        later = (record for record in records if record.sequence > self.in_the_clear[-1])
        return Erased(owner=self.owner) not in map(self.store.sealing.erasures.erasure_in, later)


def _is_alive(entry: Record | None) -> bool:
    return entry is not None and bool(entry.data) and not is_tombstone(entry)


@dataclass(slots=True)
class Erasure:
    """One call of `Keyring.erase`."""

    vault: Vault
    stores: Mapping[str, ErasableStore]
    owner: str
    only: set[str] | None
    """The names of the stores to erase from; `None` for all."""
    tenant: str | None
    """The tenant to erase from, in stores that have tenants; `None` for all."""
    _newest: int = 0
    """The last sequence of the aggregates that the owner has been erased from."""
    _has_written: bool = False
    _damage: DecodeError | HistoryLost | None = None

    async def run(self) -> Position | None:
        session = self.vault.session
        await session.reader.confirm_leader(session.deadline())
        found = list((await self._find()).items())
        if found:
            await session.reader.confirm_leader(session.deadline())
        for start in range(0, len(found), _AT_ONCE):
            some = found[start : start + _AT_ONCE]
            await run_together(self._erase(*aggregate, each) for aggregate, each in some)
        if self._damage:
            raise self._damage
        return session.position(self._newest) if self._has_written else None

    async def _find(self) -> dict[_StoreAndId, _Found]:
        """What the owner has, by store and id.

        A key is in the bucket before its first use, so this misses no stored value.
        """
        found: defaultdict[_StoreAndId, _Found] = defaultdict(_Found)
        async with self.vault.searching.held():
            for store_name in list(self.only or self.stores):
                store = self.stores[store_name]
                await store.tenancy.check(self.vault.session, self.vault.session.deadline())
                if store.fields.describe():
                    ids = await ClearValueSearch(self.vault, store).run(self.owner)
                    for id in filter(self._covers, ids):
                        found[store_name, id].has_clear_values = True
        async for text, aggregate, entry in self._entries():
            if name := KeyName.parse(text):
                if name.store in self.stores or _is_alive(entry):
                    found[aggregate].keys[name.generation] = entry
            elif is_note(text):
                found[aggregate].has_clear_values = True
        if self.only is None:
            self._check_whole(found)
            self._check_not_shared(found)
            return found
        return {aggregate: each for aggregate, each in found.items() if aggregate[0] in self.only}

    def _covers(self, id: str) -> bool:
        return self.tenant is None or tenant_of(id) in (None, self.tenant)

    async def _entries(self) -> AsyncIterator[tuple[str, _StoreAndId, Record | None]]:
        """The name, the aggregate and the entry of each of the owner's keys and notes."""
        session = self.vault.session
        bucket = self.vault.bucket
        stream = await self.vault.describe(session.deadline())
        if stream is None:
            return
        listed = {name async for name in session.list_bucket(bucket, stream, keys_of(self.owner))}
        aggregates = {}
        for name in sorted(listed):
            aggregate = aggregate_in(name)
            if aggregate and self._covers(aggregate[1]):
                aggregates[name] = aggregate
        names = list(aggregates)
        for start in range(0, len(names), _ENTRIES_AT_ONCE):
            some = names[start : start + _ENTRIES_AT_ONCE]
            entries = await bucket.get_many(some, session.deadline())
            for name, entry in zip(some, entries, strict=True):
                yield name, aggregates[name], entry

    def _check_whole(self, aggregates: Collection[_StoreAndId]) -> None:
        """Refuse an erasure from every store if it would miss data, or might hit someone else's."""
        unknown = {store for store, _ in aggregates if store not in self.stores}
        if unknown:
            raise InvalidInput(
                f"owner {self.owner!r} has data in store {', '.join(sorted(unknown))}, which this "
                "keyring was not given, so nothing was erased; make that EventStore with it first"
            )
        named = {store for store, id in aggregates if own_id(id) == self.owner}
        own = sorted(store for store in named if self.stores[store].fields.ids_are_owners)
        if len(own) > 1 and self.owner.lstrip("-").isdecimal():
            raise InvalidInput(
                f"{self.owner} is an id in the stores {', '.join(own)}, and may stand for several "
                "people, so nothing was erased; give erase this person's stores=[...]"
            )

    def _check_not_shared(self, found: Mapping[_StoreAndId, _Found]) -> None:
        """Refuse to erase a tenant's owner who also has data in a shared store.

        Other tenants may use the same id for someone else, and an erasure is final.
        """
        shared = {
            store
            for (store, id), each in found.items()
            if tenant_of(id) is None and each.is_readable
        }
        if self.tenant is not None and shared:
            raise InvalidInput(
                f"owner {self.owner!r} also has data in the shared store "
                f"{', '.join(sorted(shared))}, which may not be of tenant {self.tenant!r}, so "
                "nothing was erased; give erase this person's stores=[...]"
            )

    async def _erase(self, store: str, id: str, found: _Found) -> None:
        session = self.vault.session
        end = _Ending(session, self.stores[store], self.owner, found)
        try:
            position = await self.stores[store].append_chosen(session, id, end.choose)
        except (DecodeError, HistoryLost) as error:  # It must not hold up the other aggregates.
            self._damage = self._damage or error
            return
        if end.in_the_clear:
            logger.error(
                "owner %r has values from before their fields were marked Personal, with that "
                "owner, in %s %s, first at sequence %d. Reads now hide them, but they stay on "
                "disk; remove and purge that aggregate, or %s",
                self.owner,
                store,
                quoted(id),
                end.in_the_clear[0],
                REPAIR_EVENT,
            )
        if position and (end.ended or end.in_the_clear):
            self._newest = max(self._newest, position.sequence)
        self._has_written |= end.needs_event
        for generation, entry in found.keys.items():
            if generation < end.ended:
                name = str(KeyName(self.owner, store, id, generation))
                was_alive = await self.vault.destroy(name, entry, session.deadline())
                self._has_written |= was_alive
