"""One run of a projection: stand by, take the lease, work, and begin again when it is lost."""

import asyncio
import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Generic

from natsoc._errors import HistoryLost, InvalidInput, NatsocError, Unavailable, Unsupported
from natsoc._format.buckets import StoredCheckpoint, describe_error
from natsoc._format.tokens import Position
from natsoc._leases.lease import Deposed, Lease
from natsoc._log.session import Replaced, Stream
from natsoc._projections import live
from natsoc._projections.definition import Definition
from natsoc._projections.dispatcher import Dispatcher, Stopped
from natsoc._projections.sink import T
from natsoc._projections.source import CommitSource
from natsoc._projections.state import ProjectionState
from natsoc._projections.waiting import Waiters
from natsoc._tasks import clean_up, is_cancelled, run_in_own_task, wake
from natsoc._telemetry import logger
from natsoc._time import AFTER_OUTAGE, Deadline

_DEPOSED = "projection %s was taken over or reset"
_inside: ContextVar[object] = ContextVar("natsoc worker", default=None)


class Worker(Generic[T]):
    def __init__(self, definition: Definition[T], state: ProjectionState, waiters: Waiters) -> None:
        self.state = state
        self._run = state.run
        self.started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._definition = definition
        self._waiters = waiters
        self._owner = os.urandom(8).hex()
        self._term_task: asyncio.Task[None] | None = None
        """A term is standing by, and then working for as long as the lease is held."""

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

    async def run(self) -> None:
        _inside.set(self)
        unsubscribe = await live.answer_surveys(self.state, self._owner)
        last_write: dict[str, Any] = {"owner": ""}
        try:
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
            if unsubscribe:
                await clean_up(unsubscribe())

    async def _run_terms(self) -> None:
        state, starting, failures = self.state, self.state.session.deadline(), 0
        while not self._run.stopping:
            try:
                await run_in_own_task(self._term(failures, starting))
            except (Deposed, asyncio.CancelledError):
                if is_cancelled():
                    raise
                failures, self._run.failure = 0, None
            except (Stopped, HistoryLost, InvalidInput, Unsupported):
                raise
            except Exception as error:
                if state.session.closed or (not self.started.done() and starting.passed):
                    if isinstance(error, NatsocError):
                        raise
                    cause = (isinstance(error, TimeoutError) and self._run.failure) or error
                    raise Unavailable(
                        f"projection {state.name} cannot reach its checkpoint: {cause!r}"
                    ) from cause
                failures, self._run.failure = failures + 1 if self._run.failure else 1, error
                logger.warning("projection %s will try again: %r", state.name, error)

    async def _term(self, failures: int, starting: Deadline) -> None:
        state, patience = self.state, None if self.started.done() else starting.remaining
        async with state.step_lock:  # A reset in this process is over first, however long it takes.
            self._term_task = term = asyncio.current_task()
        if self._run.stopping:
            return
        async with asyncio.timeout(patience) as startup:
            if failures:
                await AFTER_OUTAGE.pause(failures)
            lease, stream = await self._take_lease(startup)

        async def step_down() -> None:
            async with state.step_lock:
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

    async def _take_lease(self, startup: asyncio.Timeout) -> tuple[Lease, Stream]:
        state, store, session = self.state, self.state.store, self.state.session

        def standing_by(stored: StoredCheckpoint) -> None:
            if self._run.stopping:  # A `stop` from the handler's own task interrupts no term.
                raise Deposed
            state.check_connected()
            state.note_checkpoint(stored)
            self._check_stream(stored, session.stream.origin.same_name, "another stream than")
            self._run.failure = None
            startup.reschedule(None)
            wake(self.started)

        old = await store.stand_by(self._owner, standing_by)
        state.note_checkpoint(old)
        new = old or await self._definition.first_checkpoint(session)
        # The checkpoint of another stream's projection of this name is left as it is.
        self._check_stream(new, session.stream.origin.same_name, "another stream than")
        # This also keeps a process that reaches its database, but not NATS, from holding the lease.
        stream = await session.describe(session.deadline())
        if old is None and not store.durable:
            new = new._replace(state="clearing")
        new = await store.swap(old, new._replace(epoch=new.epoch + 1, owner=self._owner))
        if old and old.owner not in ("", self._owner):
            logger.warning("projection %s takes over from silent worker %s", state.name, old.owner)
        elif store.durable:
            logger.info("projection %s is worked by %s", state.name, self._owner)
        return Lease(store, new, self._announce), stream

    async def _work(self, lease: Lease, stream: Stream) -> None:
        """Pass commits from the source to the dispatcher, which writes to the sink."""
        definition, state, session = self._definition, self.state, self.state.session
        if lease.stored.state == "clearing":
            async with state.step_lock, state.store.step(lease) as (target, changes):
                await definition.run_clear(target)
                changes["state"] = ""
        self._check_stream(lease.stored, session.stream.origin.owns, "an earlier stream named")
        source = CommitSource(state, lease.stored, definition.allow_gaps, stream.mirrors_part)
        dispatcher = Dispatcher(definition, state, self._run, lease, source.tail)
        try:
            while not self._run.stopping:
                await dispatcher.dispatch(await source.next())
                await source.check()
                if not self._run.stopping:
                    self._run.failure = None
                    if lease.stored.state:
                        await lease.write(state="", error="")
                dispatcher.report_lag(source.tail.head)
        finally:
            await source.tail.close()

    def _check_stream(
        self, stored: StoredCheckpoint, fits: Callable[[Position], bool], otherwise: str
    ) -> None:
        if not fits(Position.parse(stored.position)):
            raise Replaced(
                f"the checkpoint of projection {self.state.name} is from {otherwise} "
                f"{self.state.session.stream.name}; reset or rename it"
            )

    def _announce(self, stored: StoredCheckpoint) -> None:
        before = self.state.checkpoint
        self._waiters.note_write(stored)
        if self.state.store.durable and (before is None or stored.position != before.position):
            live.announce(self.state)

    async def _hand_over(self, changes: dict[str, Any]) -> None:
        stored = await self.state.store.load()
        if stored and stored.owner == self._owner:
            stored = await self.state.store.swap(stored, stored._replace(**changes))
            self._waiters.note_write(stored)
