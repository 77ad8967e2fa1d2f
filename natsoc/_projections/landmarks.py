"""The event ids that a checkpoint keeps, so that it can find its place in a copy of the stream."""

from natsoc._format.checkpoints import NO_ID, StoredCheckpoint, open_sequences, short_id
from natsoc._format.commits import event_id
from natsoc._format.record import Record
from natsoc._projections.schedule import Schedule

_SLACK = 100


class Landmarks:
    """One term's."""

    def __init__(self, stored: StoredCheckpoint) -> None:
        self._ids = stored.open_ids()  # by sequence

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
