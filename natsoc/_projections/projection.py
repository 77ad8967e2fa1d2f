"""The projection's public face."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, overload

import anyio
from anyio.abc import TaskStatus

from natsoc._checks import check_seconds
from natsoc._domain.event import Recorded
from natsoc._domain.store import EventStore, check_store
from natsoc._errors import Behind, HistoryLost, InvalidInput, NatsocError, Unavailable
from natsoc._format.checkpoints import StoredCheckpoint
from natsoc._format.subjects import check_name
from natsoc._format.tokens import Position
from natsoc._leases.lease import Lease
from natsoc._log.log import Log
from natsoc._projections.definition import Definition, OnError, Start, TimedJobs
from natsoc._projections.parked import Parked, list_parked, skip_parked
from natsoc._projections.sink import Checkpoint, MemoryStore, T
from natsoc._projections.state import ProjectionState, Run, State
from natsoc._projections.waiting import Waiters
from natsoc._projections.worker import Worker
from natsoc._tasks import background_task, run_in_own_task, wake
from natsoc._time import Deadline

_RETRY_AFTER = 1.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Status:
    state: State
    """Of this process's run: stopped, standby, working, failing or lost."""
    position: Position | None
    """The checkpoint, or `None` if the projection has never started."""
    head: Position
    lag: int
    """How many sequences the checkpoint is behind the head."""
    error: Exception | None
    """What the projection is failing on, here or in the process that works it."""
    parked: int = 0
    """How many events are parked."""


class Projection(Generic[T]):
    """Feeds the events of `stores`, in stream order, to `await handle(event, target)`.

    The checkpoint decides `target` and the guarantee. `None`: in memory, rebuilt at each run.
    `KvCheckpoint()`: at least once. `SqlCheckpoint(engine)`: exactly once, with a connection.
    `LogCheckpoint(log)`: exactly once, with a unit of work.

    Up to `concurrency` aggregates are handled at once, each in its own order. With `batch_size`
    the handler gets a list of up to so many events. An event that has failed `park_after` times is
    parked, with its aggregate's later ones, while all others go on.
    """

    _decodes = True

    @overload
    def __init__(
        self: "Projection[None]",
        name: str,
        stores: Sequence[EventStore[Any]],
        handle: Callable[[Recorded[Any], None], Awaitable[object]],
        *,
        checkpoint: None = None,
        start: Start = "beginning",
        on_error: OnError | None = None,
        clear: Callable[[None], Awaitable[object]] | None = None,
        allow_gaps: bool = False,
        concurrency: int = 1,
        batch_size: None = None,
        park_after: int | None = None,
    ) -> None: ...

    @overload
    def __init__(
        self,
        name: str,
        stores: Sequence[EventStore[Any]],
        handle: Callable[[Recorded[Any], T], Awaitable[object]],
        *,
        checkpoint: Checkpoint[T],
        start: Start = "beginning",
        on_error: OnError | None = None,
        clear: Callable[[T], Awaitable[object]] | None = None,
        allow_gaps: bool = False,
        concurrency: int = 1,
        batch_size: None = None,
        park_after: int | None = None,
    ) -> None: ...

    @overload
    def __init__(
        self: "Projection[None]",
        name: str,
        stores: Sequence[EventStore[Any]],
        handle: Callable[[list[Recorded[Any]], None], Awaitable[object]],
        *,
        checkpoint: None = None,
        start: Start = "beginning",
        on_error: OnError | None = None,
        clear: Callable[[None], Awaitable[object]] | None = None,
        allow_gaps: bool = False,
        concurrency: int = 1,
        batch_size: int,
        park_after: int | None = None,
    ) -> None: ...

    @overload
    def __init__(
        self,
        name: str,
        stores: Sequence[EventStore[Any]],
        handle: Callable[[list[Recorded[Any]], T], Awaitable[object]],
        *,
        checkpoint: Checkpoint[T],
        start: Start = "beginning",
        on_error: OnError | None = None,
        clear: Callable[[T], Awaitable[object]] | None = None,
        allow_gaps: bool = False,
        concurrency: int = 1,
        batch_size: int,
        park_after: int | None = None,
    ) -> None: ...

    def __init__(
        self,
        name: str,
        stores: Sequence[EventStore[Any]],
        handle: Callable[[Any, Any], Awaitable[object]],
        *,
        checkpoint: Checkpoint[Any] | None = None,
        start: Start = "beginning",
        on_error: OnError | None = None,
        clear: Callable[[Any], Awaitable[object]] | None = None,
        allow_gaps: bool = False,
        concurrency: int = 1,
        batch_size: int | None = None,
        park_after: int | None = None,
    ) -> None:
        name = check_name("projection", name)
        codecs = [check_store(s)._codec for s in stores] if isinstance(stores, Sequence) else []
        if not codecs or any(store.log is not stores[0].log for store in stores):
            raise InvalidInput(f"projection {name} needs a list of one or more stores on one log")
        if not isinstance(checkpoint, Checkpoint | None):
            raise InvalidInput(
                "checkpoint must be None, KvCheckpoint(), SqlCheckpoint(engine) or "
                "LogCheckpoint(log)"
            )
        self._log = stores[0].log
        self._definition = Definition(
            name=name,
            codecs={codec.store: codec for codec in codecs},
            handle=handle,
            start=start,
            on_error=on_error,
            clear=clear,
            allow_gaps=allow_gaps,
            concurrency=concurrency,
            batch_size=batch_size,
            park_after=park_after,
            decodes=self._decodes,
            on_term=self._begin_term,
        )
        if checkpoint:
            has_clear = clear is not None
            checkpoint._check(concurrency=concurrency, batch_size=batch_size, has_clear=has_clear)
        self._checkpoint = checkpoint
        self._bound: tuple[ProjectionState, Waiters] | None = None
        self._worker: Worker[T] | None = None

    @property
    def name(self) -> str:
        return self._definition.name

    @property
    def log(self) -> Log:
        return self._log

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        """Work, or stand by, until stopped or cancelled. `task_group.start` returns at either."""
        if self._worker:
            raise InvalidInput(f"projection {self.name} is already running; run each object once")
        state, waiters = self._bind()
        if isinstance(state.store, MemoryStore):
            state.store.stored = None
            waiters.note_write(None)
        state.run = run = Run()
        self._worker = worker = Worker(self._definition, state, waiters)
        state.note_fatal(None)
        try:
            async with background_task(worker.run()) as task:
                try:
                    await asyncio.wait([task, worker.started], return_when=asyncio.FIRST_COMPLETED)
                    if worker.started.done() or task.exception() is None:
                        task_status.started()
                    await asyncio.wait([task])
                finally:
                    run.stopping = True  # in case the handler hides its cancellation
            task.result()
        except Exception as error:
            state.note_fatal(worker.exposure.safe(error))
            raise
        finally:
            try:
                await waiters.finish_reading()
            finally:
                self._worker, state.run = None, Run()
                wake(worker.ended)

    async def wait(self, position: Position | None, timeout: float | None = None) -> None:
        """Return once the read model shows `position`; else raise `Behind`.

        `timeout` defaults to the log's; 0 looks once. This works also where it is not running.
        With no `position` it returns at once.
        """
        if position is None:
            return
        state, waiters = self._bind()
        sequence = state.session.stream.check_position(position)
        timeout = state.session.timeout if timeout is None else timeout
        outcome = await waiters.wait(sequence, check_seconds("timeout", timeout, zero=True))
        if outcome is True:
            return
        cause: Exception | None
        where = f"is at sequence {max(state.shown, 0)} and has not reached {sequence}"
        if isinstance(outcome, NatsocError):
            where, cause = "has a checkpoint that its stream does not confirm", outcome
        elif state.shown >= 0 and (cause := state.parked_error(sequence)) is not None:
            where += ", as an event up to there is parked"
        elif (cause := state.error(state.checkpoint)) is None:
            cause = waiters.read_error
        raise Behind(
            f"projection {self.name} {where}{'' if cause is None else f' ({cause!r})'}; retry, or "
            "accept stale data",
            retry_after=_RETRY_AFTER,
        ) from cause

    async def caught_up(self, timeout: float | None = None) -> None:
        """Wait for all that the log holds now.

        With no `timeout`, this raises `Behind` only when the checkpoint stands still for the log's.
        """
        head, (state, _) = await self._log.head(), self._bind()
        while True:
            before = state.shown
            try:
                return await self.wait(head, timeout)
            except Behind:
                if timeout is not None or state.shown == before:
                    raise

    async def status(self) -> Status:
        """Raises `Unavailable` if NATS or the checkpoint cannot be read.

        A failure in another process comes as a `NatsocError` with its text.
        """
        state, _ = self._bind()
        deadline, head = state.session.deadline(), await self._log.head()
        stored = await self._read_checkpoint(deadline)
        position, failure = Position.parse(stored.position) if stored else None, state.error(stored)
        idle: State = "lost" if isinstance(failure, HistoryLost) else "stopped"
        return Status(
            state=self._worker.state.run.state if self._worker else idle,
            position=position,
            head=head,
            lag=max(0, head.sequence - (position.sequence if position else 0)),
            error=failure,
            parked=stored.parked_count if stored else 0,
        )

    async def parked(self) -> list[Parked]:
        """One for each aggregate that has parked events, in stream order."""
        session = self._bind()[0].session
        return list_parked(session, await self._read_checkpoint(session.deadline()))

    async def skip(self, position: Position) -> None:
        """Have the worker drop the event at `position` for good, if it is still parked.

        It returns when that is done, or from a handler at once. `Unavailable` means that no worker
        has done it in time, though a busy one still may.
        """
        if position is None:
            raise InvalidInput("skip takes the position of a parked event, not None")
        session = self._bind()[0].session
        sequence = session.stream.check_position(position)

        async def is_parked() -> bool:
            stored = await self._read_checkpoint(session.deadline())
            return stored is not None and stored.is_parked(sequence)

        def drop_here(sequence: int) -> bool:
            return self._worker is not None and self._worker.drop(sequence)

        # The checkpoint may not be written until the handler that calls this has returned.
        if not (self._worker and self._worker.is_calling and drop_here(sequence)):
            await skip_parked(session, self._definition.name, sequence, is_parked, drop_here)

    async def stop(self) -> None:
        """Finish the events in hand, hand over to any standby, and let `run` return.

        It returns when `run` has. From a handler, or a task started there, it returns at once.
        """
        if self._worker is None:
            await asyncio.sleep(0)  # A task that was just created for `run` begins.
        if worker := self._worker:
            worker.state.session.deadline()  # which refuses a call from another event loop
            worker.state.run.stopping = True
            if not worker.is_calling:
                async with worker.state.step_lock.alone():
                    worker.interrupt()
                await asyncio.shield(worker.ended)

    async def reset(self) -> None:
        """Run `clear` and move the checkpoint back to `start`; whoever works it then rebuilds."""
        state, waiters = self._bind()
        if state.store.durable and not state.store.idempotent and self._definition.clear is None:
            raise InvalidInput(f"projection {self.name} is durable, so reset needs its clear=")
        if self._worker and self._worker.is_calling:
            raise InvalidInput("a projection cannot be reset by its own handler")

        from_clear: list[Exception] = []
        clear = partial(self._definition.run_clear, failures=from_clear)
        async with state.step_lock.alone():
            if self._worker:
                self._worker.interrupt()
            first = await self._definition.first_checkpoint(state.session)
            try:
                resetting = state.store.reset(self.name, first, clear, waiters.note_write)
                await run_in_own_task(resetting)
            except Exception as error:
                if error in from_clear or isinstance(error, NatsocError):
                    raise
                raise Unavailable(
                    f"projection {self.name} cannot reach its checkpoint: {error!r}; reset it again"
                ) from error
            state.note_fatal(None)

    async def _begin_term(self, state: ProjectionState, lease: Lease) -> TimedJobs | None:
        """For a subclass that remembers something from one event to the next."""
        return None

    async def _read_checkpoint(self, deadline: Deadline) -> StoredCheckpoint | None:
        try:
            return await self._bind()[1].read(deadline.remaining)
        except NatsocError:
            raise
        except Exception as error:
            raise Unavailable(
                f"projection {self.name} cannot read its checkpoint: {error!r}"
            ) from error

    def _bind(self) -> tuple[ProjectionState, Waiters]:
        session, checkpoint = self._log._connected(), self._checkpoint
        session.deadline()  # which refuses a call from another event loop
        if self._bound is None or self._bound[0].session is not session:
            name = self._definition.name
            store = checkpoint._open(session, name) if checkpoint else MemoryStore()
            state = ProjectionState(name, session, store)
            self._bound = state, Waiters(state)
        return self._bound
