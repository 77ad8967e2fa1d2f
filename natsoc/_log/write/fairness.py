"""When a process that keeps an aggregate busy must pause, so that others can write to it.

A winner's guard never fails, so it cannot see that a rival starves. It pauses regardless, and more
often once it has lost to a rival itself.
"""

import random
from collections.abc import Iterable

from natsoc._wire.pace import Pace

_SHORTEST_PAUSE = 0.025
_ROUND_TRIPS_PER_PAUSE = 12
"""A rival must see that the head stands still, fetch what is new, and write."""
_PAUSES_PER_SPELL, _PAUSES_PER_CONTESTED_SPELL = 24, 5
_CONTESTED_SECONDS = 5.0


class Fairness:
    def __init__(self, pace: Pace, timeout: float) -> None:
        self._pace = pace
        self._longest = timeout / 10
        self._spells: dict[str, tuple[float, float]] = {}
        """For each busy aggregate: when it was last written, and when its next pause is due."""
        self._contested: dict[str, float] = {}
        self._next_sweep = 0.0
        self.pause = min(_SHORTEST_PAUSE, self._longest)

    @property
    def longest_spell(self) -> float:
        return 1.25 * _PAUSES_PER_SPELL * self.pause

    def note_conflict(self, filter: str, now: float) -> None:
        self._sweep(now)
        self._spells.pop(filter, None)
        self._contested[filter] = now + _CONTESTED_SECONDS

    def due_to_pause(self, filters: Iterable[str], sent: float, now: float) -> list[str]:
        """Of the aggregates of a write that was sent and acknowledged at these times."""
        spells, pausing = self._spells, []
        for filter in filters:
            last, due = spells.pop(filter, (0.0, 0.0))
            if sent - last > self.pause:
                is_contested = now < self._contested.get(filter, 0)
                pauses = _PAUSES_PER_CONTESTED_SPELL if is_contested else _PAUSES_PER_SPELL
                due = now + self.pause * pauses * (0.75 + random.random() / 2)
            if now < due:
                spells[filter] = now, due
            else:
                pausing.append(filter)
        if now >= self._next_sweep:
            self._sweep(now)
        return pausing

    def _sweep(self, now: float) -> None:
        if now >= self._next_sweep:
            pause = max(_ROUND_TRIPS_PER_PAUSE * self._pace.quickest, _SHORTEST_PAUSE)
            self.pause = min(pause, self._longest)
            oldest, self._next_sweep = now - self.pause - self._pace.slowest, now + 4 * self.pause
            self._spells = {f: spell for f, spell in self._spells.items() if spell[0] > oldest}
            self._contested = {f: until for f, until in self._contested.items() if until > now}
