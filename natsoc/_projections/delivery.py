"""Running one job: calling the handler, and dealing with its failure."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from inspect import isawaitable
from time import monotonic, time_ns
from typing import Any

from natsoc._domain.context import Context, current_context
from natsoc._errors import HistoryLost, InvalidInput, NatsocError
from natsoc._exposure import as_raised, keepable
from natsoc._format.checkpoints import ParkedEvents
from natsoc._format.commits import commit_end
from natsoc._format.record import Mark, Record, blank_record
from natsoc._leases.lease import Deposed
from natsoc._projections.definition import Stopped
from natsoc._projections.jobs import Failure, Item, Job, ParkingFull, calls_of
from natsoc._projections.recorder import Recorder, log_failure
from natsoc._projections.schedule import Verdict
from natsoc._projections.sink import TargetLost
from natsoc._tasks import is_cancelled
from natsoc._telemetry import logger
from natsoc._time import AFTER_HANDLER_FAILURE

_TRANSACTION_SECONDS = 0.25
"""While a projection is behind, one SQL transaction takes further commits for this long."""
_STEP_SECONDS = 0.02
"""A handler that never awaits holds the event loop for a step."""


@dataclass(slots=True)
class Delivery:
    recorder: Recorder
    job: Job
    _in_hand: Sequence[Item] = ()
    """The events that are being decoded or handled."""
    _given: list[Item] = field(default_factory=list)
    """Those that the handler has been called with."""

    async def run(self) -> None:
        job = self.job
        if job.retries and not await self._read_parked(job.retries):
            return
        if job.lane.stuck and self.recorder.definition.is_personal:
            with suppress(NatsocError):  # A key may have been restored or destroyed since.
                await self._unseal([item for items in job.rounds for item in items])
        failure = job.failure or await self._attempt()
        if failure and job.retries and job.done and await self._widen(job.retries):
            self._given = []
            failure = await self._attempt() and failure
        if failure:
            await self._recover(failure)

    async def _unseal(self, items: list[Item]) -> None:
        events = [(item.record, item.aggregate) for item in items]
        secrets = await self.recorder.definition.unseal(self.recorder.state.session, events)
        for item in items:
            item.secrets = secrets.get(item.record.sequence)

    async def _attempt(self) -> Failure | None:
        recorder, job = self.recorder, self.job
        try:
            async with recorder.state.step_lock.shared():
                if recorder.run.stopping or not recorder.run.working:
                    return None
                with self._span():
                    async with self._step() as target:
                        await self._handle_rounds(target)
                recorder.schedule.finish(job, monotonic(), time_ns())
        except (Deposed, Stopped, TargetLost):
            raise
        except Exception as error:
            return self._blame(keepable(error))
        recorder.note_done(job)
        return None

    def _step(self) -> AbstractAsyncContextManager[Any]:
        recorder = self.recorder
        if recorder.schedule.rules.concurrency > 1:
            return nullcontext()  # The checkpoint is written beside the handlers.
        return recorder.state.store.step(recorder.lease, partial(recorder.changes, self.job))

    @contextmanager
    def _span(self) -> Iterator[None]:
        """Only as a step ends is it known which events were in it."""
        state = self.recorder.state
        with state.session.telemetry.span("project", state.name):
            try:
                yield
            finally:
                state.session.telemetry.received(item.record for item in self._given)

    async def _handle_rounds(self, target: Any) -> None:
        recorder, job = self.recorder, self.job
        rolls_back, size = recorder.state.store.transactional, recorder.schedule.rules.batch_size
        end = monotonic() + (_TRANSACTION_SECONDS if rolls_back else _STEP_SECONDS)
        for items in job.rounds:
            for call in calls_of(items, size):
                await self._call(call, target)
                for item in () if rolls_back else call:
                    item.passed = True
            job.done += 1
            if recorder.run.stopping or monotonic() > end:
                break

    async def _call(self, items: list[Item], target: Any) -> None:
        definition, state = self.recorder.definition, self.recorder.state
        events, given = [], []
        for item in items:
            self._in_hand = (item,)
            if (event := definition.event_of(item)) is not None:
                events.append(event)
                given.append(item)
        if events:
            self._in_hand = given
            self._given += given
            record = given[-1].record
            if definition.batch_size:
                await state.store.call(partial(self._handle, events), target, record)
            else:
                token = current_context.set(Context(record))
                try:
                    with state.session.telemetry.handling(definition.name, record):
                        await state.store.call(partial(self._handle, events[0]), target, record)
                finally:
                    current_context.reset(token)
        self._in_hand = ()

    async def _handle(self, given: object, target: Any) -> None:
        if not isawaitable(handling := self.recorder.definition.handle(given, target)):
            # A plain function has had its effects by now, and a retry would repeat them.
            raise Stopped from InvalidInput("handle must be an async function; write `async def`")
        try:
            await handling
        except asyncio.CancelledError as error:
            if self.recorder.run.stopping or is_cancelled():
                raise
            raise RuntimeError("the handler awaited something cancelled") from error

    def _blame(self, error: Exception) -> Failure | None:
        state, schedule, job = self.recorder.state, self.recorder.schedule, self.job
        if self._in_hand:
            suspects, failure = self._in_hand, schedule.blame(job, error, self._in_hand)
        elif self._given and state.store.transactional:  # refused by a deferred constraint, say
            suspects, failure = self._given, schedule.blame(job, error, self._given, by_commit=True)
        else:
            return Failure(error, job.rounds[0][-1].record, ())
        if not failure and len(suspects) > 1:
            logger.warning("projection %s will retry a batch in halves: %r", state.name, error)
        return failure

    async def _recover(self, failure: Failure) -> None:
        """Report a failure, and then skip, park, pause or stop."""
        recorder, job, (error, record, _) = self.recorder, self.job, failure
        state, schedule = recorder.state, recorder.schedule
        state.check_connected()  # The closing may be the cause, and not the event.
        attempt = schedule.count(job, failure, time_ns())
        recorder.show()
        log_failure(state.name, error, record, attempt)
        counts = not state.store.is_own_failure(as_raised(error))
        if schedule.rules.concurrency > 1:
            recorder.wanted.set()
        elif not await recorder.try_to_save() and state.store.transactional:
            counts = False  # The handler shares the database, which may be why it failed.
        skip = not isinstance(error, ParkingFull) and (
            await recorder.definition.ask_on_error(error, record, attempt) == "skip"
        )
        self._settle(failure, Verdict(skip, counts, AFTER_HANDLER_FAILURE.seconds(attempt)))

    def _settle(self, failure: Failure, verdict: Verdict) -> None:
        recorder, name = self.recorder, self.recorder.state.name
        outcome = recorder.schedule.settle(self.job, failure, monotonic(), time_ns(), verdict)
        recorder.show()
        for sequence in (item.record.sequence for item in failure.items):
            if outcome == "skipped":
                logger.warning("projection %s skips sequence %d", name, sequence)
                recorder.run.parked_errors.pop(sequence, None)
            elif outcome == "parked" or self.job.retries:
                recorder.run.parked_errors[sequence] = failure.error
            if outcome == "parked":
                logger.warning("projection %s parks sequence %d", name, sequence)
            elif outcome == "full":
                logger.warning("projection %s has no room to park sequence %d", name, sequence)

    async def _read_parked(self, parked: ParkedEvents) -> bool:
        """Put the event that is to be retried into the job. If that fails, the job is over."""
        session, sequence = self.recorder.state.session, parked.sequences[0]
        blank = blank_record(session.stream.origin, sequence)

        def item(record: Record) -> Item:
            return Item(record, (parked.store, parked.id), Mark(0))

        try:
            record = await session.record_at(sequence, session.deadline(), sequence)
            await self._unseal(items := [item(record)] if record else [])
        except NatsocError as error:
            logger.warning("cannot read parked sequence %d for now: %s", sequence, error)
            self._settle(Failure(error, blank, ()), Verdict(skip=False, counts=False))
            return False
        if record is None:
            lost = HistoryLost(
                f"stream {session.stream.name} lacks sequence {sequence}, which is parked; "
                "restore it, or skip it"
            )
            skip = self.recorder.definition.allow_gaps
            self._settle(Failure(lost, blank, [item(blank)]), Verdict(skip, counts=True))
            return False
        self.job.rounds = [items]
        return True

    async def _widen(self, parked: ParkedEvents) -> bool:
        """For a parked event whose transaction was refused as it ended: add its aggregate's other
        events of that commit to the job, since a deferred constraint may need them together."""
        state, ((first,),) = self.recorder.state, self.job.rounds
        rest = [n for n in parked.sequences[1:] if n <= commit_end(first.record)]
        if not (rest and state.store.transactional):
            return False
        session, items = state.session, [first]
        try:
            for sequence in rest:
                record = await session.record_at(sequence, session.deadline(), sequence)
                if record is None:
                    return False
                items.append(Item(record, first.aggregate, first.before))
            await self._unseal(items)
        except NatsocError:
            return False
        self.job.rounds, self.job.done = [items], 0
        return True
