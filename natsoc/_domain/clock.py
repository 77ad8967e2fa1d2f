"""Keeping the time of the caller's own code out of a command's timeout."""

from dataclasses import dataclass
from time import monotonic


@dataclass(slots=True)
class Clock:
    """A command's clock, which stops while the caller's code runs.

    It goes on while that code waits for a load, since a load is natsoc's own work.
    """

    in_callers_code: bool = False
    stopped: float = 0.0
    """For how many seconds it has been stopped in all."""
    _stopped_at: float | None = None

    def update(self, loads: int) -> float:
        """Call this whenever `in_callers_code` or the number of `loads` under way has changed.

        Returns how many seconds the clock has been stopped since the previous call.
        """
        now = monotonic()
        pause = 0.0 if self._stopped_at is None else now - self._stopped_at
        self.stopped += pause
        self._stopped_at = now if self.in_callers_code and not loads else None
        return pause
