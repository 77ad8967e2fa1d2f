"""Encrypting a store's marked values for a commit, and decrypting them for a read.

An event has one encrypted *part* for each owner, in a header. The part names its key by owner,
store, aggregate and generation. A read decrypts each part, unless its owner has been erased since,
and the field then keeps its replacement.
"""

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
"""After decrypting this many records, a read lets other tasks run."""


class Unreadable(NamedTuple):
    """Why a key, or an event's encrypted fields, cannot be read."""

    problem: str
    cure: str
    detail: str = ""
    """What differs from one event to the next."""

    def __str__(self) -> str:
        detail = f" ({self.detail})" if self.detail else ""
        return f"{self.problem}{detail}; {self.cure}"


_CHANGED = Unreadable(
    "its encrypted fields were changed, or their key was replaced", "restore them from a backup"
)


FoundKey = bytes | Unreadable | None
"""A key, or why it cannot be read, or `None` if it has been destroyed."""


class Opened(NamedTuple):
    """The decrypted values of one event."""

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
        """The keys, by name. Without `confirm`, a cached key may have been destroyed since."""

    @abstractmethod
    async def to_write(self, name: str, deadline: Deadline, is_used: bool) -> FoundKey:
        """The key to encrypt with, which is stored by the time that this returns.

        A missing key is made, unless `is_used` says that an event already names it.
        """

    @staticmethod
    @abstractmethod
    def encrypt(key: bytes, name: str, secret: bytes) -> bytes: ...

    @staticmethod
    @abstractmethod
    def decrypt(key: bytes, name: str, part: bytes) -> bytes | None:
        """The secret, or `None` unless `encrypt` made this very part with this key and name."""


@dataclass(frozen=True, slots=True)
class Sealing:
    """Encrypts and decrypts the marked values of one store."""

    store: str
    layout: Layout
    keys: Callable[[Session], Keys]
    erasures: Erasures
    keyless: Callable[[Record], object]
    """True for a record with a marked value that is under no key of its owner."""

    async def seal(
        self,
        session: Session,
        id: str,
        generations: Generations,
        events: Sequence[tuple[Any, Split | None]],
        deadline: Deadline,
    ) -> tuple[list[str], Generations]:
        """Return each new event's header, empty if it needs none, and the generations after them.

        A key is destroyed only once `Erased` is stored. So if the commit's guard holds, the keys
        that were chosen by `generations` still exist.
        """
        keys = self.keys(session)
        headers = []
        changed: dict[str, Generation] = {}
        owners = list({owner for _, split in events if split for owner in split.secrets})
        chosen = {}
        if len(owners) > 1:  # Their keys are fetched at the same time.
            choices = (
                self._choose_key(keys, id, owner, generations.get(owner, FIRST), deadline)
                for owner in owners
            )
            chosen = dict(zip(owners, await run_together(choices), strict=True))
        for event, split in events:
            parts = []
            if type(event) is Erased:
                chosen.pop(event.owner, None)
                before = changed.get(event.owner) or generations.get(event.owner, FIRST)
                changed[event.owner] = after_erasure(before)
            if split:
                for owner, secret in split.secrets.items():
                    before = changed.get(owner) or generations.get(owner, FIRST)
                    if owner not in chosen:
                        chosen[owner] = await self._choose_key(keys, id, owner, before, deadline)
                    number, name, key = chosen[owner]
                    parts.append((name, keys.encrypt(key, name, secret)))
                    if before.number != number or not before.is_used:
                        changed[owner] = Generation(number, is_used=True)
            headers.append(header_value(parts))
        if changed:
            generations = {**generations, **changed}
        return headers, generations

    async def _choose_key(
        self, keys: Keys, id: str, owner: str, generation: Generation, deadline: Deadline
    ) -> tuple[int, str, bytes]:
        """The generation number, name and bytes of the key for the owner's next value.

        If that key is destroyed, the history is stale or was restored from a backup, and the next
        generation is tried.
        """
        number, is_used = generation
        while True:
            name = _name_text(owner, self.store, id, number)
            key = await keys.to_write(name, deadline, is_used)
            if isinstance(key, bytes):
                return number, name, key
            if key:
                text = f"cannot write to {self.store} {quoted(id)}: {key}"
                raise DecodeError(text, subject=self.layout.filter(id), sequence=0)
            number += 1
            is_used = False

    def generations_after(self, before: Generations, records: Iterable[Record]) -> Generations:
        """The owners' generations after these records.

        A damaged record is skipped, so that it cannot keep an aggregate from being erased.
        """
        after = dict(before)
        for record in records:
            if parts := stored_parts(record):
                for text, _ in parts:
                    name = self._own_name(text, record)
                    if isinstance(name, KeyName):
                        after[name.owner] = Generation(name.generation, is_used=True)
            else:
                erased = self.erasures.erasure_in(record)
                if erased and erased.owner in after:
                    after[erased.owner] = after_erasure(after[erased.owner])
        return after

    async def unseal(
        self, session: Session, records: Sequence[Record], deadline: Deadline, *, to_head: bool
    ) -> dict[int, Secrets]:
        """The secrets, by sequence, of the records that have encrypted fields or erased values.

        A value that an `Erased` among the records has ended needs no key. `to_head` says that the
        records reach their aggregate's head. There is then no other `Erased`, and so a cached key
        is as good as a fresh one.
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
                key = by_name[text]
                secrets = found[sequence]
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
            if erased or not to_head:
                clear = list(filter(self.keyless, some))
                if clear:
                    known = erased if to_head else await self.erasures.read(session, deadline)
                    self._hide(clear, known, found)
        return found

    def _sift(
        self, records: Sequence[Record], erased: LastErased, found: dict[int, Secrets]
    ) -> list[tuple[int, str, str, bytes]]:
        """The parts to decrypt, each as a sequence, a key's name, an owner and the part's bytes.

        It goes from the newest record to the oldest, so that it has seen an `Erased` before the
        values that this ends. It adds to `erased` and `found`.
        """
        wanted = []
        for record in reversed(records):
            parts = stored_parts(record)
            if parts is None:
                self.erasures.note(erased, record)
                continue
            opened = Opened([], [])
            found[record.sequence] = opened
            for text, part in parts:
                name = self._own_name(text, record)
                if isinstance(name, Unreadable):
                    found[record.sequence] = name
                elif erased and name.owner in erased.get(name.id, ()):
                    opened.erased.append(name.owner)
                else:
                    wanted.append((record.sequence, text, name.owner, part))
        return wanted

    def _hide(self, clear: list[Record], erased: LastErased, found: dict[int, Secrets]) -> None:
        """Mark as erased the owners whose `Erased` follows these records, which no key covers."""
        for record in clear:
            last = erased.get(self.layout.id_in(record.subject), {})
            owners = [owner for owner, sequence in last.items() if sequence > record.sequence]
            if owners and not is_encrypted(record):
                found.setdefault(record.sequence, Opened([], []))
            opened = found.get(record.sequence)
            if isinstance(opened, Opened):
                opened.erased.extend(owners)

    def _own_name(self, text: str, record: Record) -> KeyName | Unreadable:
        """Parse the name of a key, which must belong to the record's own aggregate."""
        name = _parse_name(text)
        if name is None:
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
        if split:
            for owner in split.secrets:
                if not generations.get(owner, FIRST).is_used:
                    return True
    return False


_parse_name = lru_cache(maxsize=4096)(KeyName.parse)


@lru_cache(maxsize=4096)
def _name_text(owner: str, store: str, id: str, generation: int) -> str:
    return str(KeyName(owner, store, id, generation))
