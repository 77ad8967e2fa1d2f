"""When each parked aggregate is tried again. Like the schedule, it reads no clock."""

import math
from collections.abc import Iterable

from natsoc._projections.parking import AggregateKey
from natsoc._projections.timetable import Timetable

FIRST_PAUSE = 1.0
LONGEST_PAUSE = 60.0


class ParkedRetries:
    """The timetable of retries for parked aggregates. Each failure doubles the pause.

    Retries that fail slowly must not starve the other events. So at most `slots` run at once, and
    after a failed retry, the other events come first for as long as that retry took.
    """

    def __init__(self, parked: Iterable[AggregateKey], slots: int) -> None:
        self.running: set[AggregateKey] = set()
        self._slots = slots
        self._due: Timetable[AggregateKey] = Timetable()
        self._pauses: dict[AggregateKey, float] = {}
        self._holds: dict[AggregateKey, float] = {}
        self._yields_until = -math.inf
        for key in parked:
            self._due.set(key, -math.inf)

    @property
    def next_due(self) -> float:
        return self._due.next_due if len(self.running) < self._slots else math.inf

    def add(self, key: AggregateKey, now: float, *, failed: bool) -> None:
        """Set the time of the aggregate's next retry, unless one is already set or running."""
        if key in self._due or key in self.running:
            return
        if failed:
            self._pauses[key] = min(LONGEST_PAUSE, 2 * self._pauses.get(key, FIRST_PAUSE / 2))
        pause = self._holds.pop(key, self._pauses.get(key, 0))
        self._due.set(key, now + pause)

    def hold(self, key: AggregateKey, crashes: int) -> None:
        """Make the next pause long, from 15 s to an hour, since the retry may kill the process."""
        self._holds[key] = LONGEST_PAUSE / 4 * 4 ** min(crashes - 1, 4)

    def discard(self, key: AggregateKey) -> None:
        self._due.discard(key)
        self._pauses.pop(key, None)

    def take(self, now: float, others_wait: bool) -> AggregateKey | None:
        if self.next_due > now or (others_wait and now < self._yields_until):
            return None
        key = self._due.pop()
        self.running.add(key)
        return key

    def end(self, key: AggregateKey, began: float, now: float, failed: bool) -> None:
        self.running.remove(key)
        if failed:
            self._yields_until = now + (now - began)
        else:
            self._pauses.pop(key, None)
