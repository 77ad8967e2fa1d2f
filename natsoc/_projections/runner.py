"""The runner: one run of a projection, a saga, a table of states or a timer.

A run is a series of *terms*. In each, the runner stands by until its `Tenure` has the lease. It
then works until it is stopped, is deposed, or fails in a way that no retry of one job can cure.
Each term begins from the checkpoint. Two kinds of term are special: one in which an added store
catches up (`stores.py`), and one after a crash (`crashes.py`).

**An event's way.** The log's `WholeTail` gets the event from the server. `CommitSource` puts whole
commits together, and `Intake` adds their events to the `Schedule`. There each event joins a
*track*, a queue of events that must be handled in order (`jobs.py`). The schedule takes the next
*job* from the front of a track, and `_start_jobs` starts a `Delivery` for it. The delivery opens a
*step* of the term's `Strategy`: the block in which the `Handler` decodes the events and calls the
application. `Recorder` works out the new checkpoint. In stream order, `CheckpointStore.step` writes
it as the step ends. All other progress is written by `Recorder.keep_saving`.

**A failure's way.** The delivery asks the schedule which event is to blame, and notes the failure
in the run's `Health`. `status` reads it there, through `ProjectionState.error`. `Recorder` copies
it to the checkpoint for other processes, unless it is an `Outage`. `on_error` is asked, and the
schedule then skips the event, parks it, or pauses its track. A run that goes on failing gives way
to a standby, which may have newer code.

**Stopping.** Effects happen only under the `StepLock`. Whoever holds that lock alone knows that no
handler is running, and so may cancel the term.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from time import monotonic, time_ns
from typing import Any

from natsoc._domain.context import NO_CONTEXT, current_context
from natsoc._domain.removal import in_handler
from natsoc._errors import (
    RELOCATE_OR_RESET,
    HistoryLost,
    InvalidInput,
    NatsocError,
    Unavailable,
    Unfit,
    Unsupported,
)
from natsoc._exposure import Exposure
from natsoc._format.checkpoints import describe_error
from natsoc._format.tokens import Position
from natsoc._leases.lease import Deposed, Lease
from natsoc._log.session import Replaced
from natsoc._projections import live
from natsoc._projections.backlog import show_backlog
from natsoc._projections.definition import Stopped
from natsoc._projections.delivery import Delivery
from natsoc._projections.handlers import Handler
from natsoc._projections.health import Health, Outage
from natsoc._projections.intake import Intake
from natsoc._projections.orders import Actions, Orders
from natsoc._projections.state import ProjectionState
from natsoc._projections.stores import next_leg
from natsoc._projections.strategies import ByAggregate, InOrder, Strategy
from natsoc._projections.tenure import Tenure
from natsoc._projections.term import Term
from natsoc._projections.waiting import Waiters
from natsoc._tasks import Tasks, background_task, clean_up, is_cancelled, run_in_own_task, wake
from natsoc._telemetry import logger
from natsoc._time import AFTER_OUTAGE, Deadline

_DEPOSED = "projection %s was taken over or reset"
_FAILING_LEASES = 3
"""A run that has been failing for this many leases lets a standby try."""
_STANDBY_SECONDS = 2.5
"""A standby counts as present for this long. It announces itself at least once a second."""
_TICK_SECONDS = 1.0
_HAND_OVER_SECONDS = 2.0
_inside: ContextVar[object] = ContextVar("natsoc runner", default=None)

OnLoss = Callable[[HistoryLost | None], None]
"""Is called with the error when the history is lost, and with `None` after a reset."""


class Runner:
    def __init__(
        self,
        state: ProjectionState,
        waiters: Waiters,
        begin_term: Callable[[Term], Awaitable[Handler[Any]]],
        actions: Actions,
        on_loss: OnLoss | None,
    ) -> None:
        """With `on_loss`, a run whose history is lost waits to be reset, instead of ending."""
        loop = asyncio.get_running_loop()
        self.state = state
        self.health = Health()
        self.started: asyncio.Future[None] = loop.create_future()
        self.ended: asyncio.Future[None] = loop.create_future()
        self.exposure = Exposure(state.definition.is_personal, stands_alone=True)
        """It covers the whole run, since a handler can keep personal values that it has seen."""
        self._begin_term = begin_term
        self._on_loss = on_loss
        self._tenure = Tenure(state, waiters)
        self.orders = Orders(state.session, self.owner, actions, self._describe)
        self._strategy: type[Strategy] = (
            ByAggregate if state.definition.concurrency > 1 else InOrder
        )
        self._term_task: asyncio.Task[None] | None = None
        self._term: Term | None = None
        self._standby_heard = -math.inf
        self._gives_way = False
        self._has_crashed = False

    # What other tasks and processes ask of the runner.

    @property
    def owner(self) -> str:
        return self._tenure.owner

    @property
    def is_calling(self) -> bool:
        """Whether the caller is the handler, or a task of it, and so may hold the step lock."""
        return _inside.get() is self

    def note_standby(self) -> None:
        self._standby_heard = monotonic()

    def look_at_checkpoint(self) -> None:
        self._tenure.look_at_checkpoint()

    def ask_to_stop(self) -> None:
        """Let no further job start."""
        self.health.is_stopping = True
        if self._term:
            self._term.changed.set()

    def interrupt(self) -> None:
        """Cancel the present term. The caller holds the step lock alone, so no handler runs."""
        if self._term_task:
            self._term_task.cancel()
            self.health.is_working = False
        self._term_task = None

    def drop(self, sequence: int) -> bool:
        """Leave out a parked event for good. `False` if this run does not hold the lease."""
        if self._term:
            self._term.schedule.drop(sequence, monotonic())
            self._term.changed.set()
        return self._term is not None

    def _describe(self, error: Exception) -> str:
        return describe_error(self.exposure.safe(error))

    # One term after another.

    async def run(self) -> None:
        _inside.set(self)
        current_context.set(NO_CONTEXT)
        in_handler.set(False)
        unsubscribe = await live.answer_requests(self.state, self)
        try:
            with self.exposure:
                async with background_task(self._give_way_when_failing()):
                    await self._run_terms()
        except Stopped as stop:
            cause = stop if stop.__cause__ is None else stop.__cause__
            raise cause from cause.__cause__
        finally:
            self.health.is_stopping = True
            handing_over = self._tenure.hand_over(has_crashed=self._has_crashed)
            await clean_up(handing_over, _HAND_OVER_SECONDS)
            await clean_up(unsubscribe())

    async def _run_terms(self) -> None:
        starting = self.state.session.deadline()
        failures = 0
        while not self.health.is_stopping:
            try:
                await run_in_own_task(self._run_term(failures, starting))
            except (Deposed, asyncio.CancelledError):
                if is_cancelled():
                    raise
                self.health.clear(Outage.TERM)
            except HistoryLost as error:
                await self._note_loss(error)
            except Exception as error:
                self._check_can_go_on(error, starting)
                failures = failures + 1 if self.health.failure else 1
                self.health.note(Outage.TERM, error)
                why = describe_error(error)
                logger.warning("projection %s will try again: %s", self.state.name, why)
                continue
            failures = 0

    def _check_can_go_on(self, error: Exception, starting: Deadline) -> None:
        """Raise if `error` ends the run. An edit that makes the stream unfit is only waited out."""
        if isinstance(error, Stopped | InvalidInput | Unsupported) and not isinstance(error, Unfit):
            raise error
        if self.state.session.connection.closed or (not self.started.done() and starting.passed):
            if isinstance(error, NatsocError):
                raise error
            earlier = self.health.failure
            cause = earlier.error if earlier and isinstance(error, TimeoutError) else error
            raise Unavailable(
                f"projection {self.state.name} cannot reach its checkpoint: {cause!r}"
            ) from cause

    async def _note_loss(self, error: HistoryLost) -> None:
        logger.error("projection %s has stopped: %s", self.state.name, error)
        lost = "replaced" if isinstance(error, Replaced) else "lost"
        handing_over = self._tenure.hand_over(state=lost, error=describe_error(error))
        await clean_up(handing_over, _HAND_OVER_SECONDS)
        if self._on_loss is None:
            raise error
        self.health.clear(Outage.TERM)
        self.health.is_lost = True
        self.state.note_fatal(error)
        self._on_loss(error)
        wake(self.started)

    async def _give_way_when_failing(self) -> None:
        state = self.state
        lease = state.store.lease
        while state.store.durable:
            await self.health.until_failing_for(_FAILING_LEASES * lease)
            if self._tenure.is_holder and monotonic() < self._standby_heard + _STANDBY_SECONDS:
                # A handler that hangs must not keep the other aggregates waiting at the lock.
                with suppress(TimeoutError):
                    async with asyncio.timeout(lease), state.step_lock.alone():  # noqa: TID251
                        if self.health.failure and self._tenure.is_holder:
                            logger.warning("projection %s lets a standby try", state.name)
                            self._gives_way = True
                            self.interrupt()
            await asyncio.sleep(lease)

    # One term.

    async def _run_term(self, failures: int, starting: Deadline) -> None:
        patience = None if self.started.done() else starting.remaining
        async with self.state.step_lock.alone():  # A reset in this process is over first.
            self._term_task = task = asyncio.current_task()
        if self.health.is_stopping:
            return
        async with asyncio.timeout(patience) as startup:  # noqa: TID251
            if failures:
                await AFTER_OUTAGE.pause(failures - 1)
            term = await self._take_lease(startup)

        async def step_down() -> None:
            async with self.state.step_lock.alone():
                if self._term is term and self._term_task is task:
                    logger.warning(_DEPOSED, self.state.name)
                    self.interrupt()

        async with term.lease.kept(self.state.name, step_down):
            self._term = term
            handler = None
            try:
                handler = await self._begin(term)
                await self._work(term, handler)
            except Deposed:
                logger.warning(_DEPOSED, self.state.name)
                raise
            finally:
                self._term = None
                # A term that could not begin has no progress, and may be of another history.
                self._tenure.note_end(term.lease, term.strategy.last_changes() if handler else {})
                self.health.end_term()

    async def _take_lease(self, startup: asyncio.Timeout) -> Term:
        state = self.state

        def stand_by() -> None:
            if self.health.is_stopping:  # A `stop` from the handler's own task interrupts no term.
                raise Deposed
            self.health.clear(Outage.TERM)
            startup.reschedule(None)
            wake(self.started)

        if self._gives_way:
            self._gives_way = False
            await self._tenure.give_way()
        if self.health.is_lost and self._on_loss:
            await self._tenure.wait_for_reset()
            self.health.is_lost = False
            state.note_fatal(None)
            self._on_loss(None)
        stored, head = await self._tenure.take(stand_by)
        resumes = self._strategy.survives_lost_acks or state.store.idempotent
        lease = Lease(state.store, stored, self._tenure.note_write, resumes=resumes)
        leg = next_leg(state.definition, state.session, stored)
        return Term(state, self.health, lease, leg, self._strategy, head)

    async def _begin(self, term: Term) -> Handler[Any]:
        state = self.state
        session = state.session
        stored = term.lease.stored
        if not session.stream.origin.owns(Position.parse(stored.position)):
            raise Replaced(
                f"the checkpoint of projection {state.name} is from an earlier stream named "
                f"{session.stream.name}; {RELOCATE_OR_RESET}"
            )
        if term.leg.until is not None and stored.sequence:  # Its reads begin earlier.
            await session.reader.check_not_replaced(
                stored.sequence, stored.time, session.deadline()
            )
        await term.recorder.landmarks.look_up(session)
        if state.definition.could_repeat:
            await state.store.note_run()
        await state.store.begin_term(stored)
        handler = await self._begin_term(term)
        self.health.is_working = True
        wake(self.started)
        if stored.state == "clearing":
            await self._clear(term.lease)
        return handler

    async def _clear(self, lease: Lease) -> None:
        """Run `clear`: after a reset, and for a new checkpoint, whose model may not be new."""
        state = self.state
        from_clear: list[Exception] = []
        try:
            async with state.step_lock, state.store.step(lease, lambda: {"state": ""}) as target:
                await state.definition.run_clear(target, from_clear)
        finally:
            if from_clear:
                logger.error(
                    "projection %s cannot start until its clear succeeds; that also runs before "
                    "the very first event, so make it work on a model that does not exist yet",
                    state.name,
                )

    async def _work(self, term: Term, handler: Handler[Any]) -> None:
        """Start jobs until the term ends. Unless it is cancelled, the jobs in hand finish first."""
        intake = Intake(term)
        name = f"natsoc {self.state.name}"
        jobs = Tasks(name, term.changed.set)
        helpers = Tasks(name, term.changed.set)
        try:
            helpers.start(intake.run())
            helpers.start(term.recorder.keep_saving(term.changed.set))
            if term.session.telemetry.has_metrics:
                helpers.start(show_backlog(term, intake.source))
            while True:
                term.changed.clear()
                error = jobs.error if helpers.error is None else helpers.error
                if error is not None or self.health.is_stopping or _is_at_end(term, intake):
                    if not jobs:
                        break
                    seconds = math.inf
                else:
                    seconds = _start_jobs(term, handler, jobs) if intake.has_read else math.inf
                    intake.note_room()
                if intake.has_read:
                    term.strategy.save_soon()
                await _wait(term.changed, seconds)
            if error is not None:
                raise error
            if not self.health.is_stopping:
                await _store_end(term, intake)
        finally:
            self._has_crashed = isinstance(jobs.error, SystemExit)
            await Tasks.cancel_all(jobs, helpers)
            await intake.source.tail.close()


def _start_jobs(term: Term, handler: Handler[Any], jobs: Tasks) -> float:
    """Start every job and chore that may start. Returns the seconds until more may be due."""
    schedule = term.schedule
    now = monotonic()
    while schedule.dropped:
        sequence = schedule.dropped.pop(0)
        term.health.parked_errors.pop(sequence, None)
        name = term.state.name
        logger.warning("projection %s skips parked sequence %d, as asked", name, sequence)
    seconds = term.probation.review(term.lease.stored, now)
    if term.strategy.may_start:
        while job := schedule.take(now, time_ns()):
            jobs.start(Delivery(term, handler, job).run())
        seconds = min(seconds, schedule.next_due(now) - now)
    if term.lease.overdue:
        # During an outage chores wait in their order, or each would fail and lose its place.
        seconds = min(seconds, _TICK_SECONDS)
    else:
        for chores in term.chores:
            while chore := chores.take():
                jobs.start(chore())
            seconds = min(seconds, chores.seconds_to_next)
    return seconds


def _is_at_end(term: Term, intake: Intake) -> bool:
    """Whether all is finished up to a gap, or up to where the term's leg ends."""
    until = term.schedule.read if intake.gap else term.leg.until
    return until is not None and term.schedule.has_finished(until)


async def _store_end(term: Term, intake: Intake) -> None:
    async with term.state.step_lock:
        # It leaves `state` as it is, so that the checkpoint never looks cured of a loss.
        await term.lease.update(term.recorder.progress, only_if_new=True)
    if intake.gap:
        raise intake.gap


async def _wait(changed: asyncio.Event, seconds: float) -> None:
    loop = asyncio.get_running_loop()
    timer = loop.call_later(seconds, changed.set) if seconds < math.inf else None
    try:
        await changed.wait()
    finally:
        if timer:
            timer.cancel()
