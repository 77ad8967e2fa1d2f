"""Encrypting a store's marked values for a commit, and decrypting them for a read."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple

from natsoc._domain.personal.erasures import Erasures, LastErased
from natsoc._domain.personal.generations import FIRST, Generation, Generations, after_erasure
from natsoc._domain.personal.marks import Erased
from natsoc._domain.personal.split import Split
from natsoc._errors import DecodeError
from natsoc._exposure import note_exposure
from natsoc._format.events import is_encrypted
from natsoc._format.layout import Layout
from natsoc._format.personal import KeyName, header_value, stored_parts
from natsoc._format.record import Record
from natsoc._format.tenants import quoted
from natsoc._log.session import Session
from natsoc._tasks import run_together
from natsoc._time import Deadline

_SLICE = 2000
"""So many records are decrypted before other tasks may run."""


class Unreadable(NamedTuple):
    problem: str
    cure: str
    detail: str = ""
    """What differs from one event to the next."""

    def __str__(self) -> str:
        return f"{self.problem}{self.detail and f' ({self.detail})'}; {self.cure}"


_CHANGED = Unreadable(
    "its encrypted fields were changed, or their key was replaced", "restore them from a backup"
)


FoundKey = bytes | Unreadable | None
"""`None` if it has been destroyed."""


class Opened(NamedTuple):
    """What the keyring knows of one event."""

    parts: list[bytes]
    """For each owner who is not erased: a JSON object of the marked members."""
    erased: list[str]
    """The owners who have been erased since it was written."""


Secrets = Opened | Unreadable

NO_SECRETS: Mapping[int, Secrets] = MappingProxyType({})


class Keys(ABC):
    """What a store needs of its keyring. The core does not import `cryptography`."""

    @abstractmethod
    async def to_read(
        self, names: Collection[str], deadline: Deadline, *, confirm: bool
    ) -> Mapping[str, FoundKey]:
        """Without `confirm`, a cached key is given although it may have been destroyed since."""

    @abstractmethod
    async def to_write(self, name: str, deadline: Deadline, is_used: bool) -> FoundKey:
        """It is stored when this returns. It is made, unless an event has used it already."""

    @staticmethod
    @abstractmethod
    def encrypt(key: bytes, name: str, secret: bytes) -> bytes: ...

    @staticmethod
    @abstractmethod
    def decrypt(key: bytes, name: str, part: bytes) -> bytes | None:
        """`None` unless `encrypt` gave exactly that, for this key and name."""


@dataclass(frozen=True, slots=True)
class Sealing:
    store: str
    layout: Layout
    keys: Callable[[Session], Keys]
    erasures: Erasures
    keyless: Callable[[Record], object]
    """Whether it has a value that is under no key of its owner."""

    async def seal(
        self,
        session: Session,
        id: str,
        generations: Generations,
        events: Sequence[tuple[Any, Split | None]],
        deadline: Deadline,
    ) -> tuple[list[str], Generations]:
        """The header of each new event, or an empty text; and the generations after them.

        A key is destroyed only once `Erased` is stored. So if the commit's guard holds, the keys
        that were chosen by `generations` still exist.
        """
        keys, headers, changed = self.keys(session), [], dict[str, Generation]()
        owners = list({owner for _, split in events if split for owner in split.secrets})
        chosen = {}
        if len(owners) > 1:
            each = (
                self._choose_key(keys, id, o, generations.get(o, FIRST), deadline) for o in owners
            )
            chosen = dict(zip(owners, await run_together(each), strict=True))
        for event, split in events:
            parts = []
            if type(event) is Erased:
                chosen.pop(event.owner, None)
                before = changed.get(event.owner) or generations.get(event.owner, FIRST)
                changed[event.owner] = after_erasure(before)
            for owner, secret in split.secrets.items() if split else ():
                before = changed.get(owner) or generations.get(owner, FIRST)
                if owner not in chosen:
                    chosen[owner] = await self._choose_key(keys, id, owner, before, deadline)
                number, name, key = chosen[owner]
                parts.append((name, keys.encrypt(key, name, secret)))
                if before != (number, True):
                    changed[owner] = Generation(number, is_used=True)
            headers.append(header_value(parts))
        return headers, {**generations, **changed} if changed else generations

    async def _choose_key(
        self, keys: Keys, id: str, owner: str, generation: Generation, deadline: Deadline
    ) -> tuple[int, str, bytes]:
        """A tombstone is passed over: the history is stale, or was restored from a backup."""
        number, is_used = generation
        while True:
            name = _name_text(owner, self.store, id, number)
            key = await keys.to_write(name, deadline, is_used)
            if isinstance(key, bytes):
                return number, name, key
            if key:
                text = f"cannot write to {self.store} {quoted(id)}: {key}"
                raise DecodeError(text, subject=self.layout.filter(id), sequence=0)
            number, is_used = number + 1, False

    def generations_after(self, before: Generations, records: Iterable[Record]) -> Generations:
        """Damage is passed over, so that it cannot keep an aggregate from being erased."""
        after = dict(before)
        for record in records:
            if parts := stored_parts(record):
                for text, _ in parts:
                    if isinstance(name := self._own_name(text, record), KeyName):
                        after[name.owner] = Generation(name.generation, is_used=True)
            elif (erased := self.erasures.erasure_in(record)) and erased.owner in after:
                after[erased.owner] = after_erasure(after[erased.owner])
        return after

    async def unseal(
        self, session: Session, records: Sequence[Record], deadline: Deadline, *, to_head: bool
    ) -> dict[int, Secrets]:
        """By sequence, for those of `records` that have encrypted fields or erased values.

        What an `Erased` among them ends needs no key. If they reach `to_head` of their aggregate,
        there is no other, and so a cached key is as good as a fresh one.
        """
        note_exposure()
        keys = self.keys(session)
        found: dict[int, Secrets] = {}
        erased: LastErased = {}
        for end in range(len(records), 0, -_SLICE):
            if end < len(records):
                await asyncio.sleep(0)
                deadline = session.deadline()
            some = records[max(0, end - _SLICE) : end]
            wanted = self._sift(some, erased, found)
            names = {text for _, text, _, _ in wanted}
            by_name = await keys.to_read(names, deadline, confirm=not to_head)
            for sequence, text, owner, part in wanted:
                key, secrets = by_name[text], found[sequence]
                if isinstance(secrets, Unreadable):
                    continue
                if key is None:
                    secrets.erased.append(owner)
                elif isinstance(key, Unreadable):
                    found[sequence] = key
                elif secret := keys.decrypt(key, text, part):
                    secrets.parts.append(secret)
                else:
                    found[sequence] = _CHANGED
            if (erased or not to_head) and (clear := list(filter(self.keyless, some))):
                known = erased if to_head else await self.erasures.read(session, deadline)
                self._hide(clear, known, found)
        return found

    def _sift(
        self, records: Sequence[Record], erased: LastErased, found: dict[int, Secrets]
    ) -> list[tuple[int, str, str, bytes]]:
        """Each part to decrypt, after its sequence, its key's name and its owner.

        It goes backwards, and adds to `erased` and `found`.
        """
        wanted = []
        for record in reversed(records):
            if (parts := stored_parts(record)) is None:
                self.erasures.note(erased, record)
                continue
            opened = found[record.sequence] = Opened([], [])
            for text, part in parts:
                if isinstance(name := self._own_name(text, record), Unreadable):
                    found[record.sequence] = name
                elif erased and name.owner in erased.get(name.id, ()):
                    opened.erased.append(name.owner)
                else:
                    wanted.append((record.sequence, text, name.owner, part))
        return wanted

    def _hide(self, clear: list[Record], erased: LastErased, found: dict[int, Secrets]) -> None:
        """No key of its owner covers such a value, so only a later `Erased` ends it."""
        for record in clear:
            last = erased.get(self.layout.id_in(record.subject), {})
            owners = [owner for owner, sequence in last.items() if sequence > record.sequence]
            if owners and not is_encrypted(record):
                found.setdefault(record.sequence, Opened([], []))
            if isinstance(opened := found.get(record.sequence), Opened):
                opened.erased.extend(owners)

    def _own_name(self, text: str, record: Record) -> KeyName | Unreadable:
        if (name := _parse_name(text)) is None:
            return _CHANGED
        if name.store != self.store or name.id != self.layout.id_in(record.subject):
            return Unreadable(
                "its encrypted fields were moved from another aggregate",
                "keep a store's name and its ids when you copy events",
                f"{name.store} {quoted(name.id)}",
            )
        return name


def needs_new_key(generations: Generations, events: Sequence[tuple[Any, Split | None]]) -> bool:
    for _, split in events:
        for owner in split.secrets if split else ():
            if not generations.get(owner, FIRST).is_used:
                return True
    return False


_parse_name = lru_cache(maxsize=4096)(KeyName.parse)


@lru_cache(maxsize=4096)
def _name_text(owner: str, store: str, id: str, generation: int) -> str:
    return str(KeyName(owner, store, id, generation))
