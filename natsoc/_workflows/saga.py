"""The checkpoint of a saga: a projection whose effects are commands.

Each call of the handler is one unit of work, here called a *step*. Its idempotency key is made from
the saga's name and the event's id, so a repeated step stores nothing. The checkpoint itself is in a
bucket, and may lag behind the steps.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from natsoc._checks import check_seconds
from natsoc._domain.event import Recorded
from natsoc._domain.unit import UnitOfWork, run_once
from natsoc._errors import InvalidInput, OutcomeUnknown, Unavailable, Unfit
from natsoc._format.buckets import check_bucket_name
from natsoc._format.checkpoints import LastStep, StoredCheckpoint
from natsoc._format.commits import read_stamp
from natsoc._format.keys import STREAM_SCOPE, make_key, step_key, stored_key_id
from natsoc._format.tokens import Position
from natsoc._log.log import Log
from natsoc._log.session import Replaced, Session
from natsoc._projections.sink import Checkpoint, Handle, KvStore, TargetLost


class LogCheckpoint(Checkpoint[UnitOfWork]):
    """Makes a projection a saga, whose handler gets a unit of work on `log`.

    The commands for each event are stored exactly once. The handler itself may run more than once,
    so it must have no other effects. `bucket` and `lease` are as for `KvCheckpoint`.
    """

    def __init__(self, log: Log, *, bucket: str | None = None, lease: float = 5.0) -> None:
        if not isinstance(log, Log):
            raise InvalidInput(f"LogCheckpoint takes the Log to write to, not {type(log).__name__}")
        self._log = log
        self._bucket = check_bucket_name(bucket)
        self._lease = check_seconds("lease", lease)

    def _check(self, *, concurrency: int, batch_size: int | None, has_clear: bool) -> None:
        if batch_size is not None:
            raise InvalidInput(
                "batch_size cannot go with LogCheckpoint, which makes one commit for each event; "
                "use concurrency for speed"
            )
        if has_clear:
            raise InvalidInput(
                "clear cannot go with LogCheckpoint: its commands stay stored, and a reset does "
                "not repeat them; leave it out"
            )

    def _open(self, session: Session, name: str) -> "_SagaStore":
        bucket = session.bucket("checkpoints", self._bucket)
        return _SagaStore(session, bucket, name, self._lease, self._log)


@dataclass
class _SagaStore(KvStore[UnitOfWork]):
    """The checkpoint names the newest step in the target log, so that its loss is noticed."""

    target: Log
    idempotent = True
    _last_step: LastStep | None = None

    async def begin_term(self, stored: StoredCheckpoint) -> None:
        stream = self.target._connected().stream
        if stream.read_only:
            raise stream.read_only_error()
        stream.marker("key")  # which refuses a stream that has no place for keys
        await self._check_kept(stored.last_step)
        self._last_step = stored.last_step

    def wrap(self, handle: Handle[UnitOfWork]) -> Handle[UnitOfWork]:
        return partial(self._step, handle)

    async def _step(self, handle: Handle[UnitOfWork], event: Recorded[Any], _: object) -> None:
        key = make_key(step_key(self.name, event.event_id), STREAM_SCOPE)
        assert key
        try:
            position = await run_once(self.target, partial(handle, event), key)
        except (Unavailable, Replaced):  # The target may have been restored, or made anew.
            with suppress(Unavailable):
                await self._check_kept(self._last_step)
            raise
        last = self._last_step
        if position and (last is None or position.sequence > last.position.sequence):
            self._last_step = LastStep(position, key.id)
        elif position:  # Mostly a repeat, but a restored log gives low sequences too.
            await self._check_kept(last)

    def details(self) -> dict[str, Any]:
        return {"last_step": self._last_step}

    def is_own_failure(self, error: Exception) -> bool:
        return isinstance(error, Unavailable | OutcomeUnknown | Unfit)

    async def swap(self, old: StoredCheckpoint | None, new: StoredCheckpoint) -> StoredCheckpoint:
        if old and new.last_step != old.last_step and not _is_copy(new.last_step, old.last_step):
            if new.state == "replaced":  # The next worker has to notice it too.
                new = new._replace(last_step=old.last_step)
            else:  # A newer step vouches for this one only if the log still has it.
                await self._check_kept(old.last_step)
        return await super().swap(old, new)

    async def check_reset_to_now(self) -> None:
        stored = await self.load()
        if stored is None or not self.session.stream.origin.owns(Position.parse(stored.position)):
            return  # The events that it has read are not in this stream.
        try:
            await self._check_kept(stored.last_step)
        except TargetLost:
            start = "the position at which it began"  # An earlier release did not store that.
            if stored.began is not None:
                start += f', Position.parse("{self.session.position(stored.began)}")'
            raise InvalidInput(
                f"stream {self.target.stream} has lost steps of projection {self.name}, and a "
                'reset with start="now" would store none of them; give it as start '
                f"{start}, and reset it again"
            ) from None

    async def relocated(self, new: StoredCheckpoint) -> StoredCheckpoint:
        """If the target was copied too, the last step is found by its key's marker."""
        session = self.target._connected()
        step = new.last_step
        if step is None or session.stream.origin.owns(step.position):
            return new
        _, marker = await session.head(session.stream.marker(f"key.{step.key}"), session.deadline())
        if marker is None:
            raise self._lost(step)
        return new._replace(last_step=LastStep(marker.position, step.key))

    async def _check_kept(self, step: LastStep | None) -> None:
        """Raise `TargetLost` if the target log was restored or replaced, and so lost `step`."""
        if step is None:
            return
        session = self.target._connected()
        position = step.position
        with suppress(Replaced):
            if session.stream.origin.owns(position):
                record = await session.reader.record_at(position.sequence, session.deadline(), 0)
                if record is None:  # That is no loss if it aged out, or was deleted.
                    return await session.reader.check_not_replaced(
                        position.sequence, 0, session.deadline()
                    )
                if stored_key_id(record, read_stamp(record)) == step.key:
                    return
        raise self._lost(step)

    def _lost(self, step: LastStep) -> TargetLost:
        return TargetLost(
            f"stream {self.target.stream} no longer has what projection {self.name} stored at "
            f"sequence {step.position.sequence}: it was restored from a backup, or replaced; reset "
            "the projection, which stores only the steps that are missing"
        )


def _is_copy(new: LastStep | None, old: LastStep | None) -> bool:
    """Whether these are the same step in two streams, as after a relocation."""
    if new is None or old is None:
        return False
    return new.key == old.key and not new.position._origin.owns(old.position)
