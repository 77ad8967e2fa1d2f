"""Erasing one owner. Each step can be repeated, and in each aggregate they are in this order:

1. `Erased` is stored, under the guard. From then on no write can use the owner's key.
2. That key is destroyed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from natsoc._domain.append import Append
from natsoc._domain.attempt import Attempt
from natsoc._domain.codec import Draft
from natsoc._domain.context import event_headers
from natsoc._domain.expect import ANY
from natsoc._domain.personal.generations import FIRST, after_erasure
from natsoc._domain.personal.marks import Erased
from natsoc._domain.store import EventStore
from natsoc._errors import DecodeError, HistoryLost, InvalidInput
from natsoc._format.personal import KeyName, keys_of
from natsoc._format.record import Record
from natsoc._format.tokens import Position
from natsoc._log.session import Stream
from natsoc._privacy.vault import Vault, is_tombstone
from natsoc._tasks import run_together

_AT_ONCE = 64

_Entries = dict[int, Record | None]
"""One aggregate's keys of the owner, by generation."""


@dataclass(slots=True)
class _EndGeneration(Append):
    """Appends `Erased`, if the aggregate has data under one of the keys that were listed.

    A key that no event uses is left alone: a write that is under way may have chosen it.
    """

    owner: str
    listed: _Entries
    ended: int = 0
    """How many generations are over once it has run."""

    async def prepare(self) -> None:
        step = await self.attempt.load(self.tips, self.id, self.filter)
        generation, self.drafts = step.generations.get(self.owner, FIRST), []
        if generation.is_used and generation.number in self.listed:
            self.drafts, generation = [await self._draft()], after_erasure(generation)
        self.ended = generation.number
        await Append.prepare(self)

    async def _draft(self) -> Draft:
        """`Erased` lacks the layout's attributes, and the stream may take only certain values."""
        codec, attempt = self.tips.codec, self.attempt
        draft = codec.encode(self.id, Erased(owner=self.owner), event_headers(None))
        if not codec.layout.attributes:
            return draft
        _, newest = await attempt.session.head(self.filter, attempt.deadline)
        other = newest.subject if newest else ""
        return replace(draft, subject=codec.layout.with_attributes_of(draft.subject, other))


@dataclass(slots=True)
class Erasure:
    vault: Vault
    stores: Mapping[str, EventStore[Any]]
    owner: str
    _newest: int = 0
    """The last sequence of the aggregates that the owner has been erased from."""
    _has_written: bool = False
    _damage: DecodeError | HistoryLost | None = None

    async def run(self, stream: Stream) -> Position | None:
        """`stream` describes the bucket."""
        session, found = self.vault.session, list((await self._find(stream)).items())
        if found:
            await session.wait_for_leader(session.deadline())
        for start in range(0, len(found), _AT_ONCE):
            some = found[start : start + _AT_ONCE]
            await run_together(self._erase(*aggregate, entries) for aggregate, entries in some)
        if self._damage:
            raise self._damage
        return session.position(self._newest) if self._has_written else None

    async def _find(self, stream: Stream) -> dict[tuple[str, str], _Entries]:
        """A key is filed before its first use, so this has all data that is stored by now."""
        session, bucket, filter = self.vault.session, self.vault.bucket, keys_of(self.owner)
        names = sorted({name async for name in session.list_bucket(bucket, stream, filter)})
        found: dict[tuple[str, str], _Entries] = {}
        unknown = set()
        for start in range(0, len(names), 1000):
            entries = await bucket.get_many(some := names[start : start + 1000], session.deadline())
            for text, entry in zip(some, entries, strict=True):
                if (name := KeyName.parse(text)) and name.store in self.stores:
                    found.setdefault((name.store, name.id), {})[name.generation] = entry
                elif name and entry and entry.data and not is_tombstone(entry):
                    unknown.add(name.store)
        if unknown:
            raise InvalidInput(
                f"owner {self.owner!r} has data in store {', '.join(sorted(unknown))}, which this "
                "keyring was not given, so nothing was erased; make that EventStore with it first"
            )
        return found

    async def _erase(self, store: str, id: str, entries: _Entries) -> None:
        session, tips = self.vault.session, self.stores[store]._tips
        filter, scope = tips.codec.layout.filter_and_scope(id)
        attempt = Attempt(session, None, session.deadline())
        end = _EndGeneration(attempt, scope, None, ANY, tips, id, filter, [], self.owner, entries)
        try:
            position = (await end.run()).position
        except (DecodeError, HistoryLost) as error:  # It must not hold up the other aggregates.
            self._damage = self._damage or error
            return
        if position and end.ended:
            self._newest = max(self._newest, position.sequence)
        self._has_written |= bool(end.drafts)
        for generation, entry in entries.items():
            if generation < end.ended:
                name = str(KeyName(self.owner, store, id, generation))
                was_alive = await self.vault.destroy(name, entry, session.deadline())
                self._has_written |= was_alive
