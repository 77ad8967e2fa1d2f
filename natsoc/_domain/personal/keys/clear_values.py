"""Finding the aggregates in which an owner has values from before their fields were marked.

An erasure finds aggregates by the names of their keys, and these values have no key. So the first
erasure reads each store's history, and leaves a *note* in the bucket for each such owner and
aggregate. Later erasures read only the events that are new.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from natsoc._domain.personal.holder import ErasableStore
from natsoc._domain.personal.keys.vault import Vault
from natsoc._format.commits import is_marker
from natsoc._format.personal import SearchProgress, key_entry, note_name, progress_name
from natsoc._format.record import Record, stored_time
from natsoc._log.session import Replaced, Session
from natsoc._tasks import run_together

_WORTH_SAVING = 64
"""Progress is saved after this many events. Fewer are as quickly read again."""
_AT_ONCE = 256


async def owners_in_the_clear(
    store: ErasableStore, session: Session, records: Sequence[Record]
) -> list[tuple[Record, str]]:
    """Each record that has a value under no key of its owner, once with each such owner."""
    keyless = store.fields.keyless
    suspects = [record for record in records if not is_marker(record) and keyless.marks(record)]
    secrets = await store.sealing.unseal(session, suspects, session.deadline(), to_head=True)
    return [
        (record, owner)
        for record in suspects
        for owner in keyless.owners(record, secrets.get(record.sequence))
    ]


@dataclass(slots=True)
class ClearValueSearch:
    """One search through the events that are new in one store."""

    vault: Vault
    store: ErasableStore
    _unsaved: set[tuple[str, str]] = field(default_factory=set)  # owners and ids

    async def run(self, owner: str) -> set[str]:
        """Search, and return the ids of the owner's aggregates whose notes are not saved yet."""
        session = self.vault.session
        layout = self.store.sealing.layout
        name = progress_name(self.store.sealing.store, self.store.fields.describe())
        after = await self._find_start(name)
        last, newest = await session.head(layout.every, session.deadline())
        scan = session.scan(layout.every, after, last, newest)
        count = 0
        while page := await scan.page(session.deadline()):
            for record, found_owner in await owners_in_the_clear(self.store, session, page):
                self._unsaved.add((found_owner, layout.id_in(record.subject)))
            count += len(page)
            if count >= _WORTH_SAVING:
                await self._save(name, page[-1])
                count = 0
        return {id for each, id in self._unsaved if each == owner}

    async def _find_start(self, name: str) -> int:
        """The sequence that earlier searches reached; 0 if the stream was restored or copied."""
        session = self.vault.session
        entry = await self.vault.bucket.get(name, session.deadline(), confirm=False)
        with suppress(ValueError, Replaced):
            progress = SearchProgress.model_validate_json(entry.data if entry else b"")
            sequence = session.stream.check_position(progress.position)
            await session.reader.check_not_replaced(sequence, progress.time, session.deadline())
            return sequence
        return 0

    async def _save(self, name: str, last: Record) -> None:
        session = self.vault.session
        bucket = self.vault.bucket
        notes = [note_name(owner, self.store.sealing.store, id) for owner, id in self._unsaved]
        for start in range(0, len(notes), _AT_ONCE):
            some = notes[start : start + _AT_ONCE]
            await run_together(
                bucket.put(note, key_entry(None), session.deadline()) for note in some
            )
        progress = SearchProgress(position=last.position, time=stored_time(last))
        await bucket.put(name, progress.model_dump_json().encode(), session.deadline())
        self._unsaved.clear()
