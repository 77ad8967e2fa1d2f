"""Sending a write until its outcome is definite, or its time is up."""

import logging
from itertools import count
from time import monotonic

from natsoc._errors import NatsocError, OutcomeUnknown, Rejected, Unavailable
from natsoc._log.guard import conflict
from natsoc._log.read.reader import Reader
from natsoc._log.write.batcher import OUTRUN, Batcher
from natsoc._log.write.commit import Commit
from natsoc._log.write.lookup import Failed, ReadBack, Receipt
from natsoc._telemetry import Telemetry
from natsoc._time import Deadline
from natsoc._wire.acks import NOT_SENT, WRONG_SEQUENCE, Ack, Verdict

_logger = logging.getLogger("natsoc")


class Settlement:
    """One write, from its first attempt to its outcome."""

    _unanswered = False
    """Whether an attempt may have been stored, or may yet be. No refusal is definite then."""
    _doubted = False
    """Whether an attempt was refused by what may be a deposed leader. As a partition ends, that one
    and its successor both hear a write, and the refusal is quicker than the storing."""

    def __init__(self, commit: Commit, deadline: Deadline, reader: Reader, recognise: bool) -> None:
        self._commit = commit
        self._deadline = deadline
        self._reader = reader
        self._recognise = recognise and commit.key is not None
        """Whether a conflict is first checked for being an earlier call under the same key."""
        self._read_back = ReadBack(commit, reader, deadline, reader.reached)
        self._started = monotonic()

    async def run(self, batcher: Batcher, telemetry: Telemetry, share: bool) -> Receipt:
        deadline, connection, ack = self._deadline, self._reader.reads.connection, NOT_SENT
        for attempt in count():
            if connection.closed or deadline.remaining <= (
                0 if self._unanswered else deadline.margin
            ):
                break
            if by := self._send_by():
                ack = await batcher.send(self._commit, by, share=share)
            if ack.verdict is Verdict.STORED:
                return Receipt(ack.sequence, duplicate=False)
            self._doubted |= not self._binds_every_leader(ack)
            try:
                if receipt := await self._investigate(ack):
                    return receipt
            except (Unavailable, Rejected) as error:
                ack = ack._replace(reason=f"{ack.reason}; then {error}" if ack.code else ack.reason)
                self._unanswered |= ack.verdict is Verdict.CUT
            self._unanswered |= ack.verdict is Verdict.SILENT
            if ack.verdict in (Verdict.REFUSED, Verdict.CUT) and not self._unanswered:
                raise Rejected(f"{self} was refused: {ack.reason} ({ack.code})", code=ack.code)
            level = logging.INFO if self._unanswered else logging.DEBUG
            _logger.log(level, "retrying %s: %s", self, ack.reason)
            telemetry.count("retries")
            # Those whom another's stale guard held up share once more; after that each goes alone.
            share = share and attempt == 0 and ack.code == WRONG_SEQUENCE
            if not share:
                await deadline.back_off(attempt)
        raise self._give_up(ack)

    async def _investigate(self, ack: Ack) -> Receipt | None:
        """Find this commit, or raise its conflict, or return `None` if neither is certain yet."""
        duplicate = ack.verdict is Verdict.DUPLICATE
        if duplicate and ack.sequence:
            return await self._receipt_at(ack.sequence)
        if ack.verdict is Verdict.CUT and (receipt := await self._read_back.after_a_cut()):
            return receipt
        # Guards are read first: once one has moved, this commit is either stored or never will be.
        failed = await self._failed_guards(ack)
        suspect = failed and (self._recognise or self._doubted)
        if self._unanswered or duplicate or suspect or not self._send_by():
            receipt = await self._find(failed, duplicate)
            if receipt or duplicate:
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
        if ack.verdict is Verdict.STALE and len(guards) == 1 and self._binds_every_leader(ack):
            return {guards[0]: ack.sequence}
        if not guards or not (self._unanswered or ack.code == WRONG_SEQUENCE):
            return {}
        failed = await self._read_back.failed_guards()  # The server does not say which.
        if self._doubted and any(actual < guard.sequence for guard, actual in failed.items()):
            await self._reader.confirm_leader(self._deadline)
            return await self._read_back.failed_guards()
        return failed

    async def _find(self, failed: Failed, duplicate: bool) -> Receipt | None:
        read_back = self._read_back
        self._reader.note_seen(max([0, *(n for guard, n in failed.items() if guard.filter != ">")]))
        receipt, displaced = await read_back.under_guards(failed)
        if receipt or (displaced and not (self._unanswered or self._recognise or duplicate)):
            return receipt
        if self._unanswered and (receipt := await read_back.at_the_end()):
            return receipt
        try:
            if (by := self._send_by()) and (sequence := await read_back.in_the_window(by)):
                return await self._receipt_at(sequence)
        except Unavailable:
            if self._send_by():
                raise
        return None if self._send_by() else await read_back.by_scanning()

    async def _receipt_at(self, sequence: int) -> Receipt:
        if self._commit.key is not None and self._may_be_stored:
            return await self._read_back.at(sequence)
        return Receipt(sequence, duplicate=self._commit.key is not None)

    @property
    def _may_be_stored(self) -> bool:
        return self._unanswered or self._doubted

    def _send_by(self) -> Deadline | None:
        """Unless a guard stops a second copy, only the message id does, and only for a while."""
        if not self._may_be_stored or self._commit.is_covered:
            return self._deadline
        left = self._started + self._reader.stream.duplicate_window / 2 - monotonic()
        if left <= 0:
            return None
        return Deadline(left) if left < self._deadline.remaining else self._deadline

    def _binds_every_leader(self, ack: Ack) -> bool:
        """Whether no leader heard the attempt, or its refusal rests on what all of them know."""
        if self._reader.stream.replicas == 1:
            return True
        if ack.verdict is Verdict.STALE and len(guards := self._commit.guards) == 1:
            # For the whole stream, a leader also counts what it has proposed in vain.
            return ack.sequence > guards[0].sequence and guards[0].filter != ">"
        lasting = ack.verdict in (Verdict.DUPLICATE, Verdict.REFUSED, Verdict.CUT)
        return lasting or not ack.code or ack is OUTRUN

    def _give_up(self, ack: Ack) -> NatsocError:
        trouble = self._reader.reads.connection.trouble(frame[0] for frame in self._commit.frames)
        why = f"{ack.reason}{trouble}"
        if self._may_be_stored:
            return OutcomeUnknown(
                f"{self} may or may not be stored ({why}); repeat it with key=error.key",
                key=self._commit.key_text,
            )
        return Unavailable(f"{self} was not stored in time ({why}); try later")

    def __str__(self) -> str:
        return f"the write to {self._commit.frames[-1][0]} in stream {self._reader.stream.name}"
