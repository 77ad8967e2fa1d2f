"""Whether a command makes another attempt, and what it waits for first."""

import asyncio
import math
import random
from collections.abc import Collection
from dataclasses import dataclass
from time import monotonic

from natsoc._domain.aggregate import Aggregate
from natsoc._domain.attempt import Attempt
from natsoc._domain.submit import Moved, Overtaken
from natsoc._errors import Conflict, NatsocError, Unavailable
from natsoc._telemetry import logger
from natsoc._time import Backoff


@dataclass(slots=True)
class Retries:
    most: float
    backoff: Backoff | None
    """`None` if the next attempt only finds out which error to raise."""
    is_unit: bool
    counted: int = 0
    """Neither the cache nor this process's other commands change an answer, so an attempt that
    fails because of them is not counted."""
    _overtaken_on: frozenset[str] = frozenset()

    def allow(self, attempt: Attempt, failure: Overtaken | Moved) -> bool:
        is_rerun = attempt.earlier is not None
        if isinstance(failure, Overtaken):
            counts = attempt.caller.was_passed
        else:
            counts = not attempt.used_cache or (is_rerun and failure.aggregates[0].is_fresh)
        attempt.caller.was_passed = False
        if counts:
            self.counted += 1
        elif is_rerun:  # Something must bound the attempts that are not counted.
            attempt.deadline = attempt.deadline.later(-attempt.stopped)
        if not counts and isinstance(failure, Moved) and not failure.by_conflict:
            return True  # A refusal on a stale cache must never stand.
        return self.counted < self.most and attempt.deadline.remaining > 2 * attempt.deadline.margin

    def exhausted(self, moved: Aggregate, version: int) -> NatsocError:
        store, id, made = moved.states.codec.store, moved.id, self.counted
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
        if self.is_unit:
            attempt.caller.insist(attempt.deadline.seconds / 5)
        return attempt.next(unmoved={f for f in loaded if f not in stale and not loaded[f].base})

    async def _wait_for_lull(self, attempt: Attempt, moved: Aggregate) -> bool:
        """A process that keeps an aggregate busy pauses now and then. Returns if there is one."""
        session, deadline = attempt.session, attempt.deadline
        pause, spell = session.fairness.pause, session.fairness.longest_spell
        still, changes, since = pause / 3, 0, 0.0
        # Against a rival that is merely active, the next attempt is quicker than a long wait.
        longest = min(pause * 4 ** min(self.counted - 2, 3), spell, deadline.remaining / 4)
        give_up = monotonic() + longest
        while (asked := monotonic()) < give_up:
            seen = moved.stored
            moved.stored, _ = await moved.states.at_head(session, moved.id, deadline, seen, 0)
            if moved.stored.tip.sequence != seen.tip.sequence or not changes:
                changes, since = changes + 1, asked
            elif asked - since >= still:
                break
            await asyncio.sleep(still * random.uniform(0.1, 0.5))
        return changes > 1


def _report(attempt: Attempt, moved: Aggregate) -> None:
    logger.debug("deciding again after a conflict on %s", moved.filter)
    attempt.session.telemetry.count("retries")
