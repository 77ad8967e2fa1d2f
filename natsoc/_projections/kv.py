"""A checkpoint in a NATS key-value bucket."""

from typing import Literal

from pydantic import BaseModel, ValidationError

from natsoc._checks import check_seconds
from natsoc._format.buckets import check_bucket_name, key_token
from natsoc._log.session import Session
from natsoc._projections.checkpoint import Checkpoint, Deposed, Ledger, Row, check_row, damaged


class KvCheckpoint(Checkpoint[None]):
    """Each event is handled at least once. A standby takes over after `lease` seconds of silence.

    It cannot fence effects: a deposed worker may still finish the commit that it has in hand.
    """

    def __init__(self, *, bucket: str | None = None, lease: float = 5.0) -> None:
        self._bucket = check_bucket_name(bucket)
        self._lease = check_seconds("lease", lease)

    def _ledger(self, session: Session, name: str) -> Ledger[None]:
        return _KvLedger(session, self._bucket, name, self._lease)


class _Document(BaseModel):
    format: Literal[1] = 1
    position: str
    time: int
    epoch: int
    owner: str
    state: str
    error: str


class _KvLedger(Ledger[None]):
    """The row's beat is the key's revision."""

    def __init__(self, session: Session, bucket: str | None, name: str, lease: float) -> None:
        self.lease = lease
        self._session = session
        self._bucket = session.bucket("checkpoints", bucket)
        self._key = key_token(name)
        self._deleted_at = 0

    async def load(self) -> Row | None:
        entry = await self._bucket.get(self._key, self._session.deadline())
        if entry is None or not entry.data:
            self._deleted_at = entry.sequence if entry else 0
            return None
        try:
            document = _Document.model_validate_json(entry.data)
        except ValidationError as error:
            raise damaged(self._key) from error
        fields = document.model_dump(exclude={"format"})
        return check_row(self._key, Row(beat=entry.sequence, **fields))

    async def swap(self, old: Row | None, new: Row) -> Row:
        return await self._put(new, old.beat if old else self._deleted_at)

    async def seize(self, new: Row) -> Row:
        return await self._put(new, None)

    async def _put(self, row: Row, expected: int | None) -> Row:
        value = _Document(**row._asdict()).model_dump_json().encode()
        revision = await self._bucket.put(
            self._key, value, self._session.deadline(), revision=expected
        )
        if revision is None:
            raise Deposed
        return row._replace(beat=revision)
