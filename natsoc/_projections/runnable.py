"""What projections and timers have in common: they run, are waited for, and are reset."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskStatus

from natsoc._checks import check_seconds
from natsoc._errors import Behind, HistoryLost, InvalidInput, NatsocError, Unavailable
from natsoc._format.checkpoints import StoredCheckpoint, describe_error
from natsoc._format.tokens import Position
from natsoc._leases.lease import Deposed
from natsoc._log.log import Log
from natsoc._projections import live
from natsoc._projections.definition import Definition
from natsoc._projections.handlers import Handler
from natsoc._projections.health import Health, State
from natsoc._projections.orders import Actions
from natsoc._projections.relocation import is_in_place, relocated
from natsoc._projections.runner import OnLoss, Runner
from natsoc._projections.sink import Checkpoint, MemoryStore
from natsoc._projections.state import ProjectionState
from natsoc._projections.stores import refusal
from natsoc._projections.term import Term
from natsoc._projections.waiting import Goal, Waiters
from natsoc._tasks import background_task, run_in_own_task, wake
from natsoc._time import Deadline

_RETRY_AFTER = 1.0
_RELOCATIONS = 3
"""How often `relocate` tries. A worker that finds the checkpoint lost writes it, too."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Status:
    """How far a projection or a timer has got, and whether it is failing."""

    state: State
    """The state of the run in this process: stopped, standby, working, failing or lost."""
    position: Position | None
    """The checkpoint's position, or `None` if the projection has never started."""
    head: Position
    """The end of the log."""
    lag: int
    """How many sequences the checkpoint is behind the head."""
    error: Exception | None
    """What the projection is failing on, here or in the process that works it."""
    parked: int = 0
    """How many events are parked."""


class Runnable(ABC):
    """What a `Projection` and a `Timer` have in common. `running` takes any of them."""

    def __init__(
        self, _log: Log, _definition: Definition[Any], _checkpoint: Checkpoint[Any] | None, /
    ) -> None:
        self._log = _log
        self._definition = _definition
        self._checkpoint = _checkpoint
        self._memory = MemoryStore()
        self._bound: tuple[ProjectionState, Waiters] | None = None
        self._runner: Runner | None = None
        self._ended_by: Exception | None = None
        """The error that ended the last run, in a form that is safe to log."""

    @property
    def name(self) -> str:
        """The name that it was given."""
        return self._definition.name

    @property
    def log(self) -> Log:
        """The log whose events it reads."""
        return self._log

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        """Handle events until stopped or cancelled, and stand by while another process does so.

        `await task_group.start(projection.run)` returns once it works or stands by. A service uses
        `natsoc.running` instead, which also looks after a run that fails.
        """
        await self._run(task_status.started, on_loss=None)

    async def wait(self, position: Position | None, timeout: float | None = None) -> None:
        """Return once the read model shows `position`, or raise `Behind` after `timeout` seconds.

        `timeout` defaults to the log's, and with 0 the checkpoint is looked at once. The projection
        may be running in another process. If `position` is `None`, this returns at once.
        """
        if position is not None:
            session = self._bind()[0].session
            await self._wait(Goal(session.stream.check_position(position)), timeout)

    async def caught_up(self, timeout: float | None = None) -> None:
        """Wait until all that the log holds now is handled, and any refresh after new code is over.

        It raises `Behind` after `timeout` seconds. With no `timeout` it waits for as long as there
        is progress, and raises only if the checkpoint stands still for the log's timeout.
        """
        head = await self._log.head()
        state, _ = self._bind()
        while True:
            before = _progress(state)
            try:
                return await self._wait(Goal(head.sequence, is_fresh=True), timeout)
            except Behind:
                if timeout is not None or _progress(state) == before:
                    raise

    async def status(self) -> Status:
        """Return how far the projection has got, and whether it is failing.

        If it is failing in another process, `error` is a `NatsocError` with the text of that
        failure. Raises `Unavailable` if NATS or the checkpoint cannot be read.
        """
        state, _ = self._bind()
        deadline = state.session.deadline()
        head = await self._log.head()
        stored = await self._read_checkpoint(deadline)
        failure = state.error(stored)
        idle: State = "lost" if isinstance(failure, HistoryLost) else "stopped"
        return Status(
            state=self._runner.health.state if self._runner else idle,
            position=Position.parse(stored.position) if stored else None,
            head=head,
            lag=max(0, head.sequence - (stored.sequence if stored else 0)),
            error=failure,
            parked=stored.parked_count if stored else 0,
        )

    async def stop(self) -> None:
        """Finish the events in hand, hand over to any standby, and let `run` return.

        It returns when `run` has returned. Called from a handler, or from a task that a handler
        started, it returns at once.
        """
        if self._runner is None:
            await asyncio.sleep(0)  # A task that was just created for `run` begins.
        runner = self._runner
        if runner is None:
            return
        runner.state.session.deadline()  # which refuses a call from another event loop
        runner.ask_to_stop()
        if not runner.is_calling:
            async with runner.state.step_lock.alone():
                runner.interrupt()
            await asyncio.shield(runner.ended)

    async def reset(self) -> None:
        """Run `clear`, and move the checkpoint back to `start`.

        Whichever process runs the projection then builds the read model again.
        """
        state, waiters = self._bind()
        store = state.store
        if store.durable and not store.idempotent and self._definition.clear is None:
            raise InvalidInput(f"projection {self.name} is durable, so reset needs its clear=")
        if self._runner and self._runner.is_calling:
            raise InvalidInput("a projection cannot be reset by its own handler")
        if self._definition.start == "now":
            await store.check_reset_to_now()

        from_clear: list[Exception] = []
        clear = partial(self._definition.run_clear, failures=from_clear)
        async with state.step_lock.alone():
            if self._runner:
                self._runner.interrupt()
            first = await self._definition.first_checkpoint(state.session)
            try:
                await run_in_own_task(store.reset(self.name, first, clear, waiters.note_write))
            except Exception as error:
                if error in from_clear or isinstance(error, NatsocError):
                    raise
                raise Unavailable(
                    f"projection {self.name} cannot reach its checkpoint: {error!r}; reset it again"
                ) from error
            state.note_fatal(None)
        if store.durable:
            live.announce(state, "free")

    async def relocate(self) -> None:
        """Move the checkpoint to a copy of its stream that `natsoc export` and `import` have made.

        The projection then goes on after the last event that it handled, and repeats none. If the
        copy lacks that event, this raises `HistoryLost` and changes nothing. A checkpoint that
        already belongs to this stream is left as it is.
        """
        state, _ = self._bind()
        session = state.session
        if self._runner and self._runner.is_calling:
            raise InvalidInput("a projection cannot be relocated by its own handler")
        for _ in range(_RELOCATIONS):
            old = await self._read_checkpoint(session.deadline())
            if old is None:
                raise InvalidInput(
                    f"projection {self.name} has no checkpoint to relocate, and would handle every "
                    "event; give it the bucket or the table that it had"
                )
            if refused := refusal(self._definition, old):
                raise refused
            new = old
            if not await is_in_place(session, old):
                new = await relocated(self._definition, session, old)
            elif old.state == "lost":  # at a gap, which no move cures
                raise HistoryLost(old.error_text)
            new = await state.store.relocated(new)
            if new is old or await self._replace_checkpoint(old, new):
                return
        raise Unavailable(
            f"the checkpoint of projection {self.name} keeps changing; stop its workers on the old "
            "stream, and relocate it again"
        )

    async def _replace_checkpoint(self, old: StoredCheckpoint, new: StoredCheckpoint) -> bool:
        """Store `new` under a new epoch, which deposes any worker.

        Returns `False` if the stored checkpoint is no longer `old`.
        """
        state, waiters = self._bind()
        new = new._replace(epoch=old.epoch + 1, owner="")
        if new.is_lost:
            new = new._replace(state="", error="")
        async with state.step_lock.alone():
            if self._runner:
                self._runner.interrupt()
            try:
                waiters.note_write(await run_in_own_task(state.store.swap(old, new)))
            except Deposed:
                return False
            state.note_fatal(None)
        if state.store.durable:
            live.announce(state, "free")
        elif self._runner:
            self._runner.look_at_checkpoint()
        return True

    @abstractmethod
    async def _begin_term(self, term: Term) -> Handler[Any]:
        """Make the handler for a term. It is called each time this process has taken the lease."""

    async def _check_and_begin(self, term: Term) -> Handler[Any]:
        """Check `per_tenant` first: with the wrong setting, a store's events would be passed by."""
        for codec in self._definition.codecs.values():
            await codec.tenancy.check(term.session, term.session.deadline())
        return await self._begin_term(term)

    async def _run(self, on_start: Callable[[], None], on_loss: OnLoss | None) -> None:
        if self._runner:
            raise InvalidInput(f"projection {self.name} is already running; run each object once")
        state, waiters = self._bind()
        if not state.store.durable and self._begins_afresh(state):
            self._memory.stored = None
            waiters.note_write(None)
        actions: Actions = {"reset": self.reset, "relocate": self.relocate}
        runner = Runner(state, waiters, self._check_and_begin, actions, on_loss)
        self._runner = runner
        state.health = runner.health
        state.note_fatal(None)
        state.coming_digest = self._definition.digest()
        try:
            async with background_task(runner.run()) as task:
                try:
                    await asyncio.wait([task, runner.started], return_when=asyncio.FIRST_COMPLETED)
                    if runner.started.done() or task.exception() is None:
                        on_start()
                    await asyncio.wait([task])
                finally:
                    runner.ask_to_stop()  # in case the handler hides its cancellation
            task.result()
        except Exception as error:
            self._ended_by = runner.exposure.safe(error)
            state.note_fatal(self._ended_by)
            raise
        finally:
            try:
                await waiters.finish_reading()
            finally:
                self._runner = None
                state.health = Health()
                state.coming_digest = ""
                wake(runner.ended)

    def _begins_afresh(self, state: ProjectionState) -> bool:
        """Whether a run with its checkpoint in memory forgets how far earlier runs have got.

        Without `clear` it goes on from there, since the model still has what those runs gave it.
        """
        stored = self._memory.stored
        if stored is None or self._definition.clear:
            return True
        return not state.session.stream.origin.owns(Position.parse(stored.position))

    async def _wait(self, goal: Goal, timeout: float | None) -> None:
        state, waiters = self._bind()
        timeout = state.session.connection.timeout if timeout is None else timeout
        outcome = await waiters.wait(goal, check_seconds("timeout", timeout, zero=True))
        if outcome is True:
            return
        cause: Exception | None
        parked_error = state.parked_error(goal.sequence) if state.shown >= 0 else None
        where = f"is at sequence {max(state.shown, 0)} and has not reached {goal.sequence}"
        if isinstance(outcome, NatsocError):
            where = "has a checkpoint that its stream does not confirm"
            cause = outcome
        elif parked_error is not None:
            where += ", as an event up to there is parked"
            cause = parked_error
        else:
            cause = state.error(state.checkpoint)
            if cause is None:
                cause = waiters.read_error
        if outcome is False and goal.sequence <= state.shown and not state.is_fresh:
            where = "has yet to refresh some aggregates, since its code has changed"
        why = "" if cause is None else f" ({describe_error(cause)})"
        raise Behind(
            f"projection {self.name} {where}{why}; retry, or accept stale data",
            retry_after=_RETRY_AFTER,
        ) from cause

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
        """The state and the waiters for the log's present connection. A new one gets new ones."""
        session = self._log._connected()
        session.deadline()  # which refuses a call from another event loop
        if self._bound is None or self._bound[0].session is not session:
            checkpoint = self._checkpoint
            store = checkpoint._open(session, self._definition.name) if checkpoint else self._memory
            state = ProjectionState(self._definition, session, store)
            self._bound = state, Waiters(state)
        return self._bound


def _progress(state: ProjectionState) -> object:
    """A value that changes whenever the projection gets any further."""
    stored = state.checkpoint
    if stored is None:
        return state.shown, (), None
    return state.shown, stored.behind, stored.stale_from
