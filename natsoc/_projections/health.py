"""What one run of a projection is doing, and what it is failing on.

Whatever fails notes that here, and clears it when it works again. `status`, the command line and
the checkpoint's `error` all read it from here.
"""

import asyncio
from enum import Enum, auto
from time import monotonic
from typing import Literal, NamedTuple

from natsoc._format.checkpoints import Stuck

State = Literal["stopped", "standby", "working", "failing", "lost"]


class Outage(Enum):
    """What can fail apart from the work itself. The checkpoint is not told of it."""

    TERM = auto()
    STREAM = auto()
    CHECKPOINT = auto()


class Failing(NamedTuple):
    error: Exception
    stuck: Stuck | None
    """Where, if the failure is over a message or an aggregate."""
    since: float
    """On a steady clock."""


class Health:
    """Each run has its own, since a cancelled one can still be ending when the next begins."""

    def __init__(self) -> None:
        self.is_working = False
        self.is_stopping = False
        self.is_lost = False
        self.parked_errors: dict[int, Exception] = {}  # by sequence
        self._failing: dict[object, Failing] = {}
        """By what fails: a track of events, a chore, or an `Outage`. The oldest comes first."""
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
        """The one to show."""
        return self.failure_of_work() or next(iter(self._failing.values()), None)

    def failure_of(self, what: object) -> Failing | None:
        return self._failing.get(what)

    def failure_of_work(self, but: object = None) -> Failing | None:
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
        """The next term meets its failures anew. Why the last ones ended still counts."""
        self.is_working = False
        self.parked_errors.clear()
        self._failing = {what: each for what, each in self._failing.items() if what is Outage.TERM}

    async def until_failing_for(self, seconds: float) -> None:
        while True:
            oldest = next(iter(self._failing.values()), None)
            if oldest is None:
                self._has_failed.clear()
                await self._has_failed.wait()
            elif (left := oldest.since + seconds - monotonic()) > 0:
                await asyncio.sleep(left)
            else:
                return
