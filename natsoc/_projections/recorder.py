"""Writing what the schedule knows to the checkpoint, and showing it in this process."""

import asyncio
from contextlib import nullcontext
from dataclasses import dataclass, field
from time import time_ns
from typing import Any

from natsoc._format.checkpoints import Stuck, describe_error
from natsoc._format.record import Record
from natsoc._leases.lease import Deposed, Lease
from natsoc._projections.definition import Definition, TimedJobs
from natsoc._projections.jobs import Job
from natsoc._projections.schedule import Schedule
from natsoc._projections.sink import TargetLost
from natsoc._projections.state import ProjectionState, Run
from natsoc._telemetry import logger
from natsoc._time import AFTER_HANDLER_FAILURE

_PAUSE_SECONDS = 0.005
"""Between two writes of a checkpoint that lists unfinished events, which can be many."""
_IDEMPOTENT_PAUSE_SECONDS = 0.05
"""Between two writes while events are waiting, if a crash can repeat them at no cost."""


@dataclass(slots=True)
class Recorder:
    definition: Definition[Any]
    state: ProjectionState
    run: Run
    lease: Lease
    schedule: Schedule
    timed: TimedJobs | None
    wanted: asyncio.Event = field(default_factory=asyncio.Event)
    """Asks `keep_saving` for a write."""
    last_passed: Record | None = None
    """What `on_error` is shown for a write that fails outside a job."""
    read_failure: Exception | None = None
    _own_failure: tuple[Exception, Stuck] | None = None

    def progress(self, job: Job | None = None) -> dict[str, Any]:
        position, ahead, parked = self.schedule.progress(time_ns(), job)
        token = str(self.state.session.position(position.sequence))
        own = self.state.store.details()
        return {"position": token, "time": position.time, "ahead": ahead, "parked": parked, **own}

    def changes(self, job: Job | None = None) -> dict[str, Any]:
        """The checkpoint's fields as they are now, or will be if `job` succeeds."""
        if failure := self._oldest_failure(job):
            trouble = {"state": "failing", "error": describe_error(failure[0]), "stuck": failure[1]}
            return self.progress(job) | trouble
        return self.progress(job) | {"state": "", "error": "", "stuck": None}

    def show(self) -> None:
        """Bring this process's status up to date."""
        failure = self._oldest_failure(None) or self._own_failure
        self.run.failure, self.run.stuck = failure or (self.read_failure, None)

    def _oldest_failure(self, ending: Job | None) -> tuple[Exception, Stuck | None] | None:
        for lane, error in self.schedule.failing.items():
            if not ending or lane is not ending.lane:
                return error, lane.stuck
        return self.timed.failure if self.timed else None

    def note_done(self, job: Job) -> None:
        self.last_passed = job.rounds[job.done - 1][-1].record
        if self.schedule.rules.concurrency == 1:  # Its own write has gone through.
            self._own_failure = None
        for item in job.items_done() if job.retries else ():
            self.run.parked_errors.pop(item.record.sequence, None)
        self.show()

    async def save(self) -> None:
        """Does nothing if all is stored, and the lease is not in doubt."""
        await self.lease.update(self.changes, only_if_new=True)
        self._own_failure = None
        self.show()

    async def try_to_save(self) -> bool:
        try:
            await self.save()
        except (Deposed, TargetLost):
            raise
        except Exception as error:
            logger.debug("projection %s could not store its failure: %r", self.state.name, error)
            if self.definition.clears_first and await self.state.store.is_gone():
                raise Deposed from error  # The next term rebuilds the model.
            return False
        return True

    async def keep_saving(self, on_save: asyncio.Event) -> None:
        """For all that no job's own write stores. With concurrency, that is everything."""
        attempt = 0
        while await self.wanted.wait():
            self.wanted.clear()
            before = self.lease.stored
            try:
                # A write to a bucket may be cancelled, and must go on while `stop` waits.
                is_in_sql = self.state.store.transactional
                async with self.state.step_lock.shared() if is_in_sql else nullcontext():
                    await self.save()
            except (Deposed, TargetLost):
                raise
            except Exception as error:
                await self._recover(error, attempt := attempt + 1)
                continue
            attempt = 0
            if self.lease.stored is not before:
                on_save.set()
                if self.state.store.idempotent and not self.schedule.is_idle:
                    await asyncio.sleep(_IDEMPOTENT_PAUSE_SECONDS)
                elif self.lease.stored.ahead:
                    await asyncio.sleep(_PAUSE_SECONDS)

    async def _recover(self, error: Exception, attempt: int) -> None:
        self.state.check_connected()
        stored, record = self.lease.stored, self.last_passed
        # A renewal that fails with no progress to store is no event's failure. The lease logs it.
        if record and stored._replace(**self.progress()) != stored:
            stuck = Stuck(record.sequence, record.subject, time_ns())
            self._own_failure = error, self._own_failure[1] if self._own_failure else stuck
            self.show()
            log_failure(self.state.name, error, record, attempt)
            await self.definition.ask_on_error(error, record, attempt)
        await AFTER_HANDLER_FAILURE.pause(attempt)
        self.wanted.set()


def log_failure(name: str, error: Exception, record: Record, attempt: int) -> None:
    where = f"projection {name} failed at sequence {record.sequence} ({record.subject})"
    trace = error if attempt == 1 else None
    logger.error("%s, attempt %d: %r", where, attempt, error, exc_info=trace)
