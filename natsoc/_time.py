"""How long a call may take, and how long it pauses between its attempts."""

import asyncio
import random
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic


class Deadline:
    """The time that one call may spend waiting, over all its requests and retries."""

    __slots__ = ("_running", "_stopped_at", "at", "seconds")

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.at = monotonic() + seconds
        self._running = 1
        self._stopped_at = 0.0

    @property
    def passed(self) -> bool:
        return monotonic() >= self.at

    @property
    def remaining(self) -> float:
        return max(0.0, self.at - monotonic())

    @property
    def margin(self) -> float:
        """With less time left than this, sending a write would only make its outcome unknown."""
        return min(self.seconds / 10, 0.25)

    def no_later_than(self, at: float) -> "Deadline":
        return self if self.at <= at else Deadline(at - monotonic())

    def renew(self) -> None:
        """Start afresh: a long read is not late while it makes progress."""
        self.at = monotonic() + self.seconds

    @contextmanager
    def counting(self, on: bool) -> Iterator[None]:
        """Stop the clock round the caller's own code, or run it again for a wait inside that."""
        self._turn(1 if on else -1)
        try:
            yield
        finally:
            self._turn(-1 if on else 1)

    def _turn(self, step: int) -> None:
        if self._running == 0:
            self.at += monotonic() - self._stopped_at
        self._running += step
        self._stopped_at = monotonic()

    async def back_off(self, attempt: int, longest: float = 0.1) -> None:
        await asyncio.sleep(min(jitter(attempt, 0.001, longest), self.remaining))


def jitter(attempt: int, shortest: float, longest: float) -> float:
    """A pause that doubles with each attempt, spread so that rivals fall out of step."""
    return min(longest, shortest * 2.0 ** min(attempt, 30)) * random.uniform(0.3, 1)
