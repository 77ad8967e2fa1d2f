"""When a process that keeps an aggregate busy must pause, so that others can write to it.

A winner's guard never fails, so it cannot see that a rival starves. It pauses regardless, and more
often once it has lost to a rival itself.
"""

import random
from collections import OrderedDict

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
        self._spells: OrderedDict[str, tuple[float, float]] = OrderedDict()
        """For each busy aggregate: when it was last written, and when its next pause is due."""
        self._contested: OrderedDict[str, float] = OrderedDict()

    @property
    def pause(self) -> float:
        seconds = _ROUND_TRIPS_PER_PAUSE * self._pace.quickest
        return min(seconds if seconds > _SHORTEST_PAUSE else _SHORTEST_PAUSE, self._longest)

    @property
    def longest_spell(self) -> float:
        return 1.25 * _PAUSES_PER_SPELL * self.pause

    def note_conflict(self, filter: str, now: float) -> None:
        self._spells.pop(filter, None)
        self._contested[filter] = now
        self._contested.move_to_end(filter)
        while now - next(iter(self._contested.values())) > _CONTESTED_SECONDS:
            self._contested.popitem(last=False)

    def must_pause(self, filter: str, sent: float, now: float) -> bool:
        """After a write to `filter` that was sent and acknowledged at these times."""
        spells, pause = self._spells, self.pause
        last, due = spells.pop(filter, (0.0, 0.0))
        if sent - last > pause:
            contested = now - self._contested.get(filter, -_CONTESTED_SECONDS) < _CONTESTED_SECONDS
            pauses = _PAUSES_PER_CONTESTED_SPELL if contested else _PAUSES_PER_SPELL
            due = now + pause * pauses * random.uniform(0.75, 1.25)
        elif now >= due:
            return True
        spells[filter] = now, due
        while sent - next(iter(spells.values()))[0] > 10 * pause:
            spells.popitem(last=False)
        return False
