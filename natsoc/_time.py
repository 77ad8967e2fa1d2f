"""How long a call may take, and how long it pauses between its attempts."""

import asyncio
import math
import random
from time import monotonic
from typing import NamedTuple, Self


class Backoff(NamedTuple):
    """Pauses that double with each attempt, and are random so that rivals fall out of step."""

    first: float
    longest: float

    def seconds(self, attempt: int) -> float:
        return min(self.longest, self.first * 2.0 ** min(attempt, 30)) * random.uniform(0.3, 1)

    async def pause(self, attempt: int, at_most: float = math.inf) -> None:
        await asyncio.sleep(min(self.seconds(attempt), at_most))


AFTER_REQUEST = Backoff(0.001, 0.1)
AFTER_CONFLICT = Backoff(0.002, 0.2)
AFTER_OUTAGE = Backoff(0.025, 1)
AFTER_HANDLER_FAILURE = Backoff(0.025, 5)


class Deadline(NamedTuple):
    """When one call must have ended, with all its requests and retries."""

    at: float
    seconds: float
    """The whole timeout. A long read that makes progress gets a new deadline of this length."""
    margin: float
    """With less time left than this, sending a write would only make its outcome unknown."""

    @classmethod
    def after(cls, seconds: float) -> Self:
        margin = 0.25 if seconds > 2.5 else seconds / 10
        # This costs half as much as calling the class.
        return tuple.__new__(cls, (monotonic() + seconds, seconds, margin))

    def later(self, seconds: float) -> "Deadline":
        return Deadline(self.at + seconds, self.seconds, self.margin)

    @property
    def began(self) -> float:
        """When it was set, unless it has been made `later`."""
        return self.at - self.seconds

    @property
    def passed(self) -> bool:
        return monotonic() >= self.at

    @property
    def remaining(self) -> float:
        return max(0.0, self.at - monotonic())

    async def back_off(self, attempt: int) -> None:
        await AFTER_REQUEST.pause(attempt, self.remaining)
