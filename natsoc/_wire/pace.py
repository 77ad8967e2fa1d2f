"""How fast the server has lately answered, and so how much may be under way."""

import math
from collections import deque

_PERIOD = 0.05
_SLOWEST_RATE, _FASTEST_RATE = 100, 10_000
"""Messages a second, of a server that nothing is known of yet."""


class Pace:
    def __init__(self, timeout: float) -> None:
        self.quickest = math.inf
        """The shortest round trip so far."""
        self.slowest = 0.0
        """The longest of late."""
        self.limit = self._floor = max(32.0, _SLOWEST_RATE * timeout / 2)
        """What even a slow server does in half the timeout, what this one does in a moment, and
        what a fast one needs only to make up for its distance."""
        self._began = self._slowest_now = 0.0
        self._messages = 0
        self._periods: deque[tuple[float, float]] = deque(maxlen=2)
        """Of each: the longest round trip, and the seconds for one message."""
        self._peak = self._peak_until = 0.0
        """The longest round trip that lasted two periods. It is kept for half the timeout, because
        under overload quick spells of reads alternate with slow ones of writes."""
        self._timeout = timeout

    def note(self, sent: float, now: float, messages: int) -> None:
        if (seconds := now - sent) < self.quickest:
            self.quickest = seconds
        if (elapsed := now - self._began) > _PERIOD:
            rate, self.slowest = self._messages / elapsed, self._slowest_now
            self.limit = self._floor + 2 * _PERIOD * rate + _FASTEST_RATE * self.quickest
            if rate:
                self._periods.append((self.slowest, 1 / rate))
                self._note_peak(now)
            self._began, self._messages, self._slowest_now = now, 0, 0.0
        self._messages += messages
        if seconds > self._slowest_now:
            self._slowest_now, self.slowest = seconds, max(self.slowest, seconds)

    def _note_peak(self, now: float) -> None:
        lasting = min(self._periods)[0] if len(self._periods) > 1 else 0
        if lasting >= self._peak or now > self._peak_until:
            self._peak, self._peak_until = lasting, now + self._timeout / 2

    def time_for(self, messages: float) -> float:
        """How long the last of so many would wait for its reply. One bad moment is no guide."""
        lately = (max(slowest, messages * each) for slowest, each in self._periods)
        return max(self._peak, min(lately, default=0))
