"""Finding the definite outcome of a write whose first attempt was not simply acknowledged."""

import logging
from itertools import count
from time import monotonic
from typing import NamedTuple

from natsoc._errors import NatsocError, OutcomeUnknown, Rejected, Unavailable
from natsoc._log.batcher import OUTRUN, Batcher
from natsoc._log.commit import Commit, Entry
from natsoc._log.guard import Guard, conflict
from natsoc._log.reader import Reader, Scan
from natsoc._log.record import COMMIT, Record, commit_end, header, key_of, stamp_of
from natsoc._log.stream import Stream
from natsoc._log.torn import check_whole, torn
from natsoc._telemetry import Telemetry
from natsoc._wire import acks, headers
from natsoc._wire.acks import Ack, Verdict
from natsoc._wire.clock import Deadline

_COMMIT = headers.needle(COMMIT)
_logger = logging.getLogger("natsoc")

Failed = dict[Guard, int]
"""Guards that do not hold, each with the sequence found instead."""


class Receipt(NamedTuple):
    sequence: int
    """Of the commit's last message."""
    duplicate: bool
    """An earlier call under the same key stored it."""


class Settlement:
    """One write, from its first attempt to its outcome."""

    __slots__ = (
        "_batcher",
        "_before",
        "_commit",
        "_deadline",
        "_doubted",
        "_reader",
        "_recognise",
        "_started",
        "_stream",
        "_unanswered",
    )

    def __init__(
        self,
        commit: Commit,
        deadline: Deadline,
        stream: Stream,
        batcher: Batcher,
        reader: Reader,
        recognise: bool,
    ) -> None:
        self._commit = commit
        self._deadline = deadline
        self._stream = stream
        self._batcher = batcher
        self._reader = reader
        self._recognise = recognise and commit.key is not None
        """Whether a conflict is first checked for being an earlier call under the same key."""
        self._before = reader.reached
        self._started = monotonic()
        self._unanswered = False
        """Whether an attempt may have been stored, or may yet be. No refusal is definite then."""
        self._doubted = False
        """Whether an attempt was refused by what may be a deposed leader. As a partition ends, that
        one and its successor both hear a write, and the refusal is quicker than the storing."""

    async def run(self, telemetry: Telemetry, share: bool) -> Receipt:
        deadline, link, ack = self._deadline, self._reader.reads.link, acks.NOT_SENT
        for attempt in count():
            if link.closed or deadline.remaining <= (0 if self._unanswered else deadline.margin):
                break
            if self._may_send():
                ack = await self._batcher.send(self._commit, self._send_by(), share=share)
            if ack.verdict is Verdict.STORED:
                return Receipt(ack.sequence, duplicate=False)
            self._doubted |= self._stream.replicas > 1 and not self._binds_every_leader(ack)
            try:
                if receipt := await self._investigate(ack):
                    return receipt
            except (Unavailable, Rejected) as error:
                ack = ack._replace(reason=f"{ack.reason}; then {error}" if ack.code else ack.reason)
                self._unanswered |= ack.verdict is Verdict.CUT
            if ack.verdict in (Verdict.REFUSED, Verdict.CUT) and not self._unanswered:
                raise Rejected(
                    f"{self._name} was refused: {ack.reason} ({ack.code})", code=ack.code
                )
            self._unanswered |= ack.verdict is Verdict.SILENT
            _logger.log(
                logging.INFO if self._unanswered else logging.DEBUG,
                "retrying %s: %s",
                self._name,
                ack.reason,
            )
            telemetry.count("retries")
            # Those whom another's stale guard held up share once more; after that each goes alone.
            share = share and attempt == 0 and ack.code == acks.WRONG_SEQUENCE
            if not share:
                await deadline.back_off(attempt)
        raise self._give_up(ack)

    @property
    def _may_be_stored(self) -> bool:
        return self._unanswered or self._doubted

    def _binds_every_leader(self, ack: Ack) -> bool:
        """Whether no leader heard the attempt, or its refusal rests on what all of them know."""
        if ack.verdict is Verdict.STALE and len(guards := self._commit.guards) == 1:
            # For the whole stream, a leader also counts what it has proposed in vain.
            return ack.sequence > guards[0].sequence and guards[0].filter != ">"
        lasting = ack.verdict in (Verdict.DUPLICATE, Verdict.REFUSED, Verdict.CUT)
        return lasting or not ack.code or ack is OUTRUN

    def _may_send(self) -> bool:
        return (by := self._send_by()) is self._deadline or not by.passed

    def _send_by(self) -> Deadline:
        """Unless a guard stops a second copy, only the message id does, and only for a while."""
        if not self._may_be_stored or any(map(self._commit.is_covered_by, self._commit.guards)):
            return self._deadline
        left = self._started + self._stream.duplicate_window / 2 - monotonic()
        return Deadline(left) if left < self._deadline.remaining else self._deadline

    async def _investigate(self, ack: Ack) -> Receipt | None:
        """Find this commit, or raise its conflict, or return `None` if neither is certain yet."""
        if ack.verdict is Verdict.DUPLICATE and ack.sequence:
            return await self._receipt_at(ack.sequence)
        if ack.verdict is Verdict.CUT and (receipt := await self._find_remains()):
            return receipt
        # Guards are read first: once one has moved, this commit is either stored or never will be.
        failed = await self._failed_guards(ack)
        suspect = failed and (self._recognise or self._doubted)
        if self._unanswered or ack.verdict is Verdict.DUPLICATE or suspect or not self._may_send():
            receipt = await self._find(failed, ack.verdict is Verdict.DUPLICATE)
            if receipt or ack.verdict is Verdict.DUPLICATE:
                return receipt
        for guard, actual in failed.items():
            # A guard that is behind the stream stays so. One that is ahead might yet come true.
            definite = actual > guard.sequence or (
                ack.verdict is Verdict.STALE and not self._unanswered
            )
            if definite and guard != self._commit.key_guard:
                raise conflict(guard, actual)
        return None

    async def _failed_guards(self, ack: Ack) -> Failed:
        guards = self._commit.guards
        trusted = self._stream.replicas == 1 or self._binds_every_leader(ack)
        if ack.verdict is Verdict.STALE and len(guards) == 1 and trusted:
            return {guards[0]: ack.sequence}
        if not guards or not (self._unanswered or ack.code == acks.WRONG_SEQUENCE):
            return {}
        # The server does not say which guard of a batch failed.
        failed = await self._read_guards()
        if self._doubted and any(actual < guard.sequence for guard, actual in failed.items()):
            await self._reader.confirm_leader(self._deadline)
            return await self._read_guards()
        return failed

    async def _read_guards(self) -> Failed:
        guards = self._commit.guards
        heads = await self._reader.heads([guard.filter for guard in guards], self._deadline)
        return {g: head for g, head in zip(guards, heads, strict=True) if head != g.sequence}

    async def _find(self, failed: Failed, duplicate: bool) -> Receipt | None:
        commit, reader, deadline = self._commit, self._reader, self._deadline
        moved = [actual for guard, actual in failed.items() if guard.filter != ">"]
        reader.note_seen(max(moved, default=0))
        for guard, actual in failed.items():
            if actual > guard.sequence and commit.is_covered_by(guard):
                # Had it been stored under this guard, it would be the next match.
                record = await reader.next(guard.filter, guard.sequence, deadline, actual)
                if record and (
                    guard == commit.key_guard or key_of(record, stamp_of(record)) == commit.key_id
                ):
                    return await self._receipt(record)
                if record and not (self._unanswered or self._recognise or duplicate):
                    return None
        if self._unanswered and len(commit.frames) > 1:
            _, newest = await reader.newest(">", deadline)  # A cut batch may get no answer.
            if newest and (stamp := stamp_of(newest)) and stamp.commit == commit.id:
                return await self._receipt(newest)
        subject, data, _ = commit.frames[-1]
        if self._may_send():
            by = self._send_by()
            try:
                sequence = await recall(reader, self._stream, commit.key_id, subject, data, by)
            except Unavailable:
                if self._may_send():
                    raise
                sequence = 0
            if sequence:
                return await self._receipt_at(sequence)
        if self._may_send():
            return None
        record = await self._search(commit.frames[-1], acks.MESSAGE_ID)
        return await self._receipt(record) if record else None

    async def _find_remains(self) -> Receipt | None:
        """After a cut batch: this commit is absent, or whole (the cut hit a later one), or torn."""
        frames = self._commit.frames
        if first := await self._search(frames[0], COMMIT):
            end = first.sequence + len(frames) - 1
            last = await self._reader.ask({"seq": end}, self._deadline, first.sequence)
            if not last or header(last, _COMMIT) != frames[-1][2][COMMIT].encode():
                raise torn(self._stream.name, first)
            return Receipt(end, duplicate=False)
        return None

    async def _search(self, message: Entry, name: str) -> Record | None:
        """A record since this write began with the subject, and the header `name`, of `message`."""
        reader, deadline, (subject, _, fields) = self._reader, self._deadline, message
        needle, value = headers.needle(name), fields[name].encode()
        scan = Scan(reader, subject, self._before, *await reader.newest(subject, deadline))
        while records := await scan.page(deadline):
            for record in records:
                if header(record, needle) == value:
                    return record
        return None

    async def _receipt_at(self, sequence: int) -> Receipt:
        if self._commit.key is None or not self._may_be_stored:
            return Receipt(sequence, duplicate=self._commit.key is not None)
        record = await self._reader.ask({"seq": sequence}, self._deadline, sequence)
        return await self._receipt(record) if record else Receipt(sequence, duplicate=True)

    async def _receipt(self, record: Record) -> Receipt:
        await check_whole(self._reader, record, self._deadline)
        stamp = stamp_of(record)
        own = self._commit.key is None or (stamp is not None and stamp.commit == self._commit.id)
        return Receipt(commit_end(record), duplicate=not own)

    @property
    def _name(self) -> str:
        return f"the write to {self._commit.frames[-1][0]} in stream {self._stream.name}"

    def _give_up(self, ack: Ack) -> NatsocError:
        trouble = self._reader.reads.link.trouble(frame[0] for frame in self._commit.frames)
        why = f"{ack.reason}{trouble}"
        if self._may_be_stored:
            return OutcomeUnknown(
                f"{self._name} may or may not be stored ({why}); repeat it with key=error.key",
                key=self._commit.key_text,
            )
        return Unavailable(f"{self._name} was not stored in time ({why}); try later")


async def recall(
    reader: Reader, stream: Stream, key_id: str, subject: str, data: bytes, deadline: Deadline
) -> int:
    """Where the commit with this key ends, or 0 if the duplicate window holds no such commit."""
    link, reach = reader.reads.link, reader.written
    probe = acks.probe(subject, data, key_id, replicated=stream.replicas > 1)
    for attempt in count():
        write = acks.Write(stream.name, [probe], deadline.at, link.patience)
        await link.submit(write)
        ack = write.ack
        if ack.verdict is Verdict.DUPLICATE:
            return ack.sequence
        # A cluster's refusal names the last sequence, which gives a deposed leader away.
        current = stream.replicas == 1 or ack.sequence >= reach
        if ack.code == acks.WRONG_LAST_ID or (ack.code == acks.WRONG_SEQUENCE and current):
            return 0
        if ack.verdict is Verdict.REFUSED or attempt == 3 or deadline.passed or link.closed:
            break
        await deadline.back_off(attempt + 3)
    raise Unavailable(
        f"cannot ask stream {stream.name} about a key: {ack.reason}{link.trouble([subject])}"
    )
