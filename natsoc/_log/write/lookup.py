"""The ways to ask a stream what became of a batch. `settle.py` decides which are needed."""

from dataclasses import dataclass, field

from natsoc._errors import HistoryLost, Unavailable
from natsoc._format.commits import COMMIT, commit_end, read_stamp
from natsoc._format.headers import from_lines, needle
from natsoc._format.keys import stored_key_id
from natsoc._format.record import Frame, Record, find_header
from natsoc._log.read.commits import check_not_torn, describe_tear, ends_torn
from natsoc._log.read.reader import Reader
from natsoc._log.read.scan import Scan
from natsoc._log.write.batch import Batch
from natsoc._log.write.commit import Commit, Guards
from natsoc._log.write.settle import Known, Lookup, Receipt
from natsoc._tasks import run_together
from natsoc._time import WHILE_SERVERS_CATCH_UP, Deadline
from natsoc._wire import acks
from natsoc._wire.acks import MESSAGE_ID, Verdict, Write


@dataclass(slots=True)
class Lookups:
    batch: Batch
    reader: Reader
    known_ids: dict[str, int] = field(default_factory=dict)
    """The message ids that the duplicate window has, each with its sequence."""

    async def ask(self, lookup: Lookup, known: Known, send_by: Deadline) -> Known:
        """`known` with the answer. Asking the window is a write, so `send_by` limits it."""
        batch = self.batch
        reader = self.reader
        deadline = batch.deadline
        first = batch.commits[0]
        match lookup:
            case Lookup.GUARDS | Lookup.GUARDS_AGAIN:
                if lookup is Lookup.GUARDS_AGAIN:
                    await reader.confirm_leader(deadline)
                # A false "none" settles no unanswered write, and `Settler` confirms a refusal's.
                failed = await failed_guards(reader, batch.guards, deadline, confirm=False)
                return known._replace(failed_guards=failed)
            case Lookup.UNDER_GUARDS:
                return await self._under_guards(known)
            case Lookup.WINDOW:
                # If a batch was stored, even in part, its first id is known. Any can fail it.
                asked = batch.commits if known.ack.verdict is Verdict.DUPLICATE else [first]
                await run_together(self._ask_window(commit, send_by) for commit in asked)
                return known._replace(key_at=min(self.known_ids.values(), default=0))
            case Lookup.KEY_OWNER:
                record = await reader.record_at(known.key_at, deadline, known.key_at)
                if record is None:
                    return known._replace(found=Receipt(known.key_at, duplicate=True))
            case Lookup.STREAM_END:  # The server can tear a batch and send no ack.
                if batch.length <= 1:
                    return known
                _, record = await reader.head(">", deadline)
                if record and self._behind(record) is None:
                    return known
            case Lookup.SCAN:
                record = await self._search(first.frames[first.length - 1], MESSAGE_ID)
            case Lookup.AFTER_CUT:  # The cut may have hit a later commit in the same batch.
                start = await self._search(first.frames[0], COMMIT)
                if not start:
                    return known
                if not batch.is_shared and await ends_torn(reader, start, deadline):
                    raise HistoryLost(str(describe_tear(reader.stream.name, start)))
                end = start.sequence + batch.length - 1
                return known._replace(found=Receipt(end, duplicate=False))
        return await self._found(known, record) if record else known

    async def stored_commits(self, end: int) -> list[Receipt | HistoryLost]:
        """The commits that the server kept of a shared batch, which would end at `end`."""
        reader = self.reader
        deadline = self.batch.deadline
        start = end - self.batch.length
        last = await reader.record_at(end, deadline, start + 1)
        is_whole = last is not None and self._behind(last) == 0
        outcomes: list[Receipt | HistoryLost] = []
        for commit in self.batch.commits:
            if not is_whole:
                first = await reader.record_at(start + 1, deadline, 0)
                if first is None or self._behind(first) != end - start - 1:
                    break
                if await ends_torn(reader, first, deadline):
                    return [*outcomes, HistoryLost(str(describe_tear(reader.stream.name, first)))]
            start += commit.length
            outcomes.append(Receipt(start, duplicate=False))
        return outcomes

    async def _ask_window(self, commit: Commit, send_by: Deadline) -> None:
        subject, data, _ = commit.frames[commit.length - 1]
        self.known_ids.pop(commit.message_id, None)
        if at := await ask_window(self.reader, commit.message_id, subject, data, send_by):
            self.known_ids[commit.message_id] = at

    async def _under_guards(self, known: Known) -> Known:
        batch = self.batch
        failed = known.failed_guards
        self.reader.note_seen(max([0, *(n for filter, n in failed.items() if filter != ">")]))
        for filter, actual in failed.items():
            expected = batch.guards[filter]
            if actual < expected or not batch.moves(filter):
                continue
            # Had the batch been stored under this guard, it would be the next match.
            if record := await self.reader.next_match(filter, expected, batch.deadline, actual):
                key_id = stored_key_id(record, read_stamp(record))
                has_key = not batch.is_shared and key_id == batch.commits[0].message_id
                if filter == known.key_marker or has_key or self._behind(record) is not None:
                    return await self._found(known, record)
                known = known._replace(displaced=True)
                if batch.key is None:
                    break
        return known

    async def _search(self, frame: Frame, name: str) -> Record | None:
        """A record since this write began with the subject, and the header `name`, of `frame`."""
        subject, _, lines = frame
        deadline = self.batch.deadline
        wanted = needle(name)
        value = from_lines(lines)[name].encode()
        head = await self.reader.head(subject, deadline)
        scan = Scan(self.reader, subject, self.batch.before, *head)
        while records := await scan.page(deadline):
            for record in records:
                if find_header(record, wanted) == value:
                    return record
        return None

    async def _found(self, known: Known, record: Record) -> Known:
        behind = self._behind(record)
        if self.batch.is_shared:  # If another commit has one of its keys, none of it is stored.
            return known._replace(found=Receipt(record.sequence + (behind or 0), behind is None))
        await check_not_torn(self.reader, record, self.batch.deadline)
        duplicate = self.batch.key is not None and behind is None
        return known._replace(found=Receipt(commit_end(record), duplicate))

    def _behind(self, record: Record) -> int | None:
        """How many messages follow `record` in this batch; `None` if it is not of this batch."""
        stamp = read_stamp(record)
        behind = 0
        for commit in reversed(self.batch.commits):
            if stamp and stamp.commit == commit.id:
                return behind + stamp.size - stamp.place
            behind += commit.length
        return None


async def failed_guards(
    reader: Reader, guards: Guards, deadline: Deadline, *, confirm: bool = True
) -> Guards:
    """The guards that do not hold now, each with the sequence found instead."""
    heads = zip(guards, await reader.heads(guards, deadline, confirm=confirm), strict=True)
    return {filter: actual for filter, (actual, _) in heads if actual != guards[filter]}


async def ask_window(reader: Reader, id: str, subject: str, data: bytes, deadline: Deadline) -> int:
    """The sequence of the message with this id, or 0 if the duplicate window holds none."""
    connection = reader.connection
    stream = reader.stream
    answers: list[acks.Ack] = []
    async for failures in deadline.retry_loop(WHILE_SERVERS_CATCH_UP):
        await reader.look.wait_for_lease(deadline)
        is_replicated = any(answer.code in acks.BAD_TTL for answer in answers)
        with_ttl = reader.stream.can_skip_checks and not is_replicated
        probe = acks.probe(subject, data, id, with_ttl=with_ttl)
        write = Write([probe], deadline.at, connection.max_silence, stream=stream.name)
        answered = connection.submit(write)
        try:  # A deposed leader does not know the newest ids.
            is_current = await reader.is_leader_current(deadline)
            await answered
        finally:
            answered.cancel()
        ack = write.ack
        answers.append(ack)
        if ack.verdict is Verdict.DUPLICATE:
            return ack.sequence
        if ack.code == acks.BAD_ROLLUP and is_current:
            return 0
        is_refused = ack.verdict is Verdict.REFUSED and ack.code not in acks.BAD_TTL
        if is_refused or failures == 3 or connection.closed:
            break
    why = acks.explain(answers) + connection.explain_silence([subject])
    raise Unavailable(f"cannot ask stream {stream.name} about a key: {why}")
