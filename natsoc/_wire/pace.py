"""How fast the server has lately answered, and so how much may be under way.

Replies are counted in periods of about 50 ms. Each period gives a rate and a longest round trip.
"""

import math
from collections import deque
from typing import NamedTuple

_PERIOD = 0.05
# In messages a second: the range that is assumed for a server before it is measured.
_SLOWEST_RATE = 100
_FASTEST_RATE = 10_000


class _Period(NamedTuple):
    slowest: float
    seconds_per_message: float


class _Peak:
    """The greatest value that was noted, kept for `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.value = 0.0
        self._seconds = seconds
        self._until = 0.0

    def note(self, value: float, now: float) -> None:
        if value >= self.value or now > self._until:
            self.value = value
            self._until = now + self._seconds


class Pace:
    def __init__(self, timeout: float) -> None:
        self.quickest = math.inf
        """The shortest round trip so far."""
        self.slowest = 0.0
        """The longest round trip of this period and the one before."""
        self._floor = max(32.0, _SLOWEST_RATE * timeout / 2)
        self.limit = self._floor
        """How many messages may be under way. It is the sum of what even a slow server handles in
        half the timeout, what this server handles in two periods, and what keeps a fast server
        busy for one round trip."""
        # The present period:
        self._began = 0.0
        self._slowest_now = 0.0
        self._messages = 0

        self._periods: deque[_Period] = deque(maxlen=2)
        # The worst that was seen in two periods in a row. It is kept for half the timeout, because
        # under overload quick spells of reads alternate with slow ones of writes.
        self._peak_round_trip = _Peak(timeout / 2)
        self._peak_per_message = _Peak(timeout / 2)

    def note(self, sent: float, now: float, messages: int) -> None:
        """A request of `messages` messages, which was sent at `sent`, is answered."""
        seconds = now - sent
        if seconds < self.quickest:
            self.quickest = seconds
        if now - self._began > _PERIOD:
            self._end_period(now)
        self._messages += messages
        if seconds > self._slowest_now:
            self._slowest_now = seconds
            self.slowest = max(self.slowest, seconds)

    def _end_period(self, now: float) -> None:
        rate = self._messages / (now - self._began)
        self.slowest = self._slowest_now
        self.limit = self._floor + 2 * _PERIOD * rate + _FASTEST_RATE * self.quickest
        if rate:
            self._periods.append(_Period(self.slowest, 1 / rate))
            self._note_peaks(now)
        self._began = now
        self._messages = 0
        self._slowest_now = 0.0

    def _note_peaks(self, now: float) -> None:
        if len(self._periods) < 2:
            return
        round_trip = min(period.slowest for period in self._periods)
        per_message = min(period.seconds_per_message for period in self._periods)
        # With no queue at the server, the rate shows only how little was sent.
        was_queueing = round_trip > self.quickest + _PERIOD
        self._peak_round_trip.note(round_trip, now)
        self._peak_per_message.note(per_message if was_queueing else 0, now)

    def time_for(self, messages: float) -> float:
        """How long the last of `messages` messages would wait for its reply.

        This goes by the better of the last two periods, since one bad moment is no guide.
        """
        lately = (max(slowest, messages * each) for slowest, each in self._periods)
        at_peak = max(self._peak_round_trip.value, messages * self._peak_per_message.value)
        return max(at_peak, min(lately, default=0))
