"""A checkpoint in a NATS key-value bucket."""

from dataclasses import dataclass

from natsoc._checks import check_seconds
from natsoc._format.buckets import StoredCheckpoint, check_bucket_name, key_token
from natsoc._leases.lease import Deposed
from natsoc._log.session import Bucket, Session
from natsoc._projections.sink import Checkpoint, CheckpointStore


class KvCheckpoint(Checkpoint[None]):
    """Each event is handled at least once. A standby takes over after `lease` seconds of silence.

    It cannot fence effects: a deposed worker may still finish the commit that it has in hand.
    """

    def __init__(self, *, bucket: str | None = None, lease: float = 5.0) -> None:
        self._bucket = check_bucket_name(bucket)
        self._lease = check_seconds("lease", lease)

    def _open(self, session: Session, name: str) -> CheckpointStore[None]:
        bucket = session.bucket("checkpoints", self._bucket)
        return _KvStore(session, bucket, key_token(name), self._lease)


@dataclass
class _KvStore(CheckpointStore[None]):
    session: Session
    bucket: Bucket
    key: str
    lease: float
    _deleted_at: int = 0

    async def load(self) -> StoredCheckpoint | None:
        entry = await self.bucket.get(self.key, self.session.deadline())
        if entry and entry.data:
            return StoredCheckpoint.read(self.key, entry.data, entry.sequence)
        self._deleted_at = entry.sequence if entry else 0
        return None

    async def swap(self, old: StoredCheckpoint | None, new: StoredCheckpoint) -> StoredCheckpoint:
        return await self.overwrite(new, old.beat if old else self._deleted_at)

    async def overwrite(self, new: StoredCheckpoint, beat: int | None = None) -> StoredCheckpoint:
        """In one write, since a busy worker could keep a read and a swap from ever meeting."""
        beat = await self.bucket.put(
            self.key, new.to_bytes(), self.session.deadline(), revision=beat
        )
        if beat is None:
            raise Deposed
        return new._replace(beat=beat)
