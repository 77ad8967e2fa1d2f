"""Which of a timer's aggregates to look at next. It does no I/O, and reads no clock.

To *look* is to load an aggregate, and fire if it is due. A look that comes too early is harmless,
and finds the right time. So of two times for one aggregate, the earlier counts.

A due `time` is in nanoseconds since 1970. The pause after a failure is measured by `now`, in
seconds on the monotonic clock, since the wall clock can be set back.
"""

import math

from natsoc._projections.timetable import Timetable

AT_ONCE = 0


class Agenda:
    """The due times of a timer's aggregates.

    The caller gives back each id from `take`, by `finish`, `fail` or `fail_in_place`.
    """

    def __init__(self, slots: int) -> None:
        self.failures: dict[str, int] = {}
        """For each aggregate whose last look failed: how many looks in a row have failed."""
        self._slots = slots
        self._due: Timetable[str] = Timetable()
        self._paused: Timetable[str] = Timetable()
        self._running: dict[str, int | None] = {}
        """The ids that are being looked at, each with any due time that was `set` meanwhile."""

    @property
    def next_due(self) -> float:
        return self._due.next_due if len(self._running) < self._slots else math.inf

    @property
    def pause_ends(self) -> float:
        return self._paused.next_due

    def set(self, id: str, due: int | None) -> None:
        if id in self._running:
            self._running[id] = due
        elif id in self.failures:  # Only a look can end a failure.
            self._paused.discard(id)
            self._due.set(id, AT_ONCE)
        elif due is None:
            self._due.discard(id)
        else:
            self._due.set(id, due)

    def end_pauses(self, now: float, time: int) -> None:
        """Put paused ids behind all that is due at `time`, so that they cannot take every slot."""
        while self._paused.next_due <= now:
            self._due.set(self._paused.pop(), time)

    def take(self, time: float) -> str | None:
        if self.next_due > time:
            return None
        id = self._due.pop()
        self._running[id] = None
        return id

    def finish(self, id: str, due: int | None) -> None:
        self.failures.pop(id, None)
        times = [time for time in (due, self._running.pop(id)) if time is not None]
        self.set(id, min(times, default=None))

    def fail(self, id: str, pause_ends: float) -> None:
        self._note_failure(id)
        self._paused.set(id, pause_ends)

    def fail_in_place(self, id: str, time: float) -> None:
        """Like `fail`, but with no pause: the id keeps its place, and is due at `time`."""
        self._note_failure(id)
        self._due.set(id, time)

    def _note_failure(self, id: str) -> None:
        self.failures[id] = self.failures.get(id, 0) + 1
        del self._running[id]
