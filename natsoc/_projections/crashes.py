"""Finding an event that kills its process, so that it can be parked like one that raises.

A crash does not say which event caused it, or whether any did. So with `park_after`, the worker
that takes over from a silent one is on *probation*. It handles one event at a time (in stream
order, one commit), and first writes that event's sequence into the checkpoint's `alone`. If this
worker dies too, its successor finds the sequence, and counts the death as a failure of that event.

Probation is slow. It ends when the worker has caught up, or after some seconds, which double with
each further crash.
"""

import math

from natsoc._errors import NatsocError
from natsoc._format.checkpoints import StoredCheckpoint
from natsoc._projections.jobs import Failure, Job, wanted_in
from natsoc._projections.schedule import Schedule

PROBATION_SECONDS = 5.0


class Crashed(NatsocError):
    """Stands for the death of the worker that was handling an event."""


class Probation:
    """One term's probation. Like the schedule, it does no I/O and reads no clock."""

    def __init__(self, schedule: Schedule, stored: StoredCheckpoint, head: int, now: float) -> None:
        """`head` is the stream's head now, so no later event can have caused the crash."""
        self._schedule = schedule
        self._crashes = stored.crashes
        self._suspects = set(stored.alone)
        self._head = head
        self._in_hand: dict[Job, list[int]] = {}
        self._is_on = bool(stored.crashes)
        self._ends = math.inf
        if stored.crashes:
            self._ends = now + PROBATION_SECONDS * 2 ** min(stored.crashes - 1, 10)
            schedule.one_at_a_time = True

    def details(self, ending: Job | None) -> dict[str, object]:
        """The checkpoint's fields for probation, as they will be once the job `ending` is done."""
        alone: list[int] = []
        for job, sequences in self._in_hand.items():
            if job is not ending:
                alone += sequences
        return {"crashes": self._crashes, "alone": tuple(alone)}

    def review(self, stored: StoredCheckpoint, now: float) -> float:
        """End the probation if it is over. Returns the seconds until the next review is due."""
        schedule = self._schedule
        if self._crashes and schedule.has_finished(self._head):
            self._crashes = 0
            self._ends = -math.inf
        if not schedule.one_at_a_time:
            return math.inf
        if now < self._ends:
            return self._ends - now
        self._is_on = False
        if schedule.rules.concurrency > 1:
            # No other event may run beside the one in hand until the checkpoint stops naming it.
            self._in_hand.clear()
        if not stored.alone:
            schedule.one_at_a_time = False
        return math.inf

    def failure_of(self, job: Job) -> Failure | None:
        """Return a failure if the previous worker died while it handled this job's events."""
        if not self._suspects or not (self._schedule.one_at_a_time or job.retries):
            return None
        items = [
            item for item in wanted_in(job.rounds[0]) if item.record.sequence in self._suspects
        ]
        if not items:
            return None
        self._suspects.difference_update(item.record.sequence for item in items)
        error = Crashed("the process died, or fell silent, while it was handling only this")
        return Failure(error, items[-1].record, items)

    def begin(self, job: Job) -> bool:
        """Note that a job starts. Returns whether the checkpoint must name its events first."""
        has_crashed = job.retries and job.retries.crashes
        if not (self._is_on or has_crashed):
            return False
        self._in_hand[job] = [item.record.sequence for item in wanted_in(job.rounds[0])]
        return True

    def end(self, job: Job) -> None:
        self._in_hand.pop(job, None)
