"""Writing a term's progress, and its oldest failure, to the checkpoint."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from time import time_ns
from typing import Any

from natsoc._format.checkpoints import LastEvent, Stuck, describe_error, open_sequences
from natsoc._format.commits import event_id
from natsoc._format.record import Record
from natsoc._leases.lease import Deposed, Lease
from natsoc._projections.crashes import Probation
from natsoc._projections.health import Health, Outage
from natsoc._projections.jobs import Job
from natsoc._projections.landmarks import Landmarks
from natsoc._projections.schedule import Schedule
from natsoc._projections.sink import TargetLost
from natsoc._projections.state import ProjectionState
from natsoc._projections.stores import Leg
from natsoc._telemetry import logger
from natsoc._time import AFTER_HANDLER_FAILURE, RetryLoop

_PAUSE_SECONDS = 0.005
"""The pause between two writes of a checkpoint that lists unfinished events, which can be many."""
_IDEMPOTENT_PAUSE_SECONDS = 0.05
"""The pause between two writes while events are waiting, if repeating them would do no harm."""


@dataclass(slots=True)
class Recorder:
    """Works out the checkpoint's fields from the schedule, and writes them under the lease."""

    state: ProjectionState
    health: Health
    lease: Lease
    schedule: Schedule
    leg: Leg
    probation: Probation
    landmarks: Landmarks
    details: Callable[[], Mapping[str, Any]] = dict
    """Gives further fields to store with the progress. A refresh sets it."""
    wanted: asyncio.Event = field(default_factory=asyncio.Event)
    """Set it to ask `keep_saving` for a write."""
    last_passed: Record | None = None
    """The last message dealt with. `on_error` is shown it if a write fails outside any job."""

    def progress(self, job: Job | None = None) -> dict[str, Any]:
        """The fields that say how far the term has got, counting the rounds that `job` has done."""
        position, ahead, parked = self.schedule.progress(time_ns(), job)
        fields: dict[str, Any] = {"parked": parked, "attempts": self.schedule.attempts(job)}
        if self.leg.until is None:
            token = str(self.state.session.position(position.sequence))
            fields |= {"position": token, "time": position.time, "ahead": ahead}
        else:
            fields["behind"] = self.leg.behind(position.sequence, ahead)
        still_open = open_sequences(fields.get("ahead", self.lease.stored.ahead), parked)
        return {
            **fields,
            "last_event": self._last_event(job),
            "event_ids": self.landmarks.ids_of(still_open, self.schedule),
            **self.probation.details(job),
            **self.state.store.details(),
            **self.details(),
        }

    def _last_event(self, job: Job | None) -> LastEvent | None:
        known = self.lease.stored.last_event or self.landmarks.last_event
        newest = self.schedule.newest_finished(job)
        if newest is None or (known and known.sequence >= newest.sequence):
            return known
        if known is None and self.leg.until is not None:  # Other stores have got further.
            return None
        return LastEvent(newest.sequence, event_id(newest))

    def changes(self, job: Job | None = None) -> dict[str, Any]:
        """`progress`, with the fields that show a failure. `job` is taken to have succeeded."""
        failing = self.health.failure_of_work(but=job.track if job else None)
        if failing:
            error = describe_error(failing.error)
            return self.progress(job) | {"state": "failing", "error": error, "stuck": failing.stuck}
        return self.progress(job) | {"state": "", "error": "", "stuck": None}

    async def save(self) -> None:
        """Write the checkpoint, unless it is up to date and the lease is not overdue."""
        await self.lease.update(self.changes, only_if_new=True)
        self.health.clear(Outage.CHECKPOINT)

    async def try_to_save(self) -> bool:
        try:
            await self.save()
        except (Deposed, TargetLost):
            raise
        except Exception as error:
            logger.debug("projection %s could not store its failure: %r", self.state.name, error)
            if self.state.definition.clears_first and await self.state.store.is_gone():
                raise Deposed from error  # The next term rebuilds the model.
            return False
        return True

    async def keep_saving(self, on_save: Callable[[], None]) -> None:
        """Write the checkpoint whenever that is `wanted`, for progress that no step stores."""
        retries = RetryLoop(AFTER_HANDLER_FAILURE)
        async for failures in retries:
            if not failures:
                await self.wanted.wait()
            self.wanted.clear()
            before = self.lease.stored
            try:
                # A write to a bucket may be cancelled, and must go on while `stop` waits.
                lock = self.state.step_lock if self.state.store.transactional else nullcontext()
                async with lock:
                    await self.save()
            except (Deposed, TargetLost):
                raise
            except Exception as error:
                await self._note_failed_save(error, failures + 1)
                continue
            retries.reset()
            if self.lease.stored is not before:
                on_save()
                if self.state.store.idempotent and not self.schedule.is_idle:
                    await asyncio.sleep(_IDEMPOTENT_PAUSE_SECONDS)
                elif self.lease.stored.ahead:
                    await asyncio.sleep(_PAUSE_SECONDS)

    async def _note_failed_save(self, error: Exception, attempt: int) -> None:
        self.state.check_connected()
        stored = self.lease.stored
        record = self.last_passed
        # A renewal that fails with no progress to store is no event's failure. The lease logs it.
        if record and stored._replace(**self.progress()) != stored:
            stuck = Stuck(record.sequence, record.subject, time_ns())
            self.health.note(Outage.CHECKPOINT, error, stuck)
            log_failure(self.state.name, error, record, attempt)
            await self.state.definition.ask_on_error(error, record, attempt)


def log_failure(name: str, error: Exception, record: Record, attempt: int) -> None:
    where = f"projection {name} failed at sequence {record.sequence} ({record.subject})"
    trace = error if attempt == 1 else None
    logger.error("%s, attempt %d: %s", where, attempt, describe_error(error), exc_info=trace)
