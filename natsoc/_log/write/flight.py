"""A batch from its first send until its outcome is definite, or its time is up.

It belongs to the log: no caller's cancellation or deadline changes a batch that may be stored.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic

from natsoc._errors import NatsocError, OutcomeUnknown, Rejected, Unavailable, Unsupported
from natsoc._format.keys import generated_key
from natsoc._log.guard import stale_guard
from natsoc._log.read.reader import Reader
from natsoc._log.write.batch import Batch
from natsoc._log.write.commit import Commit
from natsoc._log.write.lookup import Lookups
from natsoc._log.write.pending import Outcome, Pending
from natsoc._log.write.settle import Known, Lookup, Receipt, StaleGuard, next_step
from natsoc._telemetry import Telemetry, logger
from natsoc._time import Deadline
from natsoc._wire.acks import BEHIND_RIVAL, NOT_SENT, Ack, Verdict, Write, explain

PROVED = Receipt(0, duplicate=False)
"""The outcome of a check."""


@dataclass(slots=True, eq=False)
class Flight:
    batch: Batch
    commit: Commit  # all of the batch's, as one
    deadline: Deadline  # the latest of its members'
    began: float
    before: int
    """A sequence that the stream had reached before the first send."""
    round: "set[Flight] | None" = None
    """The unanswered batches that were sent together with it."""
    write: Write | None = None
    """The latest send, until its ack has been taken into account."""
    may_be_stored: bool = False
    answers: list[Ack] = field(default_factory=list)
    task: "asyncio.Task[None] | None" = None
    has_ended: bool = False

    @property
    def is_out(self) -> bool:
        """Whether it is too late to take a commit back."""
        return self.may_be_stored or (self.write is not None and self.write.sent > 0)


@dataclass(slots=True)
class Settler:
    """Takes the steps that `settle.next_step` asks for, after anything but a plain ack."""

    reader: Reader
    telemetry: Telemetry
    resend: Callable[[Flight, float], Write]

    async def settle(self, flight: Flight, ack: Ack) -> dict[Pending, Outcome]:
        """The members that are left out of the result are to be queued again."""
        members = flight.batch.members
        try:
            return await (self._settle(flight, ack) if flight.batch.commits else self._read(flight))
        except Exception as error:
            if flight.may_be_stored and isinstance(error, Unavailable | Rejected):
                return {each: self.out_of_time(each, flight, str(error)) for each in members}
            return dict.fromkeys(members, error)

    async def _read(self, flight: Flight) -> dict[Pending, Outcome]:
        """For a batch of checks alone. No commit of this process can move their heads meanwhile."""
        filters = flight.batch.expected
        heads = await self.reader.heads(filters, flight.deadline)
        found = {filter: head for filter, (_, head) in zip(filters, heads, strict=True)}
        for pending in flight.batch.members:
            pending.heads = found
        return dict.fromkeys(flight.batch.members, PROVED)

    async def _settle(self, flight: Flight, ack: Ack) -> dict[Pending, Outcome]:
        commit, deadline, key = flight.commit, flight.deadline, flight.commit.key
        stream, first = self.reader.stream, flight.batch.commits[0]
        lookups = Lookups(commit, self.reader, deadline, flight.before)
        known = Known(
            commit.guards,
            key_marker=stream.marker(f"key.{key.id}") if key and key.permanent else None,
            keyed=key is not None or bool(commit.parts),
            search_key=first.search_key and key is not None,
            replicated=stream.is_clustered,
            moves_a_guard=any(map(commit.moves, commit.guards)),
            unanswered=first.doubt is not None,
        )
        # The other half of the duplicate window is for a send to reach the server.
        resend_until = flight.began + stream.duplicate_window / 2
        answers = flight.answers = [*first.answers, ack]
        known = known.after_ack(ack)
        while True:
            flight.may_be_stored = known.may_be_stored or known.ack.verdict is Verdict.CUT
            flight.write = None
            known = known._replace(within_window=monotonic() < resend_until)
            send_by = deadline
            if known.may_be_stored and not known.moves_a_guard:
                # Only the message id stops a second copy, while the server remembers it.
                send_by = deadline._replace(at=min(deadline.at, resend_until))
            match step := next_step(known):
                case Lookup():
                    known = known._replace(asked=known.asked | {step})
                    try:
                        known = await lookups.ask(step, known, send_by)
                    except (Unavailable, Rejected) as error:
                        known = known._replace(within_window=monotonic() < resend_until)
                        known = known.after_lookup_error(step)
                        if ack.code:
                            answers[-1] = ack._replace(reason=f"{ack.reason}; then {error}")
                case "resend":
                    if ack is not BEHIND_RIVAL or len(answers) > 1:
                        await deadline.back_off(len(answers) - 1)
                    needed = 0 if known.unanswered else deadline.margin
                    may_resend = await self._may_resend(commit, deadline)
                    if not may_resend or deadline.remaining <= needed:
                        return {
                            each: self.out_of_time(each, flight) for each in flight.batch.members
                        }
                    self._report_retry(flight, known)
                    if self._goes_back(flight, known):
                        return {}
                    if not send_by.passed:
                        write = self.resend(flight, send_by.at)
                        await write.done  # If it is stored, this task is cancelled.
                        ack = write.ack
                    known = known.after_ack(ack)
                    answers.append(ack)
                case _ if commit.parts:
                    return await self._divide(flight, step, known, lookups)
                case _:
                    flight.may_be_stored = isinstance(step, Receipt) and not step.duplicate
                    first.failed_guards = known.failed_guards
                    return {first: await self._outcome(flight, step)}

    async def _outcome(self, flight: Flight, step: Receipt | StaleGuard | str) -> Outcome:
        commit, last = flight.commit, flight.answers[-1]
        if isinstance(step, Receipt):
            return step
        if isinstance(step, StaleGuard):
            if not step.actual:
                await self.reader.head(step.filter, flight.deadline)  # which confirms that "none"
            self.telemetry.count("conflicts")
            return stale_guard(step.filter, commit.guards[step.filter], step.actual)
        why = f"{self._describe(commit)} was refused: {last.reason} ({last.code})"
        return self.reader.stream.cures.refusal(why, last.code)

    async def _divide(
        self, flight: Flight, step: Receipt | StaleGuard | str, known: Known, lookups: Lookups
    ) -> dict[Pending, Outcome]:
        """For a shared batch that is stored, or absent for good."""
        outcomes: dict[Pending, Outcome] = {}
        if isinstance(step, Receipt) and not step.duplicate:
            flight.may_be_stored = True
            parts = await lookups.stored_parts(step.sequence)
            outcomes.update(zip(flight.batch.commits, parts, strict=False))
        else:
            flight.batch.blame(known.failed_guards, lookups.known_ids)
        flight.may_be_stored = False
        return outcomes

    def _goes_back(self, flight: Flight, known: Known) -> bool:
        """Whether its commits are queued again, in place of a resend of the batch as it is."""
        commit, commits = flight.commit, flight.batch.commits
        if not commit.parts:  # Its rival has failed, so it may share after all.
            return flight.answers == [BEHIND_RIVAL] and commits[0].shares
        # A forbidden subject, or a guard that is ahead of the stream, would fail every resend. Then
        # each commit is settled alone, which is safe since none leaves before its base is stored.
        is_ahead = known.failed_guards and not known.lookup_failed
        if is_ahead or self.reader.connection.is_denied(m[0] for m in commit.messages):
            for pending in commits:
                pending.shares, pending.is_suspect = False, flight.may_be_stored
                pending.doubt = (flight.began, flight.before) if flight.may_be_stored else None
            return True
        return not flight.may_be_stored

    async def _may_resend(self, commit: Commit, deadline: Deadline) -> bool:
        with suppress(Unavailable, Rejected, Unsupported):
            await self.reader.look.wait(deadline)
            if commit.has_several_messages:
                await self.reader.wait_to_send_batch(deadline)
            return not self.reader.connection.closed
        return False

    def _report_retry(self, flight: Flight, known: Known) -> None:
        report = logger.info if known.unanswered else logger.debug
        report("retrying %s: %s", self._describe(flight.commit), flight.answers[-1].reason)
        self.telemetry.count("retries")

    def out_of_time(self, pending: Pending, flight: Flight | None, why: str = "") -> NatsocError:
        commit, connection = pending.commit, self.reader.connection
        answers = (flight and flight.answers) or pending.answers
        if flight and flight.write:
            answers = [*answers, flight.write.ack]
        why = why or explain(answers or [NOT_SENT])
        why += connection.explain_silence(message[0] for message in commit.messages)
        if not commit.messages:
            name = self.reader.stream.name
            return Unavailable(f"stream {name} did not confirm a state in time ({why}); try later")
        write = self._describe(commit)
        if not (flight.is_out if flight else pending.doubt):
            return Unavailable(f"{write} was not stored in time ({why}); try later")
        if not pending.answer.done():
            self.telemetry.count("unknown_outcomes")
        cure = "; repeat it with key=error.key" if commit.scope else ""
        key = commit.key.text if commit.key else generated_key(commit.id, commit.scope or ">")
        return OutcomeUnknown(f"{write} may or may not be stored ({why}){cure}", key=key)

    def _describe(self, commit: Commit) -> str:
        return f"the write to {commit.messages[-1][0]} in stream {self.reader.stream.name}"
