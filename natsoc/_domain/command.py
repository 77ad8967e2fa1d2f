"""The one command loop. `append`, `execute` and `atomically` each supply its steps."""

import logging
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar, cast

from natsoc._domain.attempt import Aggregate, Attempt
from natsoc._domain.expect import Expect, check_version
from natsoc._domain.history.states import States
from natsoc._errors import Conflict, InvalidInput, NatsocError
from natsoc._time import AFTER_CONFLICT, Backoff

R = TypeVar("R")

_logger = logging.getLogger("natsoc")


@dataclass(slots=True)
class Command(ABC, Generic[R]):
    attempt: Attempt
    """The present one."""
    scope: str
    """Of the key."""
    max_attempts: float
    expect: int | Expect | None
    attempts: int = field(default=0, init=False)
    """One that used the cache is not counted, so that the cache never changes an answer."""

    async def run(self) -> R:
        """Load, decide, commit; and again, if an aggregate has changed meanwhile."""
        while True:
            attempt, refusal, conflict = self.attempt, None, None
            try:
                await self.decide()
            except Exception as error:
                refusal = error
            self.attempts += not attempt.used_cache

            if attempt.events and not refusal and not attempt.first_write:
                try:
                    end, duplicate = await attempt.commit(self.scope)
                except Conflict as error:
                    conflict = attempt.aggregates[error.filter]
                except InvalidInput as error:  # Too many events, say: a refusal like any other.
                    refusal = error
                else:
                    return await self.duplicate(end) if duplicate else self.result(end)

            moved = conflict or await self.find_moved()
            if moved and self._may_retry(conflict is not None):
                await self.pause(moved, conflict is not None)
                self._next_attempt()
                continue

            now = moved and await self.reload(moved)
            if end := await self.find_duplicate():
                return await self.duplicate(end)
            if moved and now and (conflict or not self.last_answer_stands):
                raise self.exhausted(moved, now.stored.tip.version)
            if refusal:
                raise refusal
            return self.result(0)

    last_answer_stands: ClassVar[bool] = True
    """Whether the last attempt's refusal or no-op is reported although the aggregate has moved."""
    backoff: ClassVar[Backoff] = AFTER_CONFLICT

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
        return self.attempt.first_write[1].end if self.attempt.first_write else 0

    async def find_moved(self) -> Aggregate | None:
        return await self.attempt.find_moved()

    async def reload(self, old: Aggregate) -> Aggregate:
        """Read an aggregate again, without deciding."""
        self._next_attempt()
        return await self.attempt.load(cast(States[Any, Any], old.states), old.id, old.filter)

    async def pause(self, moved: Aggregate, after_conflict: bool) -> None:
        """With a version to expect, the next attempt only finds out which error to raise."""
        if after_conflict and not isinstance(self.expect, int):
            _logger.debug("deciding again after a conflict on %s", moved.filter)
            self.attempt.session.telemetry.count("retries")
            if self.attempts:
                await self.backoff.pause(self.attempts, self.attempt.deadline.remaining / 4)

    def exhausted(self, moved: Aggregate, version: int) -> NatsocError:
        store, expected = moved.codec.store, moved.stored.tip.version
        if isinstance(self.expect, int):
            check_version(store, moved.id, moved.filter, self.expect, version)
        limit = "attempts" if self.attempts >= self.max_attempts else "the log's timeout"
        return Conflict(
            f"{self.describe_attempts(moved)}, so nothing was stored; try later, or raise {limit}",
            filter=moved.filter,
            expected=expected,
            actual=version,
            aggregate_id=moved.id,
        )

    def describe_attempts(self, moved: Aggregate) -> str:
        during = f"each of {self.attempts} attempts" if self.attempts > 1 else "the 1 attempt"
        return f"another writer changed {moved.codec.store} {moved.id!r} during {during}"

    def _may_retry(self, after_conflict: bool) -> bool:
        if self.attempt.used_cache and not after_conflict:
            return True  # A refusal on a stale cache must never stand.
        deadline = self.attempt.deadline
        return self.attempts < self.max_attempts and deadline.remaining > 2 * deadline.margin

    def _next_attempt(self) -> None:
        last = self.attempt
        self.attempt = Attempt(last.session, last.key, last.deadline, earlier=last.aggregates)
