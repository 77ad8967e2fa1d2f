"""How long a call may take, and how long it pauses between its attempts."""

import asyncio
import math
import random
from time import monotonic
from typing import NamedTuple, Self


class Backoff(NamedTuple):
    """Pauses that grow with each failure, and are random so that rivals fall out of step."""

    first: float
    longest: float
    growth: float = 2.0

    def seconds(self, earlier_pauses: int) -> float:
        longest = min(self.longest, self.first * self.growth ** min(earlier_pauses, 30))
        return longest * random.uniform(0.3, 1)

    async def pause(self, earlier_pauses: int, at_most: float = math.inf) -> None:
        await asyncio.sleep(min(self.seconds(earlier_pauses), at_most))


AFTER_REQUEST = Backoff(0.001, 0.1)
WHILE_SERVERS_CATCH_UP = Backoff(0.004, 0.1, growth=4)
AFTER_CONFLICT = Backoff(0.002, 0.2)
AFTER_OUTAGE = Backoff(0.05, 1)
AFTER_HANDLER_FAILURE = Backoff(0.05, 5)


class RetryLoop:
    """The one loop that backs off. `async for` gives the number of failures in a row so far.

    The first round begins at once. Each later one follows a pause, unless `reset` was called.
    The loop ends when a pause reaches `until`, a time of the monotonic clock.
    """

    __slots__ = ("_backoff", "_failures", "_until")

    def __init__(self, backoff: Backoff, until: float = math.inf) -> None:
        self._backoff = backoff
        self._until = until
        self._failures = 0

    def reset(self) -> None:
        """Count this round as a success, so that the next begins with no pause."""
        self._failures = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> int:
        failures = self._failures
        if failures:
            await self._backoff.pause(failures - 1, self._until - monotonic())
            if monotonic() >= self._until:
                raise StopAsyncIteration
        self._failures += 1
        return failures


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
        """When the deadline was set. `later` moves this too."""
        return self.at - self.seconds

    @property
    def passed(self) -> bool:
        return monotonic() >= self.at

    @property
    def remaining(self) -> float:
        return max(0.0, self.at - monotonic())

    def retry_loop(
        self, backoff: Backoff = AFTER_REQUEST, *, keep_margin: bool = False
    ) -> RetryLoop:
        """A loop that ends at this deadline, or with `keep_margin` that long before it."""
        return RetryLoop(backoff, self.at - self.margin if keep_margin else self.at)
