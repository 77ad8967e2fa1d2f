"""The one read path: fresh answers from the leader, and bulk reads held against them."""

from collections.abc import Sequence

from natsoc._errors import Unavailable
from natsoc._format.record import Record
from natsoc._log.stream import Stream
from natsoc._time import Deadline
from natsoc._wire.api import Json
from natsoc._wire.reads import PAGE_MESSAGES, Page, Reads

_NEWEST: Json = {"last_by_subj": ">"}
_FETCH_BYTES = 8 * 2**20


class Reader:
    def __init__(self, reads: Reads[Record], stream: Stream, reached: int) -> None:
        self.reads = reads
        self.written = 0
        """The newest write through this connection, or on a cluster the newest that it has seen.
        Every read includes it."""
        self.reached = reached
        """A sequence that the stream is known to have reached."""
        self.stream = stream

    def note_write(self, sequence: int) -> None:
        if sequence > self.written:
            self.written = sequence
            self.reached = max(self.reached, sequence)

    def note_seen(self, sequence: int) -> None:
        """A deposed leader must not take back what another has shown."""
        if self.stream.replicas > 1:
            self.note_write(sequence)

    async def confirm_leader(self, deadline: Deadline) -> None:
        """Make later reads include all that a leader with a majority has now."""
        info = await self.reads.info(deadline)
        check_quorum(self.stream.name, info)
        self.note_seen(info["state"]["last_seq"])

    async def newest(
        self, filter: str, deadline: Deadline, at_least: int = 0
    ) -> tuple[int, Record | None]:
        """The sequence that a guard on `filter` must name now, and the record there."""
        record = await self.ask({"last_by_subj": filter}, deadline, max(at_least, self.written))
        if record is None and filter == ">":
            return await self._head(deadline)
        return (record.sequence if record else 0), record

    async def heads(self, filters: Sequence[str], deadline: Deadline) -> list[int]:
        """What `newest` says of each filter, in one round trip or few."""
        queries = [{"last_by_subj": filter} for filter in filters]
        records = await self.ask_all(queries, deadline, self.written)
        return [
            record.sequence if record else (await self._head(deadline))[0] if filter == ">" else 0
            for filter, record in zip(filters, records, strict=True)
        ]

    async def next(self, filter: str, after: int, deadline: Deadline, reach: int) -> Record | None:
        """The first match after a sequence. `None` comes from a leader that has reached `reach`."""
        return await self.ask({"seq": after + 1, "next_by_subj": filter}, deadline, reach)

    async def ask(self, query: Json, deadline: Deadline, reach: int) -> Record | None:
        return (await self.ask_all([query], deadline, reach))[0]

    async def ask_all(
        self, queries: Sequence[Json], deadline: Deadline, reach: int
    ) -> list[Record | None]:
        """Ask a leader that has reached `reach`. One that is cut off answers for some seconds."""
        if not reach or (self.stream.replicas == 1 and reach <= self.reached):
            records = await self.reads.ask_leader(queries, deadline)
            self.note_seen(max((record.sequence for record in records if record), default=0))
            return records
        attempt = 0
        while True:
            # The head is asked first, so that the answers after it are no older.
            asked = queries if queries == [_NEWEST] else [_NEWEST, *queries]
            records = await self.reads.ask_one_leader(asked, deadline)
            head = records[0].sequence if records[0] else (await self._head(deadline))[0]
            if head >= reach:
                self.reached = max(self.reached, head)
                self.note_seen(max((r.sequence for r in records if r), default=head))
                if records[0]:
                    return records[len(asked) - len(queries) :]
                return await self.reads.ask_leader(queries, deadline)
            await deadline.back_off(attempt := attempt + 1)
            if deadline.remaining < deadline.margin:
                raise Unavailable(
                    f"stream {self.stream.name} is at sequence {head}, short of {reach}; "
                    "try later, or connect again if it was restored from a backup"
                )

    async def _head(self, deadline: Deadline) -> tuple[int, Record | None]:
        """For a stream that showed no newest message: it is empty, or that one was deleted."""
        sequence: int = (await self.reads.info(deadline))["state"]["last_seq"]
        # STREAM.INFO can show half a batch, but then there is a newest message after all.
        (record,) = await self.reads.ask_leader([_NEWEST], deadline) if sequence else (None,)
        return (record.sequence if record else sequence), record

    async def fetch(
        self, sequences: Sequence[int], size: int, deadline: Deadline
    ) -> dict[int, Record]:
        """The records at `sequences`, of `size` bytes at most, up to the first that is gone."""
        found: dict[int, Record] = {}
        step = max(1, min(PAGE_MESSAGES, _FETCH_BYTES // size))
        for start in range(0, len(sequences), step):
            if start:
                deadline.renew()
            some = sequences[start : start + step]
            found |= await self.reads.fetch(some, size, deadline)
            missing = [sequence for sequence in some if sequence not in found]
            for index in range(0, len(missing), 64):
                queries = [{"seq": sequence} for sequence in missing[index : index + 64]]
                records = await self.reads.ask_leader(queries, deadline)
                found |= {record.sequence: record for record in records if record}
                if None in records:
                    return found
        return found


def check_quorum(stream: str, info: Json) -> None:
    """A leader that heard from a majority just now is not one that has been replaced unawares."""
    cluster = info.get("cluster") or {}
    peers = cluster.get("replicas") or []
    # The loser of a new stream's first election answers too for some seconds, from its own copy.
    if any(peer.get("name") == cluster.get("leader") for peer in peers):
        raise Unavailable(f"a follower answered for the leader of stream {stream}; try later")
    heard = sum(bool(p.get("current")) and p.get("active", 0) < 2 * 10**9 for p in peers)
    if heard + 1 <= info["config"].get("num_replicas", 1) / 2:
        raise Unavailable(f"the leader of stream {stream} is cut off from its replicas")


class Scan:
    """The matches of a filter between two sequences, a page at a time and one page ahead.

    `last` must be a sequence that the leader has reported. Abandoning a scan leaves nothing behind.
    """

    def __init__(
        self, reader: Reader, filter: str, after: int, last: int, newest: Record | None = None
    ) -> None:
        self.cursor = after
        self.last = last
        self._reader = reader
        self._filter = filter
        self._newest = newest
        self._ahead: Page | None = None
        self._stride = 1

    async def page(self, deadline: Deadline, wanted: int | None = None) -> list[Record]:
        """The next records, markers included; none at the end. `wanted` limits reading ahead."""
        if self.cursor >= self.last:
            return []
        if self._newest and self._newest.sequence == self.cursor + 1:
            records = [self._newest]
        else:
            records = await self._from_replica(deadline, wanted) or await self._from_leader(
                deadline
            )
        cursor = records[-1].sequence if records else self.last
        if cursor < self.last and self._stride == 1 and (wanted is None or wanted > len(records)):
            ahead = self._start(cursor, Deadline(deadline.seconds), wanted)
            await self._reader.reads.connection.drained()  # before the caller takes the CPU
            self._ahead = ahead
        self.cursor = min(cursor, self.last)
        return records if cursor <= self.last else [r for r in records if r.sequence <= self.last]

    def _start(self, after: int, deadline: Deadline, wanted: int | None) -> Page:
        count = min(self.last - after, wanted or PAGE_MESSAGES)
        return self._reader.reads.start_page(self._filter, after + 1, count, deadline)

    async def _from_replica(self, deadline: Deadline, wanted: int | None) -> list[Record]:
        page, self._ahead = self._ahead or self._start(self.cursor, deadline, wanted), None
        await page.done
        records = self._reader.reads.read_page(page)
        self._stride = 1 if records else min(self._stride * 2, 256)
        return records

    async def _from_leader(self, deadline: Deadline) -> list[Record]:
        """The leader gives one message a round trip, so replicas are soon asked again."""
        records: list[Record] = []
        cursor, size = self.cursor, 0
        while cursor < self.last and len(records) < self._stride and size < 2**20:
            record = await self._reader.next(self._filter, cursor, deadline, self.last)
            if record is None:
                break
            records.append(record)
            cursor, size = record.sequence, size + len(record.data)
            if deadline.remaining < deadline.seconds / 2:
                break
        return records
