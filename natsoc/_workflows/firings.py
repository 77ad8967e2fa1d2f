"""A timer's firings: by the clock for as long as it holds the lease, or up to a given time."""

import math
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from functools import partial
from time import time_ns
from typing import Any

from natsoc._errors import OutcomeUnknown, Unavailable
from natsoc._exposure import as_raised, keepable
from natsoc._format.checkpoints import Stuck
from natsoc._format.times import to_nanoseconds
from natsoc._leases.lease import Lease
from natsoc._projections.jobs import Item
from natsoc._projections.state import ProjectionState
from natsoc._tasks import run_together
from natsoc._telemetry import logger
from natsoc._time import AFTER_OUTAGE, Backoff
from natsoc._workflows.agenda import Agenda
from natsoc._workflows.index import Index, TimerStore
from natsoc._workflows.rule import Rule

AFTER_FAILURE = Backoff(0.025, 60)


class Firings:
    """One term's. The dispatcher runs them, beside the job that keeps the index."""

    def __init__(self, rule: Rule[Any], state: ProjectionState, lease: Lease, slots: int) -> None:
        assert isinstance(state.store, TimerStore)
        self._rule = rule
        self._state = state
        self._store = state.store
        self._lease = lease
        self._index = Index(state.store, lease)
        self._agenda = Agenda(slots)
        self._head = math.inf
        """Nothing fires until the index has reached this, or the oldest might not be first."""

    async def load(self) -> None:
        async for id, due, revision in self._store.entries(self._lease.stored.beat):
            self._index.revisions[id] = revision
            self._agenda.set(id, due)
        session = self._state.session
        self._head, _ = await session.head(">", session.deadline())

    async def update(self, events: list[Item]) -> None:
        """The projection's handler."""
        newest = {event.aggregate[1]: event.record.sequence for event in events}
        due_after = partial(self._rule.due_after, self._state.session)
        found = await run_together(due_after(id, sequence) for id, sequence in newest.items())
        times = dict(zip(newest, found, strict=True))
        for id, due in times.items():
            self._agenda.set(id, due)
        await self._index.write(times)

    @property
    def seconds_to_next(self) -> float:
        if self._state.reached < self._head:
            return math.inf
        return (self._agenda.next_due - time_ns()) / 1e9

    def take(self) -> Callable[[], Coroutine[Any, Any, None]] | None:
        time = self._agenda.next_due
        id = self._agenda.take(time) if self.seconds_to_next <= 0 else None
        return None if id is None else partial(self._look, id, time)

    @property
    def failure(self) -> tuple[Exception, Stuck] | None:
        for id, (error, _, since) in self._agenda.failing.items():
            return error, Stuck(0, self._rule.repository.store.filter(id), since)
        return None

    async def _look(self, id: str, time: float) -> None:
        revision = self._index.revisions.get(id)
        try:
            fired, due = await self._rule.look(id, datetime.now(UTC))
            if revision and due is None and not fired:  # No event may come to remove its entry.
                await self._index.swap(id, None, revision, self._state.session.deadline())
        except Exception as error:
            self._state.check_connected()
            self._fail(id, keepable(error), time)
        else:
            self._agenda.finish(id, due)

    def _fail(self, id: str, error: Exception, time: float) -> None:
        """It goes behind all that is due after a pause, so failures cannot take every slot."""
        attempt, name = self._agenda.attempt(id), self._state.name
        trace = error if attempt == 1 else None
        logger.error(
            "timer %s failed on %r, attempt %d: %r", name, id, attempt, error, exc_info=trace
        )
        is_outage = isinstance(error, Unavailable | OutcomeUnknown)
        if not (is_outage and self._lease.overdue):  # Then all wait, and this one keeps its place.
            time = time_ns() + (AFTER_OUTAGE if is_outage else AFTER_FAILURE).seconds(attempt) * 1e9
        # Any number of aggregates can be failing, and a traceback would keep its frames alive.
        as_raised(error).__traceback__ = None
        self._agenda.fail(id, error, time_ns(), time)


async def fire_all(
    rule: Rule[Any], agenda: Agenda, now: datetime, failures: dict[str, Exception]
) -> int:
    """Fire what is due at `now`, and add to `failures`. Only ties are fired at once."""

    async def look(id: str) -> bool:
        fired, due = False, None
        try:
            fired, due = await rule.look(id, now)
        except Exception as error:
            failures[id] = error
        agenda.finish(id, due)
        return fired

    count = 0
    while (time := agenda.next_due) <= to_nanoseconds(now):
        count += sum(await run_together(map(look, iter(partial(agenda.take, time), None))))
    return count
