"""How fast work has lately been finished, and so how much of it may be under way."""

import math

_PERIOD = 0.05
_SLOWEST_RATE, _FASTEST_RATE = 100, 10_000
"""Messages a second, of a server that nothing is known of yet."""


class Pace:
    def __init__(self, timeout: float) -> None:
        self.quickest = math.inf
        """The shortest time that any piece of work has taken."""
        self.slowest = 0.0
        """The longest of late."""
        self.limit = self._floor = max(32.0, _SLOWEST_RATE * timeout / 2)
        """What even a slow server does in half the timeout, and what this one does in a moment."""
        self._began = self._slowest_now = 0.0
        self._finished = 0

    def note(self, began: float, now: float, amount: int = 1) -> None:
        if (elapsed := now - self._began) > _PERIOD:
            self.limit = self._floor + self._finished * 2 * _PERIOD / elapsed
            self.slowest, self._slowest_now = self._slowest_now, 0.0
            self._began, self._finished = now, 0
        self._finished += amount
        if (seconds := now - began) > self._slowest_now:
            self._slowest_now, self.slowest = seconds, max(self.slowest, seconds)
        if seconds < self.quickest:
            self.quickest = seconds

    @property
    def on_the_wire(self) -> float:
        """How much a fast server needs under way, only to make up for its distance."""
        return _FASTEST_RATE * self.quickest if self.quickest < math.inf else 0
