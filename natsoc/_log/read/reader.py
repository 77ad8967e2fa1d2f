"""Reading single messages, as fresh as the stream's leader has them."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from natsoc._format.record import Record, stored_time
from natsoc._format.tokens import Position
from natsoc._log.read.identity import Identity, Replaced
from natsoc._time import Deadline
from natsoc._wire.absence import Absences
from natsoc._wire.api import Api
from natsoc._wire.stream import Stream
from natsoc._wire.stream_api import Query, StreamApi, at_sequence, last_match, next_match, short_of

Head = tuple[int, Record | None]
"""The sequence that a guard on some filter must name now, and the record there, if any."""

_NEWEST = last_match(">")
_watchers: ContextVar[tuple[dict[str, Position], ...]] = ContextVar("natsoc writes", default=())


@contextmanager
def watch_writes() -> Iterator[dict[str, Position]]:
    """The greatest position, by stream, written in this context or in any copy of it."""
    written: dict[str, Position] = {}
    token = _watchers.set((*_watchers.get(), written))
    try:
        yield written
    finally:
        _watchers.reset(token)


class Reader:
    def __init__(self, api: Api, stream: Stream) -> None:
        self.api = StreamApi(api, stream.name, stream.origin)
        self.connection = api.connection
        self.stream = stream
        self.deadline = api.connection.deadline
        self.identity = Identity(api, stream, lambda: max(self.reached, self._seen))
        self.absences = Absences(self.api)
        if stream.route.leaf_payload:
            self.api.leaf_hint = f"; one cause can be that {stream.describe_leaf_limit()}"
        self.floor = 0
        """Every read includes this sequence: the newest that was written through this connection,
        or on a cluster the newest that it has seen."""
        self.reached = stream.last_sequence
        """A sequence that the stream is known to have reached."""
        self._seen = 0
        """The newest that a read has shown. On one replica no later read has to include it."""

    def note_stored(self, sequence: int) -> None:
        """Make later reads include a commit."""
        if sequence > self.floor:
            self.floor, self.reached = sequence, max(self.reached, sequence)

    def note_write(self, sequence: int) -> None:
        """For the caller's own commit, which was stored or found as a duplicate."""
        self.note_stored(sequence)
        name = self.stream.name
        for written in _watchers.get():
            if name not in written or written[name].sequence < sequence:
                written[name] = Position(self.stream.origin, sequence)

    def note_seen(self, sequence: int) -> None:
        """On a cluster, a deposed leader must not hide a message that another leader has shown."""
        self._seen = max(self._seen, sequence)
        if self.stream.replicas > 1:
            self.floor, self.reached = max(self.floor, sequence), max(self.reached, sequence)

    async def confirm_leader(self, deadline: Deadline) -> None:
        """Make later reads include all that a leader with a majority has now."""
        now = await self.api.describe(deadline)
        now.check_quorum()
        self.note_seen(now.last_sequence)

    async def wait_for_leader(self, deadline: Deadline) -> None:
        """The same, but it waits if there is none."""
        self.note_seen((await self.api.describe_at_quorum(deadline)).last_sequence)

    async def head(self, filter: str, deadline: Deadline, at_least: int = 0) -> Head:
        (record,) = await self.ask([last_match(filter)], deadline, max(at_least, self.floor))
        return (record.sequence, record) if record else await self._empty_head(filter, deadline)

    async def heads(
        self, filters: Collection[str], deadline: Deadline, *, confirm: bool = True
    ) -> list[Head]:
        """The `head` of each filter, in one round trip or few."""
        ask = self.ask if confirm else self._ask_leader
        records = await ask(list(map(last_match, filters)), deadline, self.floor)
        return [
            (record.sequence, record) if record else await self._empty_head(filter, deadline)
            for filter, record in zip(filters, records, strict=True)
        ]

    async def record_at(self, sequence: int, deadline: Deadline, reach: int) -> Record | None:
        return (await self.ask([at_sequence(sequence)], deadline, reach))[0]

    async def next_match(
        self, filter: str, after: int, deadline: Deadline, reach: int
    ) -> Record | None:
        return (await self.ask([next_match(filter, after)], deadline, reach))[0]

    async def ask(
        self, queries: Sequence[Query], deadline: Deadline, reach: int
    ) -> list[Record | None]:
        """The answers of a leader that has the sequence `reach`, with every "none" confirmed."""
        records = await self._ask_leader(queries, deadline, reach)
        if None in records:
            missing = [query for query, record in zip(queries, records, strict=True) if not record]
            reach = reach if self.stream.replicas > 1 else 0
            found = iter(await self.absences.confirm(missing, deadline, reach))
            records = [record or next(found) for record in records]
            self.note_seen(max((record.sequence for record in records if record), default=0))
        return records

    async def _ask_leader(
        self, queries: Sequence[Query], deadline: Deadline, reach: int
    ) -> list[Record | None]:
        """A deposed leader answers for some seconds, so it must show that it has `reach`."""
        await self.identity.check(deadline)
        if not reach or (self.stream.replicas == 1 and reach <= self.reached):
            records = await self.api.ask_leader(queries, deadline)
            self.note_seen(max((record.sequence for record in records if record), default=0))
            return records
        attempt = 0
        while True:
            # The stream's head is asked first, so that the answers after it are no older.
            asked = queries if queries == [_NEWEST] else [_NEWEST, *queries]
            records = await self.api.ask_one_leader(asked, deadline)
            head = records[0].sequence if records[0] else (await self._empty_head(">", deadline))[0]
            if head >= reach:
                self.reached = max(self.reached, head)
                self.note_seen(max((r.sequence for r in records if r), default=head))
                if records[0]:
                    return records[len(asked) - len(queries) :]
                return await self.api.ask_leader(queries, deadline)
            await deadline.back_off(attempt := attempt + 1)
            await self.identity.check(deadline)
            if deadline.remaining < deadline.margin:
                raise short_of(self.stream.name, head, reach)

    async def _empty_head(self, filter: str, deadline: Deadline) -> Head:
        """For a filter with no newest match. The whole stream's may only have been deleted."""
        sequence = (await self.api.describe(deadline)).last_sequence if filter == ">" else 0
        # A description can show half a batch, but then there is a newest message after all.
        (record,) = await self.api.ask_leader([_NEWEST], deadline) if sequence else (None,)
        return (record.sequence if record else sequence), record

    async def check_not_replaced(self, sequence: int, time: int, deadline: Deadline) -> None:
        """Check for a message that was read before, at `time` if that is not 0.

        A stream that is restored from a backup, or created anew, reuses sequences but not times.
        """
        (record,) = await self.ask([at_sequence(sequence)], deadline, 0)
        if record is None:
            now = await self.api.describe(deadline)
            if now.origin.owns(Position(self.stream.origin, 0)) and now.last_sequence >= sequence:
                return  # It aged out or was deleted, after it had been read.
            now.check_quorum()
        elif time in (0, stored_time(record)):
            return
        raise Replaced(
            f"stream {self.stream.name} no longer has the message that was read at sequence "
            f"{sequence}: it was restored from a backup, or created anew; rebuild what was derived "
            "from it"
        )

    async def fetch(
        self, sequences: Sequence[int], cost: int, deadline: Deadline
    ) -> dict[int, Record]:
        """The records at `sequences`, of `cost` bytes in all, up to the first that is gone."""
        found = await self.api.fetch(sequences, cost, deadline)
        missing = [at_sequence(sequence) for sequence in sequences if sequence not in found]
        for start in range(0, len(missing), 64):
            records = await self.api.ask_leader(missing[start : start + 64], deadline)
            found |= {record.sequence: record for record in records if record}
            if None in records:
                break
        return found
