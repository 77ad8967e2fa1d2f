"""Keeping the keys on as many servers as their events. A bucket does not grow with its stream."""

import math
from time import monotonic

from natsoc._errors import NatsocError
from natsoc._log.session import Bucket, Session, Stream
from natsoc._telemetry import logger

RETRY_SECONDS = 60.0


class Replicas:
    """Raises the bucket's number of replicas to that of the stream."""

    def __init__(self, session: Session, bucket: Bucket) -> None:
        self._session = session
        self._bucket = bucket
        self._wanted = 1
        self._retry_at = math.inf

    def keep_up(self) -> None:
        """Call this at each use of the keys. After a scale-up, it starts a task for the bucket."""
        stream = self._session.stream
        if stream.replicas == self._wanted and monotonic() < self._retry_at:
            return
        self._wanted = stream.replicas
        self._retry_at = math.inf
        if stream.replicas > 1 and not stream.read_only:
            self._session.connection.start_task(self._raise(stream), "natsoc replicas")

    async def _raise(self, stream: Stream) -> None:
        bucket = self._bucket
        try:
            await bucket.raise_replicas(self._session.deadline())
        except NatsocError as error:
            self._retry_at = monotonic() + RETRY_SECONDS
            logger.error(
                "natsoc could not give bucket %s the %d replicas of its stream (%s), so losing a "
                "server may lose every encrypted value; run: %s",
                bucket.name,
                stream.replicas,
                error,
                stream.cures.of_bucket(bucket.name).scale(stream.replicas),
            )
