"""Keeping the time of the caller's own code out of a command's timeout."""

from dataclasses import dataclass
from time import monotonic


@dataclass(slots=True)
class Clock:
    """It is stopped while the caller's code runs, except while that waits for a load."""

    in_callers_code: bool = False
    stopped: float = 0.0
    """For how many seconds it has been stopped in all."""
    _stopped_at: float | None = None

    def update(self, loads: int) -> float:
        """After a change. Returns the length of the pause that has just ended, if one has."""
        now = monotonic()
        pause = 0.0 if self._stopped_at is None else now - self._stopped_at
        self.stopped += pause
        self._stopped_at = now if self.in_callers_code and not loads else None
        return pause
