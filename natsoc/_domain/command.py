"""The one command loop. `append`, `execute` and `atomically` each supply its steps."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar, Generic, TypeVar

from natsoc._domain.attempt import Aggregate, Attempt
from natsoc._domain.expect import Expect, check_version
from natsoc._errors import Conflict, InvalidInput, NatsocError, Unavailable
from natsoc._telemetry import logger
from natsoc._time import AFTER_CONFLICT, Backoff

R = TypeVar("R")


@dataclass(slots=True)
class Command(ABC, Generic[R]):
    attempt: Attempt  # the present one
    scope: str  # of the key
    max_attempts: float
    expect: int | Expect | None
    attempts: int = field(default=0, init=False)
    """One that used the cache is not counted, so that the cache never changes an answer."""
    last_answer_stands: ClassVar[bool] = True
    """Whether the last attempt's refusal or no-op is reported although an aggregate has moved."""
    backoff: ClassVar[Backoff] = AFTER_CONFLICT

    async def run(self) -> R:
        """Load, decide, commit; and again, if another writer has moved an aggregate meanwhile."""
        while True:
            attempt, refusal, conflict = self.attempt, None, None
            try:
                await self.decide()
            except Exception as error:
                refusal = error
            self.attempts += not attempt.used_cache

            if attempt.events and not refusal and not attempt.has_key:
                try:
                    end, duplicate = await attempt.commit(self.scope)
                except Conflict as error:
                    conflict = attempt.aggregates[error.filter]
                except InvalidInput as error:  # Too many events, say: a refusal like any other.
                    refusal = error
                else:
                    return await self.duplicate(end) if duplicate else self.result(end)

            moved = conflict or await self.find_moved()
            if moved and self._may_retry(after_conflict=bool(conflict)):
                await self.pause(moved, after_conflict=bool(conflict))
                self.attempt = attempt.next()
                continue

            now = moved and await self.reload(moved)
            if end := await self.find_duplicate():
                attempt.session.note_write(end)
                return await self.duplicate(end)
            if moved and now and (conflict or not self.last_answer_stands):
                raise self.exhausted(moved, now.stored.tip.version)
            if refusal:
                raise refusal
            return self.result(0)

    @abstractmethod
    async def decide(self) -> None:
        """Load through `self.attempt`, and add events to it or raise a refusal."""

    @abstractmethod
    def result(self, end: int) -> R:
        """`end` is the last sequence of the commit, or 0 if there was nothing to store."""

    @abstractmethod
    async def duplicate(self, end: int) -> R:
        """The result of a repeat, whose key's first commit ends at `end`."""

    async def find_duplicate(self) -> int:
        """Where an earlier commit under the key ends; 0 if there is none."""
        aggregate = self.attempt.has_key
        return aggregate.first_write.end if aggregate and aggregate.first_write else 0

    async def find_moved(self) -> Aggregate | None:
        """An aggregate that has changed since it was read. Without a write, no guard shows that."""
        attempt = self.attempt
        loaded = attempt.aggregates if attempt.may_be_stale else {}
        heads = await attempt.session.heads(loaded, attempt.deadline) if loaded else ()
        pairs = zip(loaded.values(), heads, strict=True)
        return next((each for each, (_, head) in pairs if not each.stored.tip.is_at(head)), None)

    async def reload(self, old: Aggregate) -> Aggregate:
        """Read an aggregate again, without deciding."""
        self.attempt = replace(self.attempt.next(), has_key=self.attempt.has_key)
        return await self.attempt.load(old.states, old.id, old.filter)

    async def pause(self, moved: Aggregate, after_conflict: bool) -> None:
        """With a version to expect, the next attempt only finds out which error to raise."""
        if after_conflict and not isinstance(self.expect, int):
            logger.debug("deciding again after a conflict on %s", moved.filter)
            self.attempt.session.telemetry.count("retries")
            if self.attempts:
                await self.backoff.pause(self.attempts, self.attempt.deadline.remaining / 4)

    def exhausted(self, moved: Aggregate, version: int) -> NatsocError:
        store, id, filter = moved.states.codec.store, moved.id, moved.filter
        if isinstance(self.expect, int):
            check_version(store, id, filter, self.expect, version)
        during = f"each of {self.attempts} attempts" if self.attempts > 1 else "the 1 attempt"
        limit = "attempts" if self.attempts >= self.max_attempts else "the log's timeout"
        text = f"another writer changed {store} {id!r} during {during}, so nothing was stored"
        text += f"; try later, or raise {limit}"
        if self.max_attempts == math.inf:  # An append at any version never conflicts.
            return Unavailable(text)
        expected = moved.stored.tip.version
        return Conflict(text, filter=filter, expected=expected, actual=version, aggregate_id=id)

    def _may_retry(self, after_conflict: bool) -> bool:
        if self.attempt.used_cache and not after_conflict:
            return True  # A refusal on a stale cache must never stand.
        deadline = self.attempt.deadline
        return self.attempts < self.max_attempts and deadline.remaining > 2 * deadline.margin
