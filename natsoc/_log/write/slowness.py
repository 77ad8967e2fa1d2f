"""Whether commands of one event should share batches on a single server.

A single node takes milliseconds over any batch, and microseconds over a plain publish, unless it
syncs each one. No client can read that setting, but it shows: writes queue up at the server while
this process has nothing to do. A cluster's batches cost no more than its plain publishes.
"""

from time import thread_time

from natsoc._wire.pace import Pace

_WATCH_SECONDS, _SHARE_SECONDS = 0.02, 1.0
_MANY = 8
_BUSY = 0.85


class Slowness:
    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self.share_until = 0.0
        self._since = self._cpu = 0.0

    def note_plain(self, in_flight: int, sent: float, now: float) -> None:
        """For the ack of a plain publish."""
        if in_flight < _MANY or now < self.share_until:
            self._since = 0.0
        elif not self._since:
            self._since, self._cpu = now, thread_time()
        elif (watched := now - self._since) > _WATCH_SECONDS:
            has_queued = now - sent > 2 * self._pace.quickest + 0.002
            if has_queued and thread_time() - self._cpu < _BUSY * watched:
                self.share_until = now + _SHARE_SECONDS
            self._since = 0.0
