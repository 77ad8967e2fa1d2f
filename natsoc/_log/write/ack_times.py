"""Whether commands of one event should share batches on a single server.

A single node takes milliseconds over any batch, and microseconds over a plain publish, unless it
syncs each one. No client can read that setting. So under load the two ways are timed, each from
when a commit is queued until its ack, and the quicker is used. A cluster's batches cost no more
than its plain publishes, so there commands always share.
"""

import math

from natsoc._wire.pace import Pace

_MANY = 8
"""With fewer plain publishes in flight, a batch has nothing to gain."""
# Enough samples that their median is not one from the change between the two ways.
_PLAIN_SAMPLES = 96
_BATCH_SAMPLES = 7
_SHARE_SECONDS = 1.0
"""How long commands share batches before plain publishes are timed again."""
_BATCH_SECONDS = 0.003
"""What a batch is thought to take beyond a round trip, if none has been timed lately."""
_MEMORY_SECONDS = 5.0


class AckTimes:
    def __init__(self, pace: Pace) -> None:
        self.share_until = 0.0
        self.quickest_batch = math.inf
        """The shortest round trip of a batch so far, which is about the fixed cost of one."""
        self._pace = pace
        self._plain_samples: list[float] = []
        self._batch_samples: list[float] = []
        self._plain = self._batch = 0.0
        self._batch_until = 0.0

    def note_plain(self, seconds: float, in_flight: int, now: float) -> None:
        if in_flight < _MANY or now < self.share_until:
            return
        self._plain_samples.append(seconds)
        if len(self._plain_samples) == _PLAIN_SAMPLES:
            self._plain = _take_median(self._plain_samples)
            if now > self._batch_until:
                self._batch = self._pace.quickest + _BATCH_SECONDS
            if self._batch < self._plain:
                self.share_until = now + _SHARE_SECONDS
                self._batch_samples.clear()

    def note_batch(self, seconds: float, round_trip: float, now: float) -> None:
        self.quickest_batch = min(self.quickest_batch, round_trip)
        if now >= self.share_until:
            return
        self._batch_samples.append(seconds)
        if len(self._batch_samples) == _BATCH_SAMPLES:
            self._batch = _take_median(self._batch_samples)
            self._batch_until = now + _MEMORY_SECONDS
            if self._batch > self._plain:
                self.share_until = 0.0


def _take_median(samples: list[float]) -> float:
    median = sorted(samples)[len(samples) // 2]
    samples.clear()
    return median
