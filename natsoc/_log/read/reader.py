"""Reading single messages, as fresh as the stream's leader has them."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import filterfalse

from natsoc._errors import Unavailable, Unfit
from natsoc._format.record import Record, stored_time
from natsoc._format.tokens import Position
from natsoc._log.read.continuity import Continuity, Replaced
from natsoc._time import WHILE_SERVERS_CATCH_UP, Deadline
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
    """Asks a stream's leader for messages, and makes sure that the answers are not stale.

    Several methods take a `reach`: a sequence that the answering leader must have, since a deposed
    leader lacks the newest messages.
    """

    def __init__(self, api: Api, stream: Stream) -> None:
        self.api = StreamApi(api, stream.name, stream.origin)
        self.connection = api.connection
        self.deadline = api.connection.deadline
        self.look = Continuity(self.api, stream)
        self.note_seen = self.look.note_sequence
        self.absences = Absences(self.api)
        if stream.route.leaf_payload:
            self.api.leaf_hint = f"; one cause can be that {stream.describe_leaf_limit()}"

    @property
    def stream(self) -> Stream:
        """The stream's description, as of the latest look."""
        return self.look.stream

    async def check_fit(self, deadline: Deadline) -> None:
        """Refuse a new call if its look finds the stream unfit. Calls under way are not stopped."""
        if self.look.stream.unfit:
            self.look.expire()  # It may just have been cured.
            await self.look.wait(deadline)
            if self.look.stream.unfit:
                raise Unfit(self.look.stream.unfit)

    @property
    def max_message(self) -> int:
        return min(self.connection.client.max_payload, self.stream.max_message)

    async def wait_to_send_batch(self, deadline: Deadline) -> None:
        """Wait out the last seconds of a move or a scale-down, which can tear a batch."""
        async for failures in deadline.retry_loop(WHILE_SERVERS_CATCH_UP, keep_margin=True):
            if failures:
                await self.look.wait_for_new(deadline)
            if not self.look.stream.can_tear_batches:
                return
        raise Unavailable(
            f"stream {self.stream.name} is being moved or scaled down, and takes no write "
            "of several messages until that has ended; try later"
        )

    def note_write(self, sequence: int) -> None:
        """Note the caller's own commit, which was stored or found to be a duplicate."""
        if sequence > self.look.floor:
            self.note_seen(sequence)
        for written in _watchers.get():
            stream = self.look.stream
            if stream.name not in written or written[stream.name].sequence < sequence:
                written[stream.name] = Position(stream.origin, sequence)

    async def confirm_leader(self, deadline: Deadline) -> None:
        """Make later reads include all that a leader with a majority has now."""
        self.note_seen((await self.look.wait_for_new(deadline)).last_sequence)

    async def head(self, filter: str, deadline: Deadline, at_least: int = 0) -> Head:
        (record,) = await self.ask([last_match(filter)], deadline, at_least, is_latest=True)
        return (record.sequence, record) if record else await self._empty_head(filter, deadline)

    async def heads(
        self, filters: Collection[str], deadline: Deadline, *, confirm: bool = True
    ) -> list[Head]:
        """The `head` of each filter, in one round trip or few."""
        ask = self.ask if confirm else self._ask_leader
        records = await ask(list(map(last_match, filters)), deadline, 0, is_latest=True)
        return [
            (record.sequence, record) if record else await self._empty_head(filter, deadline)
            for filter, record in zip(filters, records, strict=True)
        ]

    async def record_at(self, sequence: int, deadline: Deadline, reach: int) -> Record | None:
        return (await self.ask([at_sequence(sequence)], deadline, reach))[0]

    async def records_at(self, sequences: Sequence[int], deadline: Deadline) -> list[Record | None]:
        return await self.ask(list(map(at_sequence, sequences)), deadline, 0, is_latest=True)

    async def next_match(
        self, filter: str, after: int, deadline: Deadline, reach: int
    ) -> Record | None:
        return (await self.ask([next_match(filter, after)], deadline, reach))[0]

    async def first_match(self, filter: str, deadline: Deadline) -> Record | None:
        """The oldest match of `filter`. It takes one request, since "none" is not confirmed."""
        return (await self._ask_leader([next_match(filter, 0)], deadline, 0, is_latest=True))[0]

    async def ask(
        self, queries: Sequence[Query], deadline: Deadline, reach: int, *, is_latest: bool = False
    ) -> list[Record | None]:
        """The answers of a leader that has the sequence `reach`, with every "none" confirmed.

        With `is_latest`, that leader also has all that this log has written or seen.
        """
        floor = self.look.floor if is_latest else 0
        records = await self._ask_leader(queries, deadline, reach, is_latest=is_latest)
        if None in records:
            missing = [query for query, record in zip(queries, records, strict=True) if not record]
            reach = max(reach, min(floor, self.look.floor)) if self.stream.is_clustered else 0
            found = iter(await self.absences.confirm(missing, deadline, reach))
            records = [record or next(found) for record in records]
            self._note_all(records)
        return records

    async def is_leader_current(self, deadline: Deadline) -> bool:
        """Whether the leader that answers first has all that this log has written or seen."""
        if not self.stream.is_clustered:
            return True
        return await self._ask_once([_NEWEST], deadline, self.look.floor) is not None

    async def _ask_leader(
        self, queries: Sequence[Query], deadline: Deadline, reach: int, *, is_latest: bool
    ) -> list[Record | None]:
        look = self.look
        floor = look.floor if is_latest else 0
        async for _ in deadline.retry_loop(keep_margin=True):
            era = look.era
            wanted = max(reach, floor)
            ask = partial(self._ask_once, queries, deadline, wanted)
            records = await look.read(ask, deadline)
            if look.era is not era:  # The stream may have been restored after it had answered.
                floor = min(floor, look.floor)
            elif records is not None:
                self._note_all(records)
                return records
        raise short_of(self.stream.name, self.stream.last_sequence, wanted)

    async def _ask_once(
        self, queries: Sequence[Query], deadline: Deadline, reach: int
    ) -> list[Record | None] | None:
        """The answers; `None` if their leader lacks the sequence `reach`, as a deposed one can."""
        look = self.look
        if not reach or (reach <= look.reached and not look.stream.is_clustered):
            return await self.api.ask_leader(queries, deadline)
        # The stream's head is asked first, so that the answers after it are no older.
        asked = queries if queries == [_NEWEST] else [_NEWEST, *queries]
        records = await self.api.ask_one_leader(asked, deadline)
        if records[0]:
            head = records[0].sequence
        else:
            head, _ = await self._empty_head(">", deadline)
        if head < reach:
            return None
        self.note_seen(head)
        if records[0]:
            return records[len(asked) - len(queries) :]
        return await self.api.ask_leader(queries, deadline)

    def _note_all(self, records: list[Record | None]) -> None:
        for record in records:
            if record:
                self.look.note_message(record.sequence, record)

    async def _empty_head(self, filter: str, deadline: Deadline) -> Head:
        """The head of a filter that nothing matches. That is 0, except for the whole stream, whose
        newest message may only have been deleted.
        """
        if filter != ">":
            return 0, None
        sequence = (await self.api.describe(deadline)).last_sequence
        if not sequence:
            return 0, None
        # A description can show half a batch, but then there is a newest message after all.
        (record,) = await self.api.ask_leader([_NEWEST], deadline)
        return (record.sequence if record else sequence), record

    async def check_not_replaced(self, sequence: int, time: int, deadline: Deadline) -> None:
        """Raise `Replaced` if the stream has another message at `sequence` than was read there.

        `time` is when that message was stored, or 0 if that is not known. A stream that is restored
        from a backup, or created anew, reuses sequences but not times.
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
        missing = list(map(at_sequence, filterfalse(found.__contains__, sequences)))
        for start in range(0, len(missing), 64):
            records = await self.api.ask_leader(missing[start : start + 64], deadline)
            found |= {record.sequence: record for record in records if record}
            if None in records:
                break
        return found
