"""A timer's firings: by the clock for as long as it holds the lease, or up to a given time."""

import math
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from functools import partial
from time import monotonic, time_ns
from typing import Any

from natsoc._errors import OutcomeUnknown, Unavailable
from natsoc._exposure import as_raised, keepable
from natsoc._format.checkpoints import Stuck, describe_error
from natsoc._format.tenants import quoted
from natsoc._format.times import to_nanoseconds
from natsoc._projections.term import Term
from natsoc._tasks import run_together
from natsoc._telemetry import logger
from natsoc._time import AFTER_OUTAGE, Backoff
from natsoc._workflows.agenda import Agenda
from natsoc._workflows.index import Index
from natsoc._workflows.rule import Rule

AFTER_FAILURE = Backoff(0.05, 60)
_CLOCK_SECONDS = 1.0
"""How often the clock is read while a deadline is pending, since it can be set forward."""


class Firings:
    """Starts a look at each aggregate that is due. The runner drives it as one term's `Chores`."""

    def __init__(self, term: Term, rule: Rule[Any], agenda: Agenda, index: Index) -> None:
        self._term = term
        self._rule = rule
        self._agenda = agenda
        self._index = index

    @property
    def seconds_to_next(self) -> float:
        seconds = self._agenda.pause_ends - monotonic()
        time = self._next_time
        if time < math.inf:
            seconds = min(seconds, (time - time_ns()) / 1e9, _CLOCK_SECONDS)
        return seconds

    def take(self) -> Callable[[], Coroutine[Any, Any, None]] | None:
        self._agenda.end_pauses(monotonic(), time_ns())
        time = self._next_time
        if time > time_ns():
            return None
        id = self._agenda.take(time)
        return None if id is None else partial(self._look, id, time)

    @property
    def _next_time(self) -> float:
        """When the next look is due.

        Nothing is due until the index has caught up, or the oldest deadline might not fire first.
        """
        return self._agenda.next_due if self._term.state.reached >= self._term.head else math.inf

    async def _look(self, id: str, time: float) -> None:
        term = self._term
        async with term.state.step_lock:
            if not term.may_work:
                return
            revision = self._index.revisions.get(id)
            try:
                fired, due = await self._rule.look(id, datetime.now(UTC))
                if revision and due is None and not fired:  # No event may come to remove its entry.
                    await self._index.swap(id, None, revision, term.session.deadline())
            except Exception as error:
                term.state.check_connected()
                self._fail(id, keepable(error), time)
            else:
                self._agenda.finish(id, due)
                term.health.clear(id)

    def _fail(self, id: str, error: Exception, time: float) -> None:
        term = self._term
        attempt = self._agenda.failures.get(id, 0) + 1
        where = f"{term.definition.title} failed on {quoted(id)}"
        trace = error if attempt == 1 else None
        logger.error("%s, attempt %d: %s", where, attempt, describe_error(error), exc_info=trace)
        is_outage = isinstance(error, Unavailable | OutcomeUnknown)
        if is_outage and term.lease.overdue:  # No chore starts until the outage has ended.
            self._agenda.fail_in_place(id, time)
        else:
            pause = (AFTER_OUTAGE if is_outage else AFTER_FAILURE).seconds(attempt - 1)
            self._agenda.fail(id, monotonic() + pause)
        # Any number of aggregates can be failing, and a traceback would keep its frames alive.
        as_raised(error).__traceback__ = None
        earlier = term.health.failure_of(id)
        filter = self._rule.repository.store._layout.filter(id)
        term.health.note(id, error, earlier.stuck if earlier else Stuck(0, filter, time_ns()))


async def fire_all(
    rule: Rule[Any], agenda: Agenda, now: datetime, failures: dict[str, Exception]
) -> int:
    """Fire what is due at `now`, and return the number of firings. Errors go into `failures`.

    Aggregates fire in the order of their times. Only those with equal times fire concurrently.
    """

    async def look(id: str) -> bool:
        fired = False
        due = None
        try:
            fired, due = await rule.look(id, now)
        except Exception as error:
            failures[id] = error
        agenda.finish(id, due)
        return fired

    count = 0
    while agenda.next_due <= to_nanoseconds(now):
        time = agenda.next_due
        ids = list(iter(partial(agenda.take, time), None))  # until `take` gives `None`
        outcomes = await run_together(look(id) for id in ids)
        count += outcomes.count(True)
    return count
