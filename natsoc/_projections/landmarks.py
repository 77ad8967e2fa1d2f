"""The event ids that a checkpoint keeps, so that it can find its place in a copy of the stream."""

from natsoc._format.checkpoints import NO_ID, LastEvent, StoredCheckpoint, open_sequences, short_id
from natsoc._format.commits import event_id, is_marker
from natsoc._format.record import Record
from natsoc._log.session import Session
from natsoc._projections.schedule import Schedule
from natsoc._projections.stores import end_of

_SLACK = 100
"""Ids that are not needed any more are dropped only in bulk, once there are at least this many."""
_AT_ONCE = 64


class Landmarks:
    """Knows the ids of one term's parked and unfinished events."""

    def __init__(self, stored: StoredCheckpoint) -> None:
        self.last_event = stored.last_event
        """The newest finished event as the term began."""
        self._stored = stored
        self._ids = stored.open_ids()  # by sequence

    async def look_up(self, session: Session) -> None:
        """Read the ids that a checkpoint of an earlier release lacks. Some events may be gone."""
        end = end_of(self._stored)
        unknown = [sequence for sequence, id in self._ids.items() if id == NO_ID]
        if not (unknown or (self.last_event is None and end.sequence)):
            return
        await session.reader.check_not_replaced(end.sequence, end.time, session.deadline())
        for start in range(0, len(unknown), _AT_ONCE):
            records = await session.reader.records_at(
                unknown[start : start + _AT_ONCE], session.deadline()
            )
            for record in filter(None, records):
                self.note(record)
        if self.last_event is None:
            last = await session.reader.record_at(end.sequence, session.deadline(), end.sequence)
            if last and not is_marker(last):
                self.last_event = LastEvent(end.sequence, event_id(last))

    def note(self, record: Record) -> None:
        """Remember the id of an event, which may be about to leave memory as it is parked."""
        self._ids[record.sequence] = short_id(event_id(record))

    def ids_of(self, sequences: list[int], schedule: Schedule) -> str:
        """The checkpoint's `event_ids`, for these parked and unfinished events."""
        if len(self._ids) > 2 * len(sequences) + _SLACK:
            wanted = [*sequences, *open_sequences(None, schedule.parking.by_aggregate.values())]
            self._ids = {each: self._ids[each] for each in wanted if each in self._ids}
        for sequence in sequences:
            if sequence in self._ids:
                continue
            if record := schedule.unfinished_at(sequence):
                self.note(record)
        return "".join([self._ids.get(sequence, NO_ID) for sequence in sequences])
