"""Deriving every aggregate's value again after the code has changed, while new events go on.

A refresh goes through the ids in order, a few at a time, and the checkpoint's `stale_from` says how
far it has got. Each value is computed as of the checkpoint. It is then stored between two jobs,
unless a job has stored a newer value meanwhile.

Aggregates that fail are put aside until the end, and are then tried together, since their new
values may only have clashed with old ones, as in a unique column. Only then does a failure count.
"""

import math
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from time import monotonic, time_ns
from typing import Any

from natsoc._domain.listing import list_ids
from natsoc._domain.store import EventStore
from natsoc._errors import DecodeError, NatsocError, Unavailable
from natsoc._exposure import keepable
from natsoc._format.checkpoints import Stuck, describe_error
from natsoc._format.record import Record
from natsoc._format.tenants import as_text, quoted
from natsoc._leases.lease import Deposed
from natsoc._projections.definition import LOOK_AHEAD, Stopped
from natsoc._projections.folding import Derived, Folding
from natsoc._projections.parking import Reason
from natsoc._projections.term import Term
from natsoc._telemetry import logger
from natsoc._time import AFTER_HANDLER_FAILURE

_AT_ONCE = 256


class Refresh:
    """One term's part of a refresh. The runner drives it through the `Chores` protocol."""

    def __init__(
        self,
        term: Term,
        store: EventStore[Any],
        folding: Folding[Any, Any],
        replace: Callable[[list[Derived], Any, bool], Awaitable[list[Derived]]],
        stored_ids: Callable[[], Awaitable[list[str]]],
        stale_from: str,
    ) -> None:
        self._term = term
        self._store = store
        self._folding = folding
        self._replace = replace
        self._stored_ids = stored_ids
        self._stale_from = stale_from
        self._ids: list[str] | None = None
        """The ids from the first stale one on, in falling order. `None` until they are listed."""
        self._stale: set[str] = set()
        self._untried: list[str] = []  # in falling order
        self._attempts: dict[str, int] = {}
        """The attempts of each id that is put aside. The one that has waited longest is first."""
        self._failures = 0  # in a row
        self._due = -math.inf
        logger.info("%s is refreshed, since its code has changed", term.definition.title)

    def details(self) -> dict[str, object]:
        """The checkpoint's fields that say how far the refresh has got."""
        if self._ids is None:
            return {"stale_from": self._stale_from}
        while self._ids and self._ids[-1] not in self._stale:
            self._ids.pop()
        if self._ids:
            return {"stale_from": as_text(self._ids[-1])}
        return {"stale_from": None, "is_of_a_copy": False}

    def note_fresh(self, ids: Iterable[str]) -> None:
        """Note that the present code has stored the values of these ids."""
        self._stale.difference_update(ids)

    @property
    def seconds_to_next(self) -> float:
        return self._due - monotonic()

    def take(self) -> Callable[[], Coroutine[Any, Any, None]] | None:
        if self.seconds_to_next > 0:
            return None
        self._due = math.inf
        return self._go_on

    async def _go_on(self) -> None:
        term = self._term
        failure: tuple[Exception, Stuck | None] | None = None
        try:
            if self._ids is None:
                await self._list()
            else:
                failure = await self._refresh_some()
        except (Deposed, Stopped):
            raise
        except Exception as error:
            term.state.check_connected()
            failure = keepable(error), None
            why = describe_error(failure[0])
            logger.warning("the refresh of %s will try again: %s", term.definition.title, why)
        if failure:
            self._failures += 1
            term.health.note(self, *failure)
            self._due = monotonic() + AFTER_HANDLER_FAILURE.seconds(self._failures - 1)
        else:
            self._failures = 0
            term.health.clear(self)
            self._due = -math.inf if self._stale else math.inf

    async def _list(self) -> None:
        term = self._term
        ids = set()
        if term.lease.stored.is_of_a_copy and not term.definition.allow_gaps:
            ids.update(await self._stored_ids())  # An aggregate may have been cut out of the copy.
        try:
            async for id in list_ids(self._store._codec, term.session, None):
                ids.add(id)
        except DecodeError as error:  # It comes last, for events that no id leads to.
            logger.error("the refresh of %s passes over some: %s", term.definition.title, error)
        self._stale = {id for id in ids if as_text(id) >= self._stale_from}
        self._ids = sorted(self._stale, key=as_text, reverse=True)
        self._untried = self._ids.copy()

    async def _refresh_some(self) -> tuple[Exception, Stuck] | None:
        """Refresh the next few ids, or at the end those put aside. Returns the first failure."""
        if self._untried:
            failed = await self._refresh(self._untried[-_AT_ONCE:])
            del self._untried[-_AT_ONCE:]
            self._attempts |= {each.id: 0 for each in failed}
            return None
        self._attempts = {id: count for id, count in self._attempts.items() if id in self._stale}
        failed = await self._refresh(list(self._attempts)[:LOOK_AHEAD])
        failures = []
        for each in failed:
            if failure := await self._recover(each):
                failures.append(failure)
        return failures[0] if failures else None

    async def _refresh(self, ids: list[str]) -> list[Derived]:
        """Derive and store the values of these ids. Returns the values that have failed."""
        term = self._term
        stored = term.lease.stored
        ends = {each.full_id: each.sequences[0] - 1 for each in stored.parked}
        wanted = [(id, ends.get(id, stored.sequence)) for id in ids if id in self._stale]
        return await self._store_values(await self._folding.as_of(wanted))

    async def _store_values(self, values: list[Derived]) -> list[Derived]:
        """Store the values, and return those that have failed.

        A transaction can also fail as a whole, as on a deferred constraint. For ids that were put
        aside, the values are then tried in halves, to find the one at fault.
        """
        term = self._term
        try:
            return await self._step(values)
        except Deposed:
            raise
        except Exception as error:
            if not values or not term.state.store.transactional:
                raise
            async with term.state.step_lock:
                await term.lease.write()  # which raises if the database is to blame
            if self._untried or len(values) == 1:
                return [each._replace(error=error) for each in values]
        half = len(values) // 2
        return await self._store_values(values[:half]) + await self._store_values(values[half:])

    async def _step(self, values: list[Derived]) -> list[Derived]:
        term = self._term
        async with term.state.step_lock, term.strategy.slot:
            if not term.may_work:
                return []
            values = [each for each in values if each.id in self._stale]
            async with term.state.store.step(term.lease, self.details) as target:
                failed = await self._replace(values, target, not self._untried)
            self.note_fresh({each.id for each in values} - {each.id for each in failed})
        return failed

    async def _recover(self, failed: Derived) -> tuple[Exception, Stuck] | None:
        """Deal with a failed value as with a failed event: log it, and ask `on_error`.

        Returns the failure, or `None` if the aggregate is skipped or parked.
        """
        assert failed.error is not None
        term = self._term
        definition = term.definition
        id = failed.id
        error = keepable(failed.error)
        attempt = self._attempts.pop(id) + 1
        self._attempts[id] = attempt  # It goes to the end of the queue.
        why = describe_error(error)
        trace = error if attempt == 1 else None
        where = f"{definition.title} failed to refresh {quoted(id)}"
        logger.error("%s, attempt %d: %s", where, attempt, why, exc_info=trace)
        stuck = Stuck(0, self._store._layout.filter(id), time_ns())
        earlier = term.health.failure_of(self)
        if earlier and earlier.stuck:
            stuck = Stuck(0, stuck.subject, earlier.stuck.since)
        record = failed.record or await self._newest_handled(id)
        if record is None or isinstance(failed.error, Unavailable):
            return error, stuck
        if await definition.ask_on_error(error, record, attempt) == "skip":
            logger.warning("%s does not refresh %s", definition.title, quoted(id))
        elif not self._park(id, record, Reason(why, attempt)):
            return error, stuck
        self._stale.discard(id)
        return None

    async def _newest_handled(self, id: str) -> Record | None:
        """The event to blame for an aggregate that cannot be loaded: its newest.

        `None` if that event is beyond the checkpoint, since its own job will meet the failure.
        """
        session = self._term.session
        with suppress(NatsocError):
            sequence, record = await session.head(
                self._store._layout.filter(id), session.deadline()
            )
            return record if sequence <= self._term.lease.stored.sequence else None
        return None

    def _park(self, id: str, record: Record, reason: Reason) -> bool:
        """Park the aggregate's last event if `park_after` says so. Returns whether one is parked.

        Nothing more is needed then, since the retry of a parked event stores the value.
        """
        term = self._term
        park_after = term.definition.park_after
        key = self._store.name, id
        if key in term.schedule.parking.by_aggregate:
            return True
        if not park_after or reason.attempts < park_after or id not in self._stale:
            return False
        return term.schedule.park_earlier(key, record, reason, monotonic(), time_ns())
