"""Running one job: calling the handler within a step, and what follows if that fails."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from time import monotonic, time_ns
from typing import Any

from natsoc._errors import HistoryLost, NatsocError
from natsoc._exposure import as_raised, keepable
from natsoc._format.checkpoints import ParkedEvents, describe_error
from natsoc._format.commits import commit_end
from natsoc._format.record import Locator, blank_record
from natsoc._leases.lease import Deposed
from natsoc._projections.crashes import Crashed
from natsoc._projections.definition import Stopped
from natsoc._projections.handlers import Handler
from natsoc._projections.jobs import Failure, Item, Job, ParkingFull
from natsoc._projections.recorder import log_failure
from natsoc._projections.schedule import Ruling
from natsoc._projections.sink import TargetLost
from natsoc._projections.term import Term
from natsoc._tasks import is_cancelled
from natsoc._telemetry import logger
from natsoc._time import AFTER_HANDLER_FAILURE

_TRANSACTION_SECONDS = 0.25
"""While a projection is behind, one SQL transaction takes further commits for this long."""
_STEP_SECONDS = 0.02
"""Outside SQL, a step ends after this long, since a handler that never awaits blocks the loop."""


@dataclass(slots=True)
class Delivery:
    """Runs one job, and tells the schedule how it ended."""

    term: Term
    handler: Handler[Any]
    job: Job

    async def run(self) -> None:
        job = self.job
        if job.retries and not await self._read_parked(job.retries):
            return
        if job.track.stuck and self.term.definition.is_personal:
            with suppress(NatsocError):  # A key may have been restored or destroyed since.
                items = list(chain.from_iterable(job.rounds))
                await self.term.definition.unseal(self.term.session, items)
        failure = job.failure or self.term.probation.failure_of(job)
        if failure is None:
            failure = await self._attempt()
        if failure and job.retries and job.done and await self._add_rest_of_commit(job.retries):
            second_failure = await self._attempt()
            if not second_failure:  # Otherwise the first failure is the one to report.
                return
        if failure:
            await self._recover(failure)

    async def _attempt(self) -> Failure | None:
        term = self.term
        job = self.job
        job.given = []
        try:
            async with term.state.step_lock, term.strategy.slot:
                if not term.may_work:
                    return None
                if term.probation.begin(job):
                    await term.recorder.save()
                if term.session.telemetry.has_traces:
                    await self._step_in_span()
                else:
                    await self._step()
                self._finish()
        except (Deposed, Stopped, TargetLost):
            raise
        except Exception as error:
            term.probation.end(job)
            return self._blame(keepable(error))
        return None

    async def _step(self) -> None:
        async with self.term.strategy.step(self.job) as target:
            try:
                await self.handler.handle(self.job, self._rounds(), target)
            except asyncio.CancelledError as error:
                if self.term.health.is_stopping or is_cancelled():
                    raise
                raise RuntimeError("the handler awaited something cancelled") from error
            self.job.in_hand = ()

    async def _step_in_span(self) -> None:
        telemetry = self.term.session.telemetry
        with telemetry.span("project", self.term.state.name):
            try:
                await self._step()
            finally:  # Only as a step ends is it known which events were in it.
                telemetry.received(item.record for item in self.job.given)

    def _rounds(self) -> Iterator[list[Item]]:
        """Yield the job's rounds until the step's time is up, and count those that are done."""
        job = self.job
        health = self.term.health
        is_in_sql = self.term.state.store.transactional
        end = monotonic() + (_TRANSACTION_SECONDS if is_in_sql else _STEP_SECONDS)
        for items in job.rounds:
            yield items
            job.done += 1
            if health.is_stopping or monotonic() > end:
                return

    def _finish(self) -> None:
        term = self.term
        job = self.job
        term.schedule.finish(job, monotonic(), time_ns())
        term.probation.end(job)
        term.strategy.note_done()
        term.recorder.last_passed = job.rounds[job.done - 1][-1].record
        if job.retries:
            for item in job.items_done():
                term.health.parked_errors.pop(item.record.sequence, None)
        self.handler.note_done(job)

    def _blame(self, error: Exception) -> Failure | None:
        """Find the events that caused `error`. `None` if a narrower job has to be tried first."""
        state = self.term.state
        job = self.job
        suspects = job.in_hand or job.given
        # With nothing in hand, the step's end failed: in SQL, perhaps on a deferred constraint.
        by_commit = not job.in_hand
        if not suspects or (by_commit and not state.store.transactional):
            return Failure(error, job.rounds[0][-1].record, ())
        failure = self.term.schedule.blame(job, error, suspects, by_commit=by_commit)
        if not failure and len(suspects) > 1:
            why = describe_error(error)
            logger.warning("projection %s will retry a batch in halves: %s", state.name, why)
        return failure

    async def _recover(self, failure: Failure) -> None:
        """Report a failure, and then skip, park, pause or stop."""
        term = self.term
        job = self.job
        error, record, _ = failure
        term.state.check_connected()  # The closing may be the cause, and not the event.
        attempt = term.schedule.count(job, failure, time_ns())
        if not job.retries:
            term.health.note(job.track, error, job.track.stuck)
        log_failure(term.state.name, error, record, attempt)
        store = term.state.store
        counts = not store.is_own_failure(as_raised(error))
        if not await term.strategy.save_failure() and store.transactional:
            counts = False  # The handler shares the database, which may be why it failed.
        skip = False
        if not isinstance(error, ParkingFull):
            skip = await term.definition.ask_on_error(error, record, attempt) == "skip"
        pause = AFTER_HANDLER_FAILURE.seconds(attempt - 1)
        self._settle(failure, Ruling(skip, counts, pause, is_crash=isinstance(error, Crashed)))

    def _settle(self, failure: Failure, ruling: Ruling) -> None:
        health = self.term.health
        name = self.term.state.name
        outcome = self.term.schedule.settle(self.job, failure, monotonic(), time_ns(), ruling)
        for item in failure.items:
            sequence = item.record.sequence
            if outcome == "skipped":
                logger.warning("projection %s skips sequence %d", name, sequence)
                health.parked_errors.pop(sequence, None)
            elif outcome == "parked" or self.job.retries:
                health.parked_errors[sequence] = failure.error
            if outcome == "parked":
                logger.warning("projection %s parks sequence %d", name, sequence)
            elif outcome == "full":
                logger.warning("projection %s has no room to park sequence %d", name, sequence)

    async def _read_parked(self, parked: ParkedEvents) -> bool:
        """Read the parked event that this job retries. If that fails, end the job with `False`."""
        session = self.term.session
        sequence = parked.sequences[0]
        blank = blank_record(session.stream.origin, sequence)
        try:
            items = await self._fetch(parked, [sequence])
        except NatsocError as error:
            logger.warning("cannot read parked sequence %d for now: %s", sequence, error)
            self._settle(Failure(error, blank, ()), Ruling(skip=False, counts=False))
            return False
        if not items:
            lost = HistoryLost(
                f"stream {session.stream.name} lacks sequence {sequence}, which is parked; "
                "restore it, or skip it"
            )
            failure = Failure(lost, blank, [Item(blank, parked.aggregate, Locator(0))])
            self._settle(failure, Ruling(skip=self.term.definition.allow_gaps, counts=True))
            return False
        self.job.rounds = [items]
        return True

    async def _add_rest_of_commit(self, parked: ParkedEvents) -> bool:
        """Add to a retry its aggregate's other events of the same commit. `False` if none is added.

        This is for an SQL transaction that was refused as it ended, since a deferred constraint
        may hold only for those events together.
        """
        ((first,),) = self.job.rounds
        rest = [each for each in parked.sequences[1:] if each <= commit_end(first.record)]
        if not (rest and self.term.state.store.transactional):
            return False
        with suppress(NatsocError):
            if items := await self._fetch(parked, rest):
                self.job.rounds = [[first, *items]]
                self.job.done = 0
                return True
        return False

    async def _fetch(self, parked: ParkedEvents, sequences: list[int]) -> list[Item]:
        """Read these parked events. The list is empty if the stream lacks any of them."""
        session = self.term.session
        items = []
        for sequence in sequences:
            record = await session.reader.record_at(sequence, session.deadline(), sequence)
            if record is None:
                return []
            items.append(Item(record, parked.aggregate, Locator(0)))
        await self.term.definition.unseal(session, items)
        return items
