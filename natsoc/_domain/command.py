"""The one command loop. `append`, `execute` and `atomically` each supply its steps."""

import asyncio
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from time import monotonic
from typing import ClassVar, Generic, TypeVar

from natsoc._domain import submit
from natsoc._domain.aggregate import Aggregate
from natsoc._domain.attempt import Attempt
from natsoc._domain.expect import Expect, check_version
from natsoc._domain.submit import Moved, Overtaken
from natsoc._domain.turns import too_late
from natsoc._errors import Conflict, InvalidInput, NatsocError, Unavailable
from natsoc._telemetry import logger
from natsoc._time import AFTER_CONFLICT, Backoff

R = TypeVar("R")


@dataclass(slots=True)
class Command(ABC, Generic[R]):
    attempt: Attempt  # the present one
    scope: str
    """Of the key: the aggregate, or for a unit the whole stream."""
    max_attempts: float
    expect: int | Expect | None
    filter: str
    """Of its aggregate. Empty for a unit, which may load any."""
    fresh_attempts: int = field(default=0, init=False)
    """Neither the cache nor this process's other commands change an answer, so an attempt that
    fails because of them is not counted."""
    _overtaken_on: frozenset[str] = field(default=frozenset(), init=False)
    last_answer_stands: ClassVar[bool] = True
    """Whether the last attempt's refusal or no-op is reported although an aggregate has moved."""
    backoff: ClassVar[Backoff] = AFTER_CONFLICT

    async def run(self) -> R:
        attempt, caller = self.attempt, self.attempt.caller
        try:
            if attempt.session.admission.must_wait:
                await attempt.session.admission.wait(attempt.deadline)
            if self.filter and not (turn := attempt.chain(self.filter).turn).try_take(caller):
                await turn.take(caller, self.filter, attempt.deadline)
            return await self._loop()
        finally:
            caller.leave_all()
            for chain in attempt.chains.values():
                chain.release()

    async def _loop(self) -> R:
        """Load, decide, commit; and again, if an aggregate has changed meanwhile."""
        while True:
            attempt, refusal = self.attempt, None
            try:
                await self.prepare()
            except Exception as error:
                refusal = error
            try:
                if attempt.event_count and refusal is None and not attempt.key_found_in:
                    try:
                        end, duplicate = await submit.commit(
                            attempt.session,
                            attempt.aggregates,
                            attempt.key,
                            self.scope,
                            attempt.deadline,
                            attempt.caller,
                            not attempt.used_cache,
                        )
                    except InvalidInput as error:  # Too many events, say: a refusal like any other.
                        refusal = error
                    else:
                        return await self.duplicate(end) if duplicate else self.result(end)
                await self.check()
                failure = None
            except (Overtaken, Moved) as error:
                failure = error.with_traceback(None)
            attempt.caller.leave_all()
            if failure is None or not self._may_retry(failure):
                return await self._end_without_write(refusal, failure)
            if isinstance(failure, Overtaken):
                await self._after_overtaking(failure)
            else:
                await self._after_move(failure)

    async def _end_without_write(
        self, refusal: Exception | None, failure: Overtaken | Moved | None
    ) -> R:
        """As a duplicate, out of attempts, refused, or with nothing to store: in that order."""
        moved = failure and failure.aggregates[0]
        if moved and isinstance(failure, Overtaken) and self.fresh_attempts < self.max_attempts:
            raise too_late(moved.filter, self.attempt.deadline)
        reloaded = moved and await self.restart_with(moved)  # Its new events may have the key.
        if end := await self.find_duplicate():
            self.attempt.session.note_write(end)
            return await self.duplicate(end)
        was_stored = isinstance(failure, Moved) and not failure.by_conflict
        if moved and reloaded and not (was_stored and self.last_answer_stands):
            raise self.exhausted(moved, reloaded.version)
        if refusal is not None:
            raise refusal
        return self.result(0)

    @abstractmethod
    async def prepare(self) -> None:
        """Load and decide, through `self.attempt`: add events to it, or raise a refusal."""

    @abstractmethod
    def result(self, end: int) -> R:
        """`end` is the last sequence of the commit, or 0 if there was nothing to store."""

    @abstractmethod
    async def duplicate(self, end: int) -> R:
        """The result of a repeat, whose key's first commit ends at `end`."""

    async def find_duplicate(self) -> int:
        """Where an earlier commit under the key ends; 0 if there is none."""
        aggregate = self.attempt.key_found_in
        return aggregate.first_write.end if aggregate and aggregate.first_write else 0

    async def check(self) -> None:
        """Raise if an aggregate has changed since it was read. With no write, no guard shows it."""
        attempt = self.attempt
        if attempt.may_be_stale and attempt.aggregates:
            loaded = attempt.aggregates.values()
            await submit.check(attempt.session, loaded, attempt.deadline, attempt.caller)

    async def restart_with(self, old: Aggregate) -> Aggregate:
        """Replace the attempt by one that has only read this aggregate again, as it is stored."""
        found_in, self.attempt = self.attempt.key_found_in, self.attempt.next()
        self.attempt.key_found_in = found_in
        return await self.attempt.load_stored(old)

    def exhausted(self, moved: Aggregate, version: int) -> NatsocError:
        store, id, filter = moved.states.codec.store, moved.id, moved.filter
        if isinstance(self.expect, int):
            check_version(store, id, filter, self.expect, version)
        made = self.fresh_attempts
        during = f"each of {made} attempts" if made > 1 else "the 1 attempt"
        limit = "attempts" if made >= self.max_attempts else "the log's timeout"
        text = f"another writer changed {store} {id!r} during {during}, so nothing was stored"
        text += f"; try later, or raise {limit}"
        if self.max_attempts == math.inf:  # An append at any version never conflicts.
            return Unavailable(text)
        return Conflict(
            text, filter=filter, expected=moved.version, actual=version, aggregate_id=id
        )

    def _may_retry(self, failure: Overtaken | Moved) -> bool:
        attempt, is_rerun = self.attempt, self.attempt.earlier is not None
        if isinstance(failure, Overtaken):
            counts = attempt.caller.was_passed
        else:
            counts = not attempt.used_cache or (is_rerun and failure.aggregates[0].is_fresh)
        attempt.caller.was_passed = False
        if counts:
            self.fresh_attempts += 1
        elif is_rerun:  # Something must bound the attempts that are not counted.
            attempt.deadline = attempt.deadline.later(-attempt.stopped)
        if not counts and isinstance(failure, Moved) and not failure.by_conflict:
            return True  # A refusal on a stale cache must never stand.
        deadline = attempt.deadline
        return self.fresh_attempts < self.max_attempts and deadline.remaining > 2 * deadline.margin

    async def _after_overtaking(self, failure: Overtaken) -> None:
        """The rerun keeps its turns, so it is not overtaken again. All take them in one order."""
        attempt = self.attempt
        self._report_retry(failure.aggregates[0])
        self._overtaken_on |= {aggregate.filter for aggregate in failure.aggregates}
        for filter in sorted(self._overtaken_on):
            await attempt.chain(filter).turn.take(attempt.caller, filter, attempt.deadline)
            attempt.caller.insist(attempt.deadline.seconds / 5)
        self.attempt = attempt.next(may_use_cache=True)

    async def _after_move(self, failure: Moved) -> None:
        """It pauses with the turn, since of this process's commands only one could win."""
        attempt, moved = self.attempt, failure.aggregates[0]
        stale: Collection[str] = {aggregate.filter for aggregate in failure.aggregates}
        await moved.chain.turn.take(attempt.caller, moved.filter, attempt.deadline)
        # With a version to expect, the next attempt only finds out which error to raise.
        if (failure.by_conflict or not self.filter) and not isinstance(self.expect, int):
            self._report_retry(moved)
            if self.fresh_attempts and not moved.chain.steps:
                await self._pause(moved)
                stale = await attempt.find_stale() if len(attempt.aggregates) > 1 else stale
        if not self.filter:
            attempt.caller.insist(attempt.deadline.seconds / 5)
        unmoved = {f for f, each in attempt.aggregates.items() if f not in stale and not each.base}
        self.attempt = attempt.next(unmoved=unmoved)

    def _report_retry(self, moved: Aggregate) -> None:
        logger.debug("deciding again after a conflict on %s", moved.filter)
        self.attempt.session.telemetry.count("retries")

    async def _pause(self, moved: Aggregate) -> None:
        if self.fresh_attempts < 2 or not await self._wait_for_lull(moved):
            await self.backoff.pause(self.fresh_attempts, self.attempt.deadline.remaining / 4)

    async def _wait_for_lull(self, moved: Aggregate) -> bool:
        """A process that keeps an aggregate busy pauses now and then. Returns if there is one."""
        attempt, fairness = self.attempt, self.attempt.session.fairness
        still, changes, since = fairness.pause / 3, 0, 0.0
        # Against a rival that is merely active, the next attempt is quicker than any wait.
        longest = min(fairness.pause * 4 ** min(self.fresh_attempts - 2, 3), fairness.longest_spell)
        give_up = monotonic() + min(longest, attempt.deadline.remaining / 4)
        while (asked := monotonic()) < give_up:
            seen = moved.stored.tip
            moved.stored, _ = await moved.states.at_head(
                attempt.session, moved.id, attempt.deadline, moved.stored, 0
            )
            if moved.stored.tip.sequence != seen.sequence or not changes:
                changes, since = changes + 1, asked
            elif asked - since >= still:
                break
            await asyncio.sleep(still * random.uniform(0.1, 0.5))
        return changes > 1
