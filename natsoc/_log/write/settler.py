"""Finding out what became of a batch with no ack of success, by doing what `settle.py` asks for.

It runs in a task of its own, so no caller's cancellation or deadline changes a batch that may be
stored.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from natsoc._errors import NatsocError, OutcomeUnknown, Rejected, Unavailable, Unsupported
from natsoc._format.keys import generated_key
from natsoc._log.guard import stale_guard
from natsoc._log.read.reader import Reader
from natsoc._log.write.batch import Batch
from natsoc._log.write.commit import Commit
from natsoc._log.write.lookup import Lookups
from natsoc._log.write.settle import Known, Lookup, Receipt, StaleGuard, next_action
from natsoc._telemetry import Telemetry, logger
from natsoc._time import AFTER_REQUEST, Deadline
from natsoc._wire.acks import ID_IN_FLIGHT, NOT_SENT, READ_FIRST, Ack, Verdict, Write, explain

Outcome = Receipt | Exception
PROVED = Receipt(0, duplicate=False)
"""The outcome of a check that holds."""


@dataclass(slots=True)
class Settler:
    reader: Reader
    telemetry: Telemetry
    resend: Callable[[Batch, float], Write]

    async def settle(self, batch: Batch, ack: Ack) -> dict[Commit, Outcome]:
        """The outcome of each member. Those that are left out are to be queued again."""
        try:
            return await (self._settle(batch, ack) if batch.commits else self._read(batch))
        except Exception as error:
            if batch.may_be_stored and isinstance(error, Unavailable | Rejected):
                return {each: self.out_of_time(each, str(error)) for each in batch.members}
            return dict.fromkeys(batch.members, error)

    async def _read(self, batch: Batch) -> dict[Commit, Outcome]:
        """Settle a batch that has only checks. This process cannot move their lanes meanwhile."""
        tips = {step.lane.filter: step.lane.tip for check in batch.members for step in check.steps}
        heads = dict(zip(tips, await self.reader.heads(tips, batch.deadline), strict=True))
        moved = {filter for filter, (_, head) in heads.items() if not tips[filter].is_at(head)}
        outcomes: dict[Commit, Outcome] = dict.fromkeys(batch.members, PROVED)
        for check in batch.members:
            if failed := [filter for filter in check.claims if filter in moved]:
                check.failed_guards = failed
                filter = failed[0]
                outcomes[check] = stale_guard(filter, tips[filter].sequence, heads[filter][0])
        return outcomes

    async def _settle(self, batch: Batch, ack: Ack) -> dict[Commit, Outcome]:
        deadline = batch.deadline
        first = batch.commits[0]
        lookups = Lookups(batch, self.reader)
        known = self._known_of(batch).after_ack(ack)
        # The other half of the duplicate window is for a send to reach the server.
        resend_until = batch.began + self.reader.stream.duplicate_window / 2
        acks = batch.acks = [*first.acks, ack]
        while True:
            batch.may_be_stored = known.may_be_stored or known.ack.verdict is Verdict.CUT
            batch.write = None
            known = known._replace(within_window=monotonic() < resend_until)
            send_by = deadline
            if known.may_be_stored and not known.moves_a_guard:
                # Only the message id stops a second copy, while the server remembers it.
                send_by = deadline._replace(at=min(deadline.at, resend_until))
            match action := next_action(known):
                case Lookup():
                    known = known._replace(asked=known.asked | {action})
                    try:
                        known = await lookups.ask(action, known, send_by)
                    except (Unavailable, Rejected) as error:
                        known = known._replace(within_window=monotonic() < resend_until)
                        known = known.after_lookup_error(action)
                        if ack.code:
                            acks[-1] = ack._replace(reason=f"{ack.reason}; then {error}")
                case "resend":
                    if ack is not READ_FIRST or len(acks) > 1:
                        await AFTER_REQUEST.pause(len(acks) - 1, deadline.remaining)
                    needed = 0 if known.unanswered else deadline.margin
                    if not await self._may_resend(batch, deadline) or deadline.remaining <= needed:
                        return {each: self.out_of_time(each) for each in batch.members}
                    self._report_retry(batch, known)
                    if ack.code == ID_IN_FLIGHT and not self.reader.stream.leadership.group:
                        self._pass_stuck_ids(batch)
                    if self._goes_back(batch, known):
                        return {}
                    if not send_by.passed:
                        write = self.resend(batch, send_by.at)
                        await write.done  # If it is stored, this task is cancelled.
                        ack = write.ack
                    known = known.after_ack(ack)
                    acks.append(ack)
                case _ if batch.is_shared:
                    return await self._divide(batch, action, known, lookups)
                case _:
                    batch.may_be_stored = isinstance(action, Receipt) and not action.duplicate
                    first.failed_guards = known.failed_guards
                    return {first: await self._outcome(batch, action)}

    def _known_of(self, batch: Batch) -> Known:
        stream = self.reader.stream
        first = batch.commits[0]
        key = batch.key
        return Known(
            batch.guards,
            key_marker=stream.marker(f"key.{key.id}") if key and key.permanent else None,
            keyed=key is not None or batch.is_shared,
            # A command that loses decides again, and so finds its key by itself.
            search_key=key is not None and not first.steps,
            replicated=stream.is_clustered,
            moves_a_guard=any(map(batch.moves, batch.guards)),
            unanswered=first.unsettled_send is not None,
        )

    async def _outcome(self, batch: Batch, action: Receipt | StaleGuard | str) -> Outcome:
        """The outcome of a batch that has one commit."""
        if isinstance(action, Receipt):
            return action
        if isinstance(action, StaleGuard):
            if not action.actual:
                await self.reader.head(action.filter, batch.deadline)  # which confirms that "none"
            return self._conflict(batch, action.filter, action.actual)
        last = batch.acks[-1]
        why = f"{self._describe(batch.commits[0])} was refused: {last.reason} ({last.code})"
        return self.reader.stream.cures.refusal(why, last.code)

    async def _divide(
        self, batch: Batch, action: Receipt | StaleGuard | str, known: Known, lookups: Lookups
    ) -> dict[Commit, Outcome]:
        """The outcomes in a shared batch that is either stored, or absent for good."""
        outcomes: dict[Commit, Outcome] = {}
        if isinstance(action, Receipt) and not action.duplicate:
            batch.may_be_stored = True
            stored = await lookups.stored_commits(action.sequence)
            outcomes.update(zip(batch.commits, stored, strict=False))
        else:
            for loser in batch.blame(known.failed_guards, lookups.known_ids):
                filter = next(each for each in loser.failed_guards if each in loser.claims)
                outcomes[loser] = self._conflict(batch, filter, known.failed_guards[filter])
        batch.may_be_stored = False
        return outcomes

    def _conflict(self, batch: Batch, filter: str, actual: int) -> Exception:
        self.telemetry.count("conflicts")
        return stale_guard(filter, batch.guards[filter], actual)

    def _goes_back(self, batch: Batch, known: Known) -> bool:
        """Whether its commits are queued again, in place of a resend of the batch as it is."""
        if not batch.is_shared:  # Its rival has failed, so it may share after all.
            return batch.acks == [READ_FIRST] and batch.commits[0].shares
        # A forbidden subject, or a guard that is ahead of the stream, would fail every resend. Then
        # each commit is settled alone, which is safe since none leaves before its base is stored.
        is_ahead = known.failed_guards and not known.lookup_failed
        if is_ahead or self.reader.connection.is_denied(frame[0] for frame in batch.frames):
            for commit in batch.commits:
                commit.shares = False
                commit.reads_first = batch.may_be_stored
                commit.unsettled_send = (batch.began, batch.before) if batch.may_be_stored else None
            return True
        return not batch.may_be_stored

    def _pass_stuck_ids(self, batch: Batch) -> None:
        """Drop the message ids that the batch can do without.

        As a stream leaves its Raft group, the server can drop a write and keep its message id "in
        flight" for the whole duplicate window (seen on 2.15.1).
        """
        for commit in batch.commits:
            if not commit.needs_message_id:
                commit.drop_message_id()
        batch.fix_messages(self.reader.max_message)

    async def _may_resend(self, batch: Batch, deadline: Deadline) -> bool:
        with suppress(Unavailable, Rejected, Unsupported):
            await self.reader.look.wait(deadline)
            if len(batch.frames) > 1:
                await self.reader.wait_to_send_batch(deadline)
            return not self.reader.connection.closed
        return False

    def _report_retry(self, batch: Batch, known: Known) -> None:
        report = logger.info if known.unanswered else logger.debug
        report("retrying %s: %s", self._describe(batch.commits[-1]), batch.acks[-1].reason)
        self.telemetry.count("retries")

    def out_of_time(self, commit: Commit, why: str = "") -> NatsocError:
        """The error for a commit whose caller cannot wait for its outcome."""
        batch = commit.batch
        acks = (batch and batch.acks) or commit.acks
        if batch and batch.write:
            acks = [*acks, batch.write.ack]
        why = why or explain(acks or [NOT_SENT])
        why += self.reader.connection.explain_silence(frame[0] for frame in commit.frames)
        if not commit.frames:
            name = self.reader.stream.name
            return Unavailable(f"stream {name} did not confirm a state in time ({why}); try later")
        write = self._describe(commit)
        if not commit.may_be_stored:
            return Unavailable(f"{write} was not stored in time ({why}); try later")
        if not commit.answer.done():
            self.telemetry.count("unknown_outcomes")
        cure = "; repeat it with key=error.key" if commit.scope else ""
        key = commit.key.text if commit.key else generated_key(commit.id, commit.scope or ">")
        return OutcomeUnknown(f"{write} may or may not be stored ({why}){cure}", key=key)

    def _describe(self, commit: Commit) -> str:
        return f"the write to {commit.subject} in stream {self.reader.stream.name}"
