"""The projection's public face."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, overload

import anyio
from anyio.abc import TaskStatus

from natsoc._checks import check_seconds
from natsoc._domain.recorded import Recorded
from natsoc._domain.store import EventStore, check_store
from natsoc._errors import Behind, HistoryLost, InvalidInput, NatsocError, Unavailable
from natsoc._format.subjects import check_name
from natsoc._format.tokens import Position
from natsoc._log.log import Log
from natsoc._log.session import Session
from natsoc._projections.applier import OnError
from natsoc._projections.checkpoint import Checkpoint, Ledger, MemoryLedger, Row, T
from natsoc._projections.plan import Plan, Start
from natsoc._projections.reset import reset
from natsoc._projections.watch import Watch
from natsoc._projections.worker import State, Worker
from natsoc._tasks import background_task, run_in_own_task, wake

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


class Projection(Generic[T]):
    """Feeds the events of `stores`, in stream order, to `await handle(event, target)`.

    The checkpoint decides `target` and the guarantee. `None`: in memory, rebuilt at each run.
    `KvCheckpoint()`: at least once. `SqlCheckpoint(engine)`: exactly once, with a connection.
    """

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
    ) -> None: ...

    def __init__(
        self,
        name: str,
        stores: Sequence[EventStore[Any]],
        handle: Callable[[Recorded[Any], Any], Awaitable[object]],
        *,
        checkpoint: Checkpoint[Any] | None = None,
        start: Start = "beginning",
        on_error: OnError | None = None,
        clear: Callable[[Any], Awaitable[object]] | None = None,
        allow_gaps: bool = False,
    ) -> None:
        name = check_name("projection", name)
        codecs = (
            [check_store(store)._codec for store in stores] if isinstance(stores, Sequence) else []
        )
        if not codecs or any(store.log is not stores[0].log for store in stores):
            raise InvalidInput(f"projection {name} needs a list of one or more stores on one log")
        if not isinstance(checkpoint, Checkpoint | None):
            raise InvalidInput("checkpoint must be None, KvCheckpoint() or SqlCheckpoint(engine)")
        self._log = stores[0].log
        self._plan: Plan[T] = Plan(name, codecs, handle, start, on_error, clear, allow_gaps)
        self._checkpoint = checkpoint
        self._bound: _Bound | None = None
        self._worker: Worker[T] | None = None
        self._ended: asyncio.Future[None] | None = None

    @property
    def name(self) -> str:
        return self._plan.name

    @property
    def log(self) -> Log:
        return self._log

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        """Work, or stand by, until stopped or cancelled. `task_group.start` returns at either."""
        if self._worker:
            raise InvalidInput(f"projection {self.name} is already running; run each object once")
        bound = self._bind()
        if isinstance(bound.ledger, MemoryLedger):
            bound.ledger.row = None
            bound.watch.observe(None)
        worker = Worker(self._plan, bound.session, bound.ledger, bound.watch, bound.turn)
        self._worker = worker
        bound.watch.fail(None)
        self._ended = ended = asyncio.get_running_loop().create_future()
        try:
            async with background_task(worker.run()) as task:
                try:
                    await asyncio.wait([task, worker.started], return_when=asyncio.FIRST_COMPLETED)
                    if worker.started.done() or task.exception() is None:
                        task_status.started()
                    await asyncio.wait([task])
                finally:
                    worker.control.stopping = True  # in case the handler hides its cancellation
            task.result()
        except Exception as error:
            bound.watch.fail(error)
            raise
        finally:
            try:
                await bound.watch.settle()
            finally:
                self._worker = None
                wake(ended)

    async def wait(self, position: Position | None, timeout: float | None = None) -> None:
        """Return once the read model shows `position`; else raise `Behind`.

        `timeout` defaults to the log's; 0 looks once. This works also where it is not running.
        """
        if position is None:
            return
        bound = self._bind()
        stream, watch = bound.session.stream, bound.watch
        sequence = stream.check_position(position)
        seconds = (
            bound.session.timeout
            if timeout is None
            else check_seconds("timeout", timeout, zero=True)
        )
        if await watch.reaches(sequence, seconds):
            return
        if self._worker and self._worker.working and sequence <= watch.shown:
            return
        cause = self._error(watch, watch.row) or watch.error
        raise Behind(
            f"projection {self.name} is at sequence {max(watch.shown, 0)} and has not reached "
            f"{sequence}{f' ({cause!r})' if cause else ''}; retry, or accept stale data",
            retry_after=_RETRY_AFTER,
        ) from cause

    async def caught_up(self, timeout: float | None = None) -> None:
        """Wait for all that the log holds now.

        With no `timeout`, this raises `Behind` only when the checkpoint stands still for the log's.
        """
        head, watch = await self._log.head(), self._bind().watch
        while True:
            before = watch.shown
            try:
                return await self.wait(head, timeout)
            except Behind:
                if timeout is not None or watch.shown == before:
                    raise

    async def status(self) -> Status:
        bound = self._bind()
        deadline, head = bound.session.deadline(), await self._log.head()
        try:
            row = await bound.watch.read(deadline.remaining)
        except NatsocError:
            raise
        except Exception as error:
            raise Unavailable(
                f"projection {self.name} cannot read its checkpoint: {error!r}"
            ) from error
        position = Position.parse(row.position) if row else None
        failure = self._error(bound.watch, row)
        idle: State = "lost" if isinstance(failure, HistoryLost) else "stopped"
        return Status(
            state=self._worker.state if self._worker else idle,
            position=position,
            head=head,
            lag=max(0, head.sequence - (position.sequence if position else 0)),
            error=failure,
        )

    async def stop(self) -> None:
        """Finish the commit in hand, hand over to any standby, and let `run` return."""
        if self._worker is None:
            await asyncio.sleep(0)  # A task that was just created for `run` begins.
        worker, ended = self._worker, self._ended
        if worker and ended:
            worker.control.stopping = True
            if not worker.is_calling:
                async with worker.control.turn:
                    worker.interrupt()
                await asyncio.shield(ended)

    async def reset(self) -> None:
        """Run `clear` and move the checkpoint back to `start`; whoever works it then rebuilds."""
        bound = self._bind()
        if bound.ledger.durable and self._plan.clear is None:
            raise InvalidInput(f"projection {self.name} is durable, so reset needs its clear=")
        if self._worker and self._worker.is_calling:
            raise InvalidInput("a projection cannot be reset by its own handler")
        async with bound.turn:
            if self._worker:
                self._worker.interrupt()
            await run_in_own_task(reset(self._plan, bound.session, bound.ledger, bound.watch))
            bound.watch.fail(None)

    def _bind(self) -> "_Bound":
        session = self._log._connected()
        if self._bound is None or self._bound.session is not session:
            checkpoint = self._checkpoint
            ledger = checkpoint._ledger(session, self.name) if checkpoint else MemoryLedger()
            self._bound = _Bound(session, ledger, Watch(session, self.name, ledger), asyncio.Lock())
        return self._bound

    def _error(self, watch: Watch, row: Row | None) -> Exception | None:
        if local := watch.fatal or (self._worker.control.error if self._worker else None):
            return local
        if row and row.error:
            lost = row.state in ("lost", "replaced")
            return HistoryLost(row.error.partition(": ")[2]) if lost else NatsocError(row.error)
        return None


@dataclass(frozen=True, slots=True)
class _Bound:
    """A projection's part in one connection of its log."""

    session: Session
    ledger: Ledger[Any]
    watch: Watch
    turn: asyncio.Lock
