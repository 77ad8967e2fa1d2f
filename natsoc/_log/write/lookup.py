"""The ways to ask a stream what became of a commit. `settle` decides which are needed."""

from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from natsoc._errors import Unavailable
from natsoc._format import headers
from natsoc._format.commits import COMMIT, commit_end, read_stamp
from natsoc._format.keys import stored_key_id
from natsoc._format.record import Outgoing, Record, find_header
from natsoc._log.guard import Guard
from natsoc._log.read.commits import check_whole, torn
from natsoc._log.read.reader import Reader, Scan
from natsoc._log.write.commit import Commit
from natsoc._time import Deadline
from natsoc._wire import acks
from natsoc._wire.acks import Verdict

Failed = dict[Guard, int]
"""Guards that do not hold, each with the sequence found instead."""


class Receipt(NamedTuple):
    sequence: int
    """Of the commit's last message."""
    duplicate: bool
    """An earlier call under the same key stored it."""


@dataclass(slots=True)
class ReadBack:
    commit: Commit
    reader: Reader
    deadline: Deadline
    before: int
    """A sequence that the stream had reached before the first attempt."""

    async def failed_guards(self) -> Failed:
        guards = self.commit.guards
        heads = await self.reader.heads([guard.filter for guard in guards], self.deadline)
        return {g: head for g, head in zip(guards, heads, strict=True) if head != g.sequence}

    async def under_guards(self, failed: Failed) -> tuple[Receipt | None, bool]:
        """This commit, if it is what moved a guard; and whether another took its place there."""
        commit, displaced = self.commit, False
        for guard, actual in failed.items():
            if actual > guard.sequence and commit.is_covered_by(guard):
                # Had it been stored under this guard, it would be the next match.
                record = await self.reader.next(guard.filter, guard.sequence, self.deadline, actual)
                if record is None:
                    continue
                if (
                    guard == commit.key_guard
                    or stored_key_id(record, read_stamp(record)) == commit.key_id
                ):
                    return await self._receipt(record), False
                displaced = True
                if commit.key is None:
                    break
        return None, displaced

    async def at_the_end(self) -> Receipt | None:
        """Where a batch is that the server cut short without a word."""
        if len(self.commit.frames) > 1:
            _, newest = await self.reader.newest(">", self.deadline)
            if newest and (stamp := read_stamp(newest)) and stamp.commit == self.commit.id:
                return await self._receipt(newest)
        return None

    async def in_the_window(self, by: Deadline) -> int:
        subject, data, _ = self.commit.frames[-1]
        return await recall(self.reader, self.commit.key_id, subject, data, by)

    async def by_scanning(self) -> Receipt | None:
        record = await self._search(self.commit.frames[-1], acks.MESSAGE_ID)
        return await self._receipt(record) if record else None

    async def after_a_cut(self) -> Receipt | None:
        """This commit is absent, or whole (the cut hit a later one in its batch), or torn."""
        frames = self.commit.frames
        if first := await self._search(frames[0], COMMIT):
            end = first.sequence + len(frames) - 1
            last = await self.reader.ask({"seq": end}, self.deadline, first.sequence)
            if (
                not last
                or find_header(last, headers.needle(COMMIT)) != frames[-1][2][COMMIT].encode()
            ):
                raise torn(self.reader.stream.name, first)
            return Receipt(end, duplicate=False)
        return None

    async def at(self, sequence: int) -> Receipt:
        """Tell this call's commit from an earlier call's under the same key."""
        record = await self.reader.ask({"seq": sequence}, self.deadline, sequence)
        return await self._receipt(record) if record else Receipt(sequence, duplicate=True)

    async def _search(self, message: Outgoing, name: str) -> Record | None:
        """A record since this write began with the subject, and the header `name`, of `message`."""
        reader, deadline, (subject, _, fields) = self.reader, self.deadline, message
        needle, value = headers.needle(name), fields[name].encode()
        scan = Scan(reader, subject, self.before, *await reader.newest(subject, deadline))
        while records := await scan.page(deadline):
            for record in records:
                if find_header(record, needle) == value:
                    return record
        return None

    async def _receipt(self, record: Record) -> Receipt:
        await check_whole(self.reader, record, self.deadline)
        stamp = read_stamp(record)
        own = self.commit.key is None or (stamp is not None and stamp.commit == self.commit.id)
        return Receipt(commit_end(record), duplicate=not own)


async def recall(reader: Reader, key_id: str, subject: str, data: bytes, deadline: Deadline) -> int:
    """Where the commit with this key ends, or 0 if the duplicate window holds no such commit."""
    connection, stream, reach = reader.reads.connection, reader.stream, reader.written
    probe = acks.probe(subject, data, key_id, replicated=stream.replicas > 1)
    for attempt in count():
        write = acks.Write(stream.name, [probe], deadline.at, connection.patience)
        await connection.submit(write)
        ack = write.ack
        if ack.verdict is Verdict.DUPLICATE:
            return ack.sequence
        # A cluster's refusal names the last sequence, which gives a deposed leader away.
        current = stream.replicas == 1 or ack.sequence >= reach
        if ack.code == acks.WRONG_LAST_ID or (ack.code == acks.WRONG_SEQUENCE and current):
            return 0
        if ack.verdict is Verdict.REFUSED or attempt == 3 or deadline.passed or connection.closed:
            break
        await deadline.back_off(attempt + 3)
    raise Unavailable(
        f"cannot ask stream {stream.name} about a key: {ack.reason}{connection.trouble([subject])}"
    )
