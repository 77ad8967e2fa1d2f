"""Which of a timer's aggregates to look at next. It does no I/O, and reads no clock.

To *look* is to load an aggregate, and fire if it is due. A look that comes too early is harmless,
and finds the right time. So of two times for one aggregate, the earlier counts. Times are in
nanoseconds since 1970.
"""

import math
from typing import NamedTuple

from natsoc._projections.timetable import Timetable

AT_ONCE = 0


class Failing(NamedTuple):
    error: Exception
    attempts: int
    since: int


class Agenda:
    """Each id from `take` is given back by `finish` or `fail`."""

    def __init__(self, slots: int) -> None:
        self.failing: dict[str, Failing] = {}
        """The one that has been failing longest comes first."""
        self._slots = slots
        self._due: Timetable[str] = Timetable()
        self._running: dict[str, int | None] = {}
        """Each with the time that it was given meanwhile."""

    @property
    def next_due(self) -> float:
        return self._due.next_due if len(self._running) < self._slots else math.inf

    def set(self, id: str, due: int | None) -> None:
        if id in self._running:
            self._running[id] = due
        elif id in self.failing:  # Only a look can end a failure.
            self._due.set(id, AT_ONCE)
        elif due is None:
            self._due.discard(id)
        else:
            self._due.set(id, due)

    def take(self, now: float) -> str | None:
        if self.next_due > now:
            return None
        self._running[id := self._due.pop()] = None
        return id

    def finish(self, id: str, due: int | None) -> None:
        self.failing.pop(id, None)
        times = [time for time in (due, self._running.pop(id)) if time is not None]
        self.set(id, min(times, default=None))

    def attempt(self, id: str) -> int:
        """The number of the one that is running, from 1."""
        return self.failing[id].attempts + 1 if id in self.failing else 1

    def fail(self, id: str, error: Exception, now: int, retry_at: float) -> None:
        since = self.failing[id].since if id in self.failing else now
        self.failing[id] = Failing(error, self.attempt(id), since)
        del self._running[id]
        self._due.set(id, retry_at)
