"""The event ids that a checkpoint keeps, so that it can find its place in a copy of the stream."""

from natsoc._format.checkpoints import NO_ID, LastEvent, StoredCheckpoint, open_sequences, short_id
from natsoc._format.commits import event_id, is_marker
from natsoc._format.record import Record
from natsoc._log.session import Session
from natsoc._projections.schedule import Schedule
from natsoc._tasks import run_together

_SLACK = 100
_AT_ONCE = 64


class Landmarks:
    """One term's."""

    def __init__(self, stored: StoredCheckpoint) -> None:
        self.last_event = stored.last_event
        """As the term began."""
        self._stored = stored
        self._ids = stored.open_ids()  # by sequence

    async def look_up(self, session: Session) -> None:
        """Read the events whose ids an earlier release has left out. Some may be gone."""
        stored = self._stored
        end = stored.ahead.sequence if stored.ahead else stored.sequence
        unknown = [sequence for sequence, id in self._ids.items() if id == NO_ID]
        if not (unknown or (self.last_event is None and end)):
            return
        time = stored.ahead.time if stored.ahead else stored.time
        await session.check_not_replaced(end, time, session.deadline())
        for start in range(0, len(unknown), _AT_ONCE):
            some = unknown[start : start + _AT_ONCE]
            reads = (session.record_at(each, session.deadline(), end) for each in some)
            for record in filter(None, await run_together(reads)):
                self.note(record)
        if self.last_event is None:
            last = await session.record_at(end, session.deadline(), end)
            if last and not is_marker(last):
                self.last_event = LastEvent(end, event_id(last))

    def note(self, record: Record) -> None:
        """For an event that is parked, and so about to leave memory."""
        self._ids[record.sequence] = short_id(event_id(record))

    def ids_of(self, sequences: list[int], schedule: Schedule) -> str:
        """The checkpoint's `event_ids`, for these parked and unfinished events."""
        if len(self._ids) > 2 * len(sequences) + _SLACK:
            wanted = [*sequences, *open_sequences(None, schedule.parking.by_aggregate.values())]
            self._ids = {each: self._ids[each] for each in wanted if each in self._ids}
        for sequence in sequences:
            if sequence not in self._ids and (record := schedule.unfinished_at(sequence)):
                self.note(record)
        return "".join([self._ids.get(sequence, NO_ID) for sequence in sequences])
