"""One run of a projection: stand by, take the lease, work, and begin again when it is lost."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Generic

from natsoc._domain.context import NO_CONTEXT, current_context
from natsoc._errors import HistoryLost, InvalidInput, NatsocError, Unavailable, Unfit, Unsupported
from natsoc._exposure import Exposure
from natsoc._format.checkpoints import StoredCheckpoint, describe_error
from natsoc._format.tokens import Position
from natsoc._leases.lease import Deposed, Lease
from natsoc._log.session import Replaced, Stream
from natsoc._projections import live
from natsoc._projections.clearing import clear_if_due
from natsoc._projections.definition import Definition, Stopped
from natsoc._projections.dispatcher import Dispatcher
from natsoc._projections.late_stores import describe_late, note_stores
from natsoc._projections.recorder import Recorder
from natsoc._projections.schedule import Schedule
from natsoc._projections.sink import T
from natsoc._projections.source import CommitSource
from natsoc._projections.state import ProjectionState
from natsoc._projections.waiting import Waiters
from natsoc._tasks import clean_up, is_cancelled, run_in_own_task, wake
from natsoc._telemetry import logger
from natsoc._time import AFTER_OUTAGE, Deadline

_DEPOSED = "projection %s was taken over or reset"
_inside: ContextVar[object] = ContextVar("natsoc worker", default=None)


def _ends_the_run(error: Exception) -> bool:
    """An edit that makes the stream unfit is waited out, like an outage."""
    is_lasting = isinstance(error, Stopped | HistoryLost | InvalidInput | Unsupported)
    return is_lasting and not isinstance(error, Unfit)


class Worker(Generic[T]):
    def __init__(self, definition: Definition[T], state: ProjectionState, waiters: Waiters) -> None:
        self.state = state
        self._run = state.run
        self.started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.exposure = Exposure(definition.is_personal, stands_alone=True)
        """Of the whole run: a handler can keep what it has seen."""
        self._definition = definition
        self._waiters = waiters
        self._owner = os.urandom(8).hex()
        self._term_task: asyncio.Task[None] | None = None
        """A term is standing by, and then working for as long as the lease is held."""
        self._dispatcher: Dispatcher | None = None
        self._unsaved: tuple[int, dict[str, Any]] | None = None
        """The epoch of the last term, and its progress, which its last write may have missed."""
        self._taking: tuple[StoredCheckpoint | None, StoredCheckpoint] | None = None
        """The checkpoint before and after an unanswered write that takes the lease."""
        self._patience = 0.0

    @property
    def is_calling(self) -> bool:
        """Whether this is its handler, or a task started there, and so may hold the step lock."""
        return _inside.get() is self

    def interrupt(self) -> None:
        """End the present term. The caller holds the step lock, so no handler is running."""
        if self._term_task:
            self._term_task.cancel()
            self._run.working = False
        self._term_task = None

    def drop(self, sequence: int) -> bool:
        """Leave out a parked event for good. `False` if this is not the worker that can."""
        if self._dispatcher:
            self._dispatcher.drop(sequence)
        return self._dispatcher is not None

    async def run(self) -> None:
        _inside.set(self)
        current_context.set(NO_CONTEXT)
        unsubscribe = await live.answer_requests(self.state, self._owner, self.drop)
        last_write: dict[str, Any] = {"owner": ""}
        try:
            with self.exposure:
                await self._run_terms()
        except HistoryLost as error:
            lost = "replaced" if isinstance(error, Replaced) else "lost"
            last_write.update(state=lost, error=describe_error(error))
            logger.error("projection %s has stopped: %s", self.state.name, error)
            raise
        except Stopped as stop:
            cause = stop if stop.__cause__ is None else stop.__cause__
            raise cause from cause.__cause__
        finally:
            self._run.stopping = True
            await clean_up(self._hand_over(last_write), 2)
            await clean_up(unsubscribe())

    async def _run_terms(self) -> None:
        state, starting, failures = self.state, self.state.session.deadline(), 0
        while not self._run.stopping:
            try:
                await run_in_own_task(self._term(failures, starting))
            except (Deposed, asyncio.CancelledError):
                if is_cancelled():
                    raise
                failures, self._run.failure, self._run.stuck = 0, None, None
            except Exception as error:
                if _ends_the_run(error):
                    raise
                if state.session.closed or (not self.started.done() and starting.passed):
                    if isinstance(error, NatsocError):
                        raise
                    cause = (isinstance(error, TimeoutError) and self._run.failure) or error
                    raise Unavailable(
                        f"projection {state.name} cannot reach its checkpoint: {cause!r}"
                    ) from cause
                failures, self._run.failure = failures + 1 if self._run.failure else 1, error
                self._run.stuck = None
                logger.warning("projection %s will try again: %r", state.name, error)

    async def _term(self, failures: int, starting: Deadline) -> None:
        state, patience = self.state, None if self.started.done() else starting.remaining
        async with state.step_lock.alone():  # A reset in this process is over first.
            self._term_task = term = asyncio.current_task()
        if self._run.stopping:
            return
        async with asyncio.timeout(patience) as startup:
            if failures:
                await AFTER_OUTAGE.pause(failures)
            lease, stream = await self._take_lease(startup)

        async def step_down() -> None:
            async with state.step_lock.alone():
                if self._run.working and self._term_task is term:
                    logger.warning(_DEPOSED, state.name)
                    self.interrupt()

        async with lease.kept(state.name, step_down):
            self._run.working = True
            wake(self.started)
            try:
                await self._work(lease, stream)
            except Deposed:
                logger.warning(_DEPOSED, state.name)
                raise
            finally:
                self._run.working = False
                # The next worker's handler will block as well. Were it deposed in turn, the two
                # would take turns at one event for ever. The bound is for a frozen process.
                most = 8 * max(self._patience, state.store.lease)
                self._patience = min(2 * lease.blocked, most)

    async def _take_lease(self, startup: asyncio.Timeout) -> tuple[Lease, Stream]:
        state, store, session = self.state, self.state.store, self.state.session
        definition = self._definition

        def standing_by(stored: StoredCheckpoint) -> None:
            if self._run.stopping:  # A `stop` from the handler's own task interrupts no term.
                raise Deposed
            state.check_connected()
            state.note_checkpoint(stored)
            self._check_stream(stored, session.stream.origin.same_name, "another stream than")
            self._run.failure = None
            startup.reschedule(None)
            wake(self.started)

        old = await store.stand_by(self._owner, standing_by, self._patience)
        state.note_checkpoint(old)
        self._unsaved = self._unsaved if old else None  # A new checkpoint reuses the epochs.
        new = self._with_unsaved(old) if old else await definition.first_checkpoint(session)
        # The checkpoint of another stream's projection of this name is left as it is.
        self._check_stream(new, session.stream.origin.same_name, "another stream than")
        # This also keeps a process that reaches its database, but not NATS, from holding the lease.
        stream = await session.look_again(session.deadline())
        if old is None and (definition.clears_first or not store.durable):
            new = new._replace(state="clearing")
        new = await note_stores(definition, session, new)
        self._taking = old, new._replace(epoch=new.epoch + 1, owner=self._owner)
        new = await store.swap(*self._taking)
        self._taking = self._unsaved = None
        if old and old.owner not in ("", self._owner):
            logger.warning("projection %s takes over from silent worker %s", state.name, old.owner)
        elif store.durable:
            logger.info("projection %s is worked by %s", state.name, self._owner)
        if new.late_stores:
            logger.warning("%s", describe_late(state.name, new.late_stores))
        resumes = definition.concurrency > 1 or store.idempotent
        return Lease(store, new, self._announce, resumes=resumes), stream

    async def _work(self, lease: Lease, stream: Stream) -> None:
        """Pass commits from the source to the dispatcher, which writes to the sink."""
        definition, state, session = self._definition, self.state, self.state.session
        await clear_if_due(definition, state, lease)
        stored = lease.stored
        self._check_stream(stored, session.stream.origin.owns, "an earlier stream named")
        await state.store.begin_term(stored)
        timed = await definition.on_term(state, lease)
        source = CommitSource(state, stored, definition.allow_gaps, stream.mirrors_part)
        schedule = Schedule(definition.rules(session, state.store), stored)
        recorder = Recorder(definition, state, self._run, lease, schedule, timed)
        self._run.parked_errors.clear()
        self._dispatcher = Dispatcher(recorder, source)
        try:
            await self._dispatcher.run()
        finally:
            self._dispatcher = None
            if definition.concurrency > 1:
                last = recorder.changes() if schedule.failing else recorder.progress()
                self._unsaved = stored.epoch, last
            await source.tail.close()

    def _with_unsaved(self, stored: StoredCheckpoint) -> StoredCheckpoint:
        if self._unsaved and (stored.owner, stored.epoch) == (self._owner, self._unsaved[0]):
            return stored._replace(**self._unsaved[1])
        return stored

    def _check_stream(
        self, stored: StoredCheckpoint, fits: Callable[[Position], bool], otherwise: str
    ) -> None:
        if not fits(Position.parse(stored.position)):
            raise Replaced(
                f"the checkpoint of projection {self.state.name} is from {otherwise} "
                f"{self.state.session.stream.name}; reset or rename it"
            )

    def _announce(self, stored: StoredCheckpoint) -> None:
        before = self.state.shown
        self._waiters.note_write(stored)
        if self.state.store.durable and self.state.shown != before:
            live.announce(self.state)

    async def _hand_over(self, changes: dict[str, Any]) -> None:
        """A write that was cancelled can land even after this has read the checkpoint."""
        store = self.state.store
        while True:
            stored = await store.load()
            if stored and stored.owner == self._owner:
                new = self._with_unsaved(stored)
            elif self._taking and stored == self._taking[0]:
                new = self._taking[1]
            else:
                return
            with suppress(Deposed):
                return self._announce(await store.swap(stored, new._replace(**changes)))
