"""Which aggregates are removed, and which messages are theirs.

An aggregate's `Removed` comes after its events, so this takes two passes over the stream.
`RemovedAggregates` makes the first, and `Selection` the second.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter

from natsoc._cli.shared.keeping import Keep
from natsoc._cli.shared.scan import Condition, Walk
from natsoc._errors import HistoryLost
from natsoc._format.commits import as_whole_commit, event_id, is_marker
from natsoc._format.gaps import Ranges
from natsoc._format.record import Record, original_time, stored_size
from natsoc._format.removals import Removal, read_removal
from natsoc._format.subjects import matcher
from natsoc._log.read.commits import Grouper, describe_tear


@dataclass(slots=True)
class Aggregate:
    """A removed aggregate. `sequence`, `event_id` and `time` are those of its `Removed` event."""

    removal: Removal
    sequence: int
    event_id: str
    time: int
    is_in_use: bool = False
    """Whether a writer that does not know of removal has added events since."""
    is_chosen: bool = False
    """Whether this run is to purge it."""
    events: int = 0
    """How many of its events are stored before its `Removed`. `Selection` counts them."""


class RemovedAggregates:
    """Takes a stream's commits in order, and collects the removals. It raises at a torn commit."""

    def __init__(self, stream: str) -> None:
        self._stream = stream
        self._stores: dict[str, _Store] = {}  # by filter

    def __iter__(self) -> Iterator[Aggregate]:
        for store in self._stores.values():
            yield from store.aggregates.values()

    def add(self, commit: list[Record], condition: Condition) -> None:
        # A torn commit shows by the message that has the sequence of its end. If a purge deleted
        # that message, the commit would pass for whole.
        if condition in (Condition.TORN, Condition.UNFINISHED):
            raise HistoryLost(str(describe_tear(self._stream, commit[0])))
        for record in commit:
            removal = read_removal(record)
            known = self.owner_of(record)
            if removal is None:
                if known:
                    known.is_in_use = True
            # Only a first removal counts, or one that closes an aggregate that was in use again.
            elif not is_marker(record) and (known is None or known.is_in_use):
                if removal.store_filter not in self._stores:
                    self._stores[removal.store_filter] = _Store(removal)
                new = Aggregate(removal, record.sequence, event_id(record), original_time(record))
                self._stores[removal.store_filter].add(record.subject, new)

    def owner_of(self, record: Record) -> Aggregate | None:
        for store in self._stores.values():
            if aggregate := store.find(record.subject):
                return None if is_marker(record) else aggregate
        return None


class _Store:
    """One store's removed aggregates, by the tokens of a subject that tell them apart."""

    def __init__(self, removal: Removal) -> None:
        self.aggregates: dict[object, Aggregate] = {}
        self._matches = matcher([removal.store_filter])
        self._id_places = removal.id_places
        self._id_tokens = itemgetter(*removal.id_places)

    def add(self, subject: str, aggregate: Aggregate) -> None:
        if self._matches(subject) and aggregate.removal.id_places == self._id_places:
            self.aggregates[self._id_tokens(subject.split("."))] = aggregate

    def find(self, subject: str) -> Aggregate | None:
        if not self._matches(subject):
            return None
        return self.aggregates.get(self._id_tokens(subject.split(".")))


class Selection:
    """Takes a stream's messages in order, and works out which of them to record and to delete.

    It gives the messages of the chosen aggregates to `keep`. They include each `Removed` and what
    follows it, although those stay in the stream.
    """

    def __init__(self, removed: RemovedAggregates, walked: Walk, keep: Keep) -> None:
        self.to_delete = Ranges()
        self.to_record: defaultdict[str, Ranges] = defaultdict(Ranges)  # by the store's filter
        self.recorded_before = 0
        """How many of the messages to delete an earlier purge has recorded."""
        self.bytes = 0
        self._removed = removed
        self._recorded = walked.gaps.passed
        self._left_over = walked.left_over
        self._keep = keep
        self._grouper = Grouper()

    def add(self, record: Record) -> None:
        aggregate = self._removed.owner_of(record)
        if aggregate is None:
            return
        sequence = record.sequence
        is_recorded = sequence in self._recorded
        if is_recorded and sequence not in self._left_over:  # It came from a replica that lags.
            return
        is_earlier = sequence < aggregate.sequence
        if is_earlier:
            aggregate.events += 1
        if not (aggregate.is_chosen and aggregate.events):
            return
        if is_earlier:
            self.bytes += stored_size(record) + len(record.subject)
            self.to_delete.add(sequence, sequence)
            if is_recorded:
                self.recorded_before += 1
            else:
                self.to_record[aggregate.removal.store_filter].add(sequence, sequence)
        for commit in self._grouper.add(record):
            self._keep(as_whole_commit(commit))

    def finish(self) -> None:
        for commit in self._grouper.flush():
            self._keep(as_whole_commit(commit))
