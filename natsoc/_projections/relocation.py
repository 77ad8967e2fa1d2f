"""Moving a checkpoint to a copy of its stream, in which the same events have other sequences.

The checkpoint names the newest finished event, and the earlier events that are parked or
unfinished. The copy is read from its start, and each of them is found by its id. A checkpoint that
an earlier release wrote has no ids, so its last event is found by its time.
"""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from typing import Any

from natsoc._errors import HistoryLost
from natsoc._format.checkpoints import (
    BEGINNING,
    NO_ID,
    Ahead,
    LastEvent,
    ParkedEvents,
    Place,
    StoredCheckpoint,
    short_id,
)
from natsoc._format.commits import commit_end, commit_start, event_id, is_marker
from natsoc._format.record import Record, original_time, stored_time, was_ingested
from natsoc._format.tokens import Position
from natsoc._log.session import Replaced, Session
from natsoc._projections.definition import Definition
from natsoc._projections.stores import end_of, lagging


async def is_in_place(session: Session, stored: StoredCheckpoint) -> bool:
    """Whether the checkpoint is of this stream's present history, and so needs no move."""
    if not session.stream.origin.owns(Position.parse(stored.position)):
        return False
    try:
        if stored.sequence:
            await session.reader.check_not_replaced(
                stored.sequence, stored.time, session.deadline()
            )
    except Replaced:
        return False
    return True


async def relocated(
    definition: Definition[Any], session: Session, old: StoredCheckpoint
) -> StoredCheckpoint:
    """Return `old` with the sequences that its events have in this stream."""
    search = _PlaceSearch(definition.title, session, old)
    if any(place.store in old.stores for place in lagging(definition, old)):
        raise search.refusal("was still catching up on a store that was added")
    if NO_ID in old.open_ids().values():
        raise search.refusal("has parked or unfinished events whose ids an earlier natsoc left out")
    last = await search.run()
    new = StoredCheckpoint(
        str(session.position(0)),
        stores=old.stores,
        filters=old.filters,
        late_stores=old.late_stores,
        began=old.began,
        last_event=BEGINNING,
        last_step=old.last_step,
        state="clearing" if old.state == "clearing" else "",
        digest=old.digest,
        stale_from="" if old.digest else None,  # The copy may have been edited.
        is_of_a_copy=bool(old.digest),
        table=old.table,
    )
    return search.placed_after(last, new) if last else new


@dataclass(slots=True)
class _PlaceSearch:
    """Finds the events that an old checkpoint names in a copy of its stream."""

    title: str
    session: Session
    old: StoredCheckpoint
    _open: dict[int, Record] = field(default_factory=dict)
    """The parked and unfinished events, by their old sequences. The copy may lack some."""
    _store_ends: dict[str, int] = field(default_factory=dict)
    """For each dropped store, the new sequence of the event at which it was dropped, by id."""

    def refusal(self, why: str) -> HistoryLost:
        return HistoryLost(
            f"{self.title} {why}, so it cannot be relocated, and nothing was changed; import the "
            'whole export, or else reset it ("A bad event" in docs/stored-data.md)'
        )

    async def run(self) -> Record | None:
        """Find the newest finished event in the copy; `None` if no event was finished."""
        old = self.old
        if old.last_event == BEGINNING or not (old.sequence or old.ahead):
            return None
        stream = self.session.stream.name
        if old.last_event:
            async for record, id in self._read():
                if id == old.last_event.id:
                    return record
            id = old.last_event.id
            raise self.refusal(f"last handled the event {id!r:.80}, which stream {stream} lacks")
        time = end_of(old).time
        matches = [each async for each, _ in self._read() if _is_copy_from(each, time)]
        if not matches:
            raise self.refusal(f"last passed a message that stream {stream} has no copy of")
        is_in_doubt = commit_start(matches[0]) != commit_start(matches[-1])
        if is_in_doubt or (old.ahead and len(matches) > 1):
            raise self.refusal("knows its last event only by its time, which several have")
        return matches[-1]

    def placed_after(self, last: Record, new: StoredCheckpoint) -> StoredCheckpoint:
        """Return `new`, moved to just after `last`, with the old parked and unfinished events."""
        old = self.old
        unfinished = self._found(old.ahead.unfinished if old.ahead else ())
        position = last.sequence
        time = stored_time(last)
        ahead = None
        if unfinished or commit_end(last) > last.sequence:
            ahead = Ahead(position, time, tuple(each.sequence for each in unfinished))
            position = commit_start([*unfinished, last][0]) - 1
            time = 0
        ids = {each.sequence: short_id(event_id(each)) for each in self._open.values()}
        return new._replace(
            position=str(self.session.position(position)),
            time=time,
            ahead=ahead,
            parked=tuple(filter(None, map(self._moved, old.parked))),
            event_ids="".join(ids[sequence] for sequence in sorted(ids)),
            last_event=LastEvent(last.sequence, event_id(last)),
            began=position if old.began else old.began,
            behind=tuple(self._place_of(each, position) for each in old.behind),
        )

    def _found(self, sequences: tuple[int, ...]) -> list[Record]:
        found = [self._open[each] for each in sequences if each in self._open]
        return sorted(found, key=lambda record: record.sequence)

    def _moved(self, parked: ParkedEvents) -> ParkedEvents | None:
        sequences = tuple(each.sequence for each in self._found(parked.sequences))
        return replace(parked, sequences=sequences) if sequences else None

    def _place_of(self, old: Place, position: int) -> Place:
        """The new place of a dropped store. If in doubt, it errs towards repeating no event."""
        if old.event == "":
            return Place(old.store, 0, event="")
        return Place(old.store, self._store_ends.get(old.event or "", position), event=old.event)

    async def _read(self) -> AsyncIterator[tuple[Record, str]]:
        """Yield each message with its id, and note the other events that the checkpoint names."""
        session = self.session
        wanted = {id: sequence for sequence, id in self.old.open_ids().items()}
        store_ends = {place.event for place in self.old.behind}
        scan = session.scan(">", 0, *await session.head(">", session.deadline()))
        while page := await scan.page(session.deadline()):
            for record in page:
                id = event_id(record)
                if wanted:
                    sequence = wanted.get(short_id(id))
                    if sequence:
                        self._open[sequence] = record
                if id in store_ends:
                    self._store_ends[id] = record.sequence
                yield record, id


def _is_copy_from(record: Record, time: int) -> bool:
    return was_ingested(record) and not is_marker(record) and original_time(record) == time
