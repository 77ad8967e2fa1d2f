"""Whether a command makes another attempt, and what it waits for first."""

import asyncio
import math
import random
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic

from natsoc._domain.aggregate import Aggregate
from natsoc._domain.attempt import Attempt
from natsoc._domain.submit import Moved, Overtaken
from natsoc._errors import Conflict, NatsocError, Unavailable
from natsoc._telemetry import logger
from natsoc._time import Backoff

_FREE_RERUNS = 10
"""After so many attempts that are not counted, the time of the caller's own code is."""


@dataclass(slots=True)
class Retries:
    most: float
    backoff: Backoff | None
    """`None` if the next attempt only finds out which error to raise."""
    is_unit: bool
    counted: int = 0
    """Neither the cache nor this process's other commands change an answer, so an attempt that
    fails because of them is not counted."""
    _uncounted: int = 0
    _overtaken_on: frozenset[str] = frozenset()
    _began: float = field(default_factory=monotonic)

    def allow(self, attempt: Attempt, failure: Overtaken | Moved) -> bool:
        is_rerun = attempt.earlier is not None
        if isinstance(failure, Overtaken):
            counts = attempt.caller.was_passed
        else:
            counts = not attempt.used_cache or (is_rerun and failure.aggregates[0].is_fresh)
        attempt.caller.was_passed = False
        if counts:
            self.counted += 1
        elif (uncounted := self._uncounted + 1) <= _FREE_RERUNS:
            self._uncounted = uncounted
        else:
            attempt.deadline = attempt.deadline.later(-attempt.stopped)
        if not counts and isinstance(failure, Moved) and not failure.by_conflict:
            return True  # A refusal on a stale cache must never stand.
        return self.counted < self.most and attempt.deadline.remaining > 2 * attempt.deadline.margin

    def exhausted(self, moved: Aggregate, version: int) -> NatsocError:
        store, id, made = moved.states.codec.store, moved.id, self.counted
        if not made:  # The change may be this process's own, whose outcome was unknown.
            return Unavailable(
                f"the cached state of {store} {id!r} was out of date, with no time left to decide "
                "again, so nothing was stored; try later"
            )
        during = f"each of {made} attempts" if made > 1 else "the 1 attempt"
        limit = "attempts" if made >= self.most else "the log's timeout"
        text = f"another writer changed {store} {id!r} during {during}, so nothing was stored"
        text += f"; try later, or raise {limit}"
        if self.most == math.inf:  # An append at any version never conflicts.
            return Unavailable(text)
        filter, expected = moved.filter, moved.version
        return Conflict(text, filter=filter, expected=expected, actual=version, aggregate_id=id)

    async def after_overtaking(self, attempt: Attempt, failure: Overtaken) -> Attempt:
        """The rerun keeps its turns, so it is not overtaken again. All take them in one order."""
        _report(attempt, failure.aggregates[0])
        self._overtaken_on |= {aggregate.filter for aggregate in failure.aggregates}
        for filter in sorted(self._overtaken_on):
            await attempt.chain(filter).turn.take(attempt.caller, filter, attempt.deadline)
            attempt.caller.insist(attempt.deadline.seconds / 5)
        return attempt.next(may_use_cache=True)

    async def after_move(self, attempt: Attempt, failure: Moved) -> Attempt:
        """It pauses with the turn, since of this process's commands only one could win."""
        moved, loaded = failure.aggregates[0], attempt.aggregates
        stale: Collection[str] = {aggregate.filter for aggregate in failure.aggregates}
        await moved.chain.turn.take(attempt.caller, moved.filter, attempt.deadline)
        if self.backoff and (failure.by_conflict or self.is_unit):
            _report(attempt, moved)
            if self.counted and not moved.chain.steps:
                if self.counted < 2 or not await self._wait_for_lull(attempt, moved):
                    await self.backoff.pause(self.counted, attempt.deadline.remaining / 4)
                stale = await attempt.find_stale() if len(loaded) > 1 else stale
        unmoved = {f for f in loaded if f not in stale and not loaded[f].base}
        if self.is_unit:  # Its `work` may be slow, and so runs without the turn.
            if moved.filter not in unmoved and not moved.chain.steps:
                with suppress(Exception):  # If `work` loads it again, it gets the error itself.
                    await attempt.refresh(moved)
                    unmoved.add(moved.filter)
            attempt.caller.leave_all()
        return attempt.next(unmoved=unmoved)

    async def _wait_for_lull(self, attempt: Attempt, moved: Aggregate) -> bool:
        """A process that keeps an aggregate busy pauses now and then. Returns if there is one."""
        session, deadline = attempt.session, attempt.deadline
        pause, spell = session.fairness.pause, session.fairness.longest_spell
        changes, since = 0, 0.0
        # Against a rival that is merely active, the next attempt is quicker than a long wait.
        longest = min(pause * 4 ** min(self.counted - 2, 3), spell, deadline.remaining / 4)
        give_up = monotonic() + longest
        while (asked := monotonic()) < give_up:
            seen = moved.stored
            await attempt.refresh(moved)
            if moved.stored.tip.sequence != seen.tip.sequence or not changes:
                changes, since = changes + 1, asked
            # Of several rivals, one that has waited for some spells goes first.
            elif asked - since >= pause * (0.3 if asked - self._began > 10 * pause else 0.6):
                break
            await asyncio.sleep(pause * random.uniform(0.03, 0.15))
        return changes > 1


def _report(attempt: Attempt, moved: Aggregate) -> None:
    logger.debug("deciding again after a conflict on %s", moved.filter)
    attempt.session.telemetry.count("retries")
