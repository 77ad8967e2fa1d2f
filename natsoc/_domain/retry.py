"""Whether a command makes another attempt, and what it waits for first."""

import math
from dataclasses import dataclass

from natsoc._domain.attempt import Attempt
from natsoc._domain.submit import Moved, Overtaken
from natsoc._errors import Conflict, NatsocError, Unavailable
from natsoc._format.tenants import own_id, quoted
from natsoc._log.session import Step, too_late
from natsoc._telemetry import logger
from natsoc._time import AFTER_CONFLICT

_FREE_RERUNS = 10
"""How many attempts beyond its limit a call makes before its own code's time counts."""


@dataclass(slots=True)
class Retries:
    """Counts the failed attempts of one call, and holds them to its limit and its timeout."""

    most: int | None
    """The limit on counted attempts. With `None`, the call tries until its timeout."""
    expects_version: bool
    """Whether `expect` is a version. The next attempt then only finds out which error to raise."""
    made: int = 0
    counted: int = 0
    """The attempts that were lost to another writer, on a state that this call had read.

    An attempt that fails because of the cache, or of this process's other commands, is not counted,
    so that neither changes a call's answer.
    """
    _lost_turns: int = 0

    @property
    def are_used_up(self) -> bool:
        return self.counted >= (self.most or math.inf)

    def allow(self, attempt: Attempt, failure: Overtaken | Moved, was_check: bool) -> bool:
        """Count a failed attempt, and return whether another may follow."""
        self.made += 1
        was_read = any(step.lane.filter in attempt.fresh for step in failure.steps)
        counts = isinstance(failure, Moved) and was_read
        if counts:
            self.counted += 1

        # So that the loop ends, the time of the caller's own code is counted after a while.
        free_attempts = self.most + _FREE_RERUNS if self.most else 1
        deadline = attempt.deadline
        if attempt.clock and self.made > free_attempts:
            deadline = deadline.later(-attempt.clock.stopped)
        if isinstance(failure, Moved) and was_check and not counts:
            if deadline.passed:  # A refusal on a stale cache must never stand.
                raise too_late(failure.steps[0].lane.filter, deadline)
        elif self.are_used_up or deadline.remaining <= 2 * deadline.margin:
            return False
        attempt.deadline = deadline
        return True

    async def next_attempt(self, attempt: Attempt, failure: Overtaken | Moved) -> Attempt:
        """Return the next attempt, with a turn reserved on the aggregates that it will need.

        Those are the aggregates that this attempt lost, and all its others that have events.
        """
        session = attempt.session
        caller = attempt.as_caller()
        lost = [step.lane.filter for step in failure.steps]
        logger.debug("deciding again after a conflict on %s", lost[0])
        session.telemetry.count("retries")
        has_rival = isinstance(failure, Moved) and not self.expects_version
        # One stale state is no sign that a rival is still at work.
        is_contested = has_rival and (self.counted > 0 or self.made > 1)
        lost_its_turn = has_rival and caller.is_public
        others = [filter for filter, step in attempt.steps.items() if step.base or step.tip.version]
        caller.is_public |= is_contested
        caller.is_contested |= is_contested or isinstance(failure, Overtaken)
        session.turns.lose(caller, lost + others)

        fresh = attempt.fresh
        if isinstance(failure, Moved):
            for step in failure.steps:
                if step.lane.filter not in fresh:
                    step.view.owner.note_stale()
            if failure.others_hold:
                fresh = frozenset(attempt.steps)
        if lost_its_turn:  # The rival does not yield, or the announcement did not reach it.
            self._lost_turns += 1
            to_spare = attempt.deadline.remaining - 2 * attempt.deadline.margin
            await AFTER_CONFLICT.pause(self._lost_turns - 1, max(to_spare, 0) / 4)
        return attempt.next(fresh.difference(lost))

    def exhausted(self, lost: Step, version: int, is_append: bool) -> NatsocError:
        """The error for a call that has run out of attempts or of time.

        `version` is the present version of the aggregate that it lost.
        """
        id = lost.view.id
        name = f"{lost.view.owner.codec.store} {quoted(id)}"
        if not self.counted:  # The change may be this process's own, whose outcome was unknown.
            return Unavailable(
                f"the cached state of {name} was out of date, with no time left to decide again, "
                "so nothing was stored; try later"
            )
        during = f"each of {self.counted} attempts" if self.counted > 1 else "the 1 attempt"
        limit = "attempts" if self.are_used_up else "the log's timeout"
        text = (
            f"another writer changed {name} during {during}, so nothing was stored; try later, or "
            f"raise {limit}"
        )
        if is_append:  # An append at any version never conflicts.
            return Unavailable(text)
        expected = lost.version - len(lost.drafts)
        return Conflict(
            text,
            filter=lost.lane.filter,
            expected=expected,
            actual=version,
            aggregate_id=own_id(id),
        )
