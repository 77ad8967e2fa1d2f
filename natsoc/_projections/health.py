"""What one run of a projection is doing, and what it is failing on.

Each part of the run notes its failure here, and clears it when it works again. `status`, the
command line and the checkpoint's `error` all get the failure from here.
"""

import asyncio
from enum import Enum, auto
from time import monotonic
from typing import Literal, NamedTuple

from natsoc._format.checkpoints import Stuck

State = Literal["stopped", "standby", "working", "failing", "lost"]


class Outage(Enum):
    """What can fail apart from the work on events. The checkpoint does not record an outage."""

    TERM = auto()
    STREAM = auto()
    CHECKPOINT = auto()


class Failing(NamedTuple):
    error: Exception
    stuck: Stuck | None
    """The message or the aggregate that the failure is about, if any."""
    since: float
    """When the failure began, on the monotonic clock."""


class Health:
    """Each run has its own, since a cancelled run can still be ending when the next begins."""

    def __init__(self) -> None:
        self.is_working = False
        self.is_stopping = False
        self.is_lost = False
        self.parked_errors: dict[int, Exception] = {}  # by sequence
        self._failing: dict[object, Failing] = {}
        """By what fails, oldest first: a `Track`, a refresh, a timer's aggregate or an `Outage`."""
        self._has_failed = asyncio.Event()

    @property
    def state(self) -> State:
        if self.is_lost:
            return "lost"
        if self._failing:
            return "failing"
        return "working" if self.is_working else "standby"

    @property
    def failure(self) -> Failing | None:
        """The failure to show: the oldest of the work, or else the oldest outage."""
        return self.failure_of_work() or next(iter(self._failing.values()), None)

    def failure_of(self, what: object) -> Failing | None:
        return self._failing.get(what)

    def failure_of_work(self, but: object = None) -> Failing | None:
        """The oldest failure that is no outage, leaving out that of `but`."""
        for what, failing in self._failing.items():
            if what is not but and not isinstance(what, Outage):
                return failing
        return None

    def note(self, what: object, error: Exception, stuck: Stuck | None = None) -> None:
        earlier = self._failing.get(what)
        self._failing[what] = Failing(error, stuck, earlier.since if earlier else monotonic())
        self._has_failed.set()

    def clear(self, what: object) -> None:
        self._failing.pop(what, None)

    def end_term(self) -> None:
        """Forget the term's failures, which the next term meets anew. Only `Outage.TERM` stays."""
        self.is_working = False
        self.parked_errors.clear()
        self._failing = {what: each for what, each in self._failing.items() if what is Outage.TERM}

    async def until_failing_for(self, seconds: float) -> None:
        while True:
            oldest = next(iter(self._failing.values()), None)
            if oldest is None:
                self._has_failed.clear()
                await self._has_failed.wait()
                continue
            seconds_left = oldest.since + seconds - monotonic()
            if seconds_left <= 0:
                return
            await asyncio.sleep(seconds_left)
