"""The two ways to work a schedule: in stream order, or by aggregate.

The schedule decides which job comes next. A strategy decides when the checkpoint is written: at the
end of each job, or beside many jobs that run at once.
"""

import asyncio
from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import Any, ClassVar

from natsoc._projections.health import Outage
from natsoc._projections.jobs import Job
from natsoc._projections.recorder import Recorder

_QUEUED_PER_SLOT = 8


class Strategy(ABC):
    """How one term's jobs and its writes of the checkpoint fit together."""

    survives_lost_acks: ClassVar[bool]
    """Whether a term goes on after a write of its checkpoint has landed without an answer."""
    slot: AbstractAsyncContextManager[object]
    """Held from before a job's step until the schedule knows how it ended."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._schedule = recorder.schedule

    @property
    @abstractmethod
    def has_room(self) -> bool:
        """Whether more commits should be read into the schedule."""

    @property
    @abstractmethod
    def may_start(self) -> bool:
        """Whether new jobs may start."""

    @abstractmethod
    def step(self, job: Job) -> AbstractAsyncContextManager[Any]:
        """The block in which the handler runs. It gives the handler's second argument."""

    @abstractmethod
    def save_soon(self) -> None:
        """Have the schedule's progress stored, unless a step is going to."""

    @abstractmethod
    def note_done(self) -> None:
        """Called when a step has succeeded."""

    @abstractmethod
    async def save_failure(self) -> bool:
        """Have a failure stored. Returns whether the checkpoint's store seems to be in order."""

    @abstractmethod
    def last_changes(self) -> dict[str, Any]:
        """What the next write of the checkpoint should store, now that the term has ended."""


class InOrder(Strategy):
    """One job at a time, of whole commits.

    Each job's step ends by writing the checkpoint. In SQL, it does so in the handler's own
    transaction.
    """

    survives_lost_acks = False

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.slot = asyncio.Lock()

    @property
    def has_room(self) -> bool:
        return self._schedule.is_idle  # It holds one page at a time.

    @property
    def may_start(self) -> bool:
        return True  # A step makes sure of the lease by itself.

    def step(self, job: Job) -> AbstractAsyncContextManager[Any]:
        recorder = self._recorder
        return recorder.state.store.step(recorder.lease, partial(recorder.changes, job))

    def save_soon(self) -> None:
        if not self._schedule.running:
            self._recorder.wanted.set()

    def note_done(self) -> None:
        self._recorder.health.clear(Outage.CHECKPOINT)

    async def save_failure(self) -> bool:
        return await self._recorder.try_to_save()

    def last_changes(self) -> dict[str, Any]:
        if self._recorder.state.store.durable:  # The store may have a write that got no answer.
            return {"attempts": self._schedule.attempts()}
        self._schedule.finish_passed()  # The next run goes on with the same model.
        return self._recorder.progress()


class ByAggregate(Strategy):
    """Many jobs at once, of one event each. The checkpoint is written beside them."""

    survives_lost_acks = True
    slot = nullcontext()

    @property
    def has_room(self) -> bool:
        # Behind a long queue, new events would only wait. They are cheaper to read in bulk.
        schedule = self._schedule
        return (
            not schedule.is_full and schedule.ready < _QUEUED_PER_SLOT * schedule.rules.concurrency
        )

    @property
    def may_start(self) -> bool:
        return not self._recorder.lease.overdue  # The next write shows whether it is still held.

    def step(self, job: Job) -> AbstractAsyncContextManager[Any]:
        return self.slot

    def save_soon(self) -> None:
        self._recorder.wanted.set()

    def note_done(self) -> None:
        return

    async def save_failure(self) -> bool:
        self.save_soon()
        return True

    def last_changes(self) -> dict[str, Any]:
        recorder = self._recorder
        return recorder.changes() if self._schedule.failing else recorder.progress()
