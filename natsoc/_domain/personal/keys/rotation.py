"""Wrapping every key anew, with the first master key."""

from dataclasses import dataclass

from natsoc._domain.personal.keys.vault import Vault
from natsoc._domain.personal.sealing import Unreadable
from natsoc._errors import DecodeError
from natsoc._format.personal import WITNESS, key_entry
from natsoc._format.record import Record
from natsoc._log.session import Stream
from natsoc._tasks import run_together

_AT_ONCE = 256


@dataclass(slots=True)
class Rotation:
    vault: Vault
    _count: int = 0
    _damage: DecodeError | None = None

    async def run(self, stream: Stream) -> int:
        """Returns how many keys were wrapped anew.

        An entry that is written meanwhile needs nothing: it is a tombstone, or has the present
        master key.
        """
        session = self.vault.session
        bucket = self.vault.bucket
        some: list[Record] = []
        entries = session.read_bucket(bucket, stream, stream.last_sequence, session.deadline())
        async for _, entry in entries:
            if len(some) == _AT_ONCE:
                await run_together(map(self._wrap_anew, some))
                some.clear()
            some.append(entry)
        if some:
            await run_together(map(self._wrap_anew, some))
        if self._damage:
            raise self._damage
        return self._count

    async def _wrap_anew(self, entry: Record) -> None:
        vault = self.vault
        name = self.vault.bucket.key_of(entry)

        def wrapped_anew(entry: Record | None) -> bytes | None:
            if not entry or not entry.data:
                return None
            key = vault.open(name, entry)
            if not key:
                return None
            if isinstance(key, Unreadable):
                text = f"all other keys were rotated, but {key}"
                self._damage = DecodeError(text, subject=entry.subject, sequence=entry.sequence)
                return None
            value = key_entry(vault.masters.wrap(key))
            return None if value == entry.data else value

        was_stored = await vault.update(name, entry, wrapped_anew, vault.session.deadline())
        if was_stored and name != WITNESS:
            self._count += 1
