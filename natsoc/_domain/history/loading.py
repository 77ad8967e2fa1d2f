"""Bringing a repository's view of an aggregate up to its head.

Each load asks the leader for the head itself, since only that makes the load fresh. Fetching and
folding the new events is done by one task for the lane. Other loads join that task, and it goes on
if the call that started it is cancelled.
"""

import asyncio
from collections.abc import Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from natsoc._domain.event import E
from natsoc._domain.history.events import AggregateHistory, Events, open_history
from natsoc._domain.history.isolation import Isolated, S
from natsoc._domain.history.states import States
from natsoc._domain.history.tip import Numbered
from natsoc._domain.history.tips import Tips
from natsoc._domain.personal.sealing import NO_SECRETS, Secrets
from natsoc._errors import HistoryLost, Unavailable
from natsoc._format.removals import is_removal
from natsoc._log.session import NO_EVENTS, KeyIndex, Lane, Session, Tip, View, collect_keys
from natsoc._tasks import background_task, wake
from natsoc._time import Deadline

_record = itemgetter(1)
_SLICE = 500
"""After folding this many events, a load lets other tasks run."""
_LONG_FOLD = 1000
"""After folding more events than this, a command gets a new deadline for its write."""


async def at_head(
    states: States[Any, Any],
    session: Session,
    id: str,
    deadline: Deadline,
    known: View | None = None,
    at_least: int = 0,
) -> tuple[View, Deadline]:
    """Return the aggregate's present view, and the deadline, which a long history renews.

    It folds on from the cached view, from `known` or from a snapshot. The result includes
    everything up to the sequence `at_least`.
    """
    with session.telemetry.span("load", states.codec.store, id), session.admission:
        view = states.cached(session, id) or known
        lane = view.lane if view else session.lane(states.codec.layout.filter(id))
        lanes_tip = lane.tip
        views_tip = view.tip if view else None
        if view is None and states.snapshots:
            blank = states.empty(lane, id, session.era)
            async with background_task(states.snapshots.load(session, blank, deadline)) as saved:
                history = await open_history(session, lane.filter, deadline, at_least)
                view = await saved
            views_tip = view.tip if view else None
        else:
            history = await open_history(session, lane.filter, deadline, at_least)
        if view and view.era is not history.era:
            view = None

        await states.codec.check_found(session, id, history.head, deadline)

        load = _Load(states, id, lane, lanes_tip, history)
        # A commit of this process may have been stored since the head was asked for.
        is_ahead = view and view.tip is not views_tip and view.tip.sequence >= load.head
        if view and (is_ahead or view.tip.is_at(history.head)):
            session.telemetry.received(())
            load.keep(view)
        elif history.is_removed:  # It has no state, so nothing else is read.
            view = states.empty(lane, id, history.era)
            view.tip = await history.tip()
            load.keep(view)
        elif isinstance(states, Tips):
            view = await states.read(lane, id, view, history)
            load.keep(view)
        else:
            view = await load.catch_up(view)
        if states.snapshots:
            await states.snapshots.save_if_due(session, view, history.deadline)
        return view, history.deadline


@dataclass(slots=True)
class _Load:
    """One call's load of one aggregate, from the moment that its head is known."""

    states: States[Any, Any]
    id: str
    lane: Lane
    lanes_tip: Tip
    """The lane's tip from before the head was asked for."""
    history: AggregateHistory
    task: "asyncio.Task[View]" = field(init=False)
    is_folding: bool = False
    """Whether all its events have been fetched. Other loads then wait for it with no limit."""

    @property
    def head(self) -> int:
        return self.history.head.sequence if self.history.head else 0

    def keep(self, view: View) -> None:
        if view.era is self.history.session.era:
            view.era.note_newest(self.lane.filter, view.tip.sequence)
            self.lane.note_read(view.tip, view.era, self.lanes_tip)
            self.states.keep(view)

    async def catch_up(self, view: View | None) -> View:
        session = self.history.session
        if not self.head:
            session.telemetry.received(())
            self.states.forget(self.id)
            view = self._empty()
            self.keep(view)
            return view
        # Pending steps move a cached view on as they are stored, so this works from a copy.
        if view:
            view = view.moved_to(view.tip, view.state)
        while other := self.lane.loads.get(self.states):
            joined = await self._join(other)
            if joined and joined.era is self.history.era:
                if joined.tip.sequence >= self.head:
                    self.keep(joined)
                    return joined
                view = joined.moved_to(joined.tip, joined.state)

        self.lane.loads[self.states] = self
        self.task = session.connection.start_task(self._read(view), "natsoc load", copy_context())
        ended = self.task.get_loop().create_future()
        self.task.add_done_callback(lambda task: self._end(ended))
        await ended
        if self.task.cancelled():
            raise Unavailable(f"{self.lane.filter} was not read, as the connection is closed")
        return self.task.result()

    def _end(self, ended: "asyncio.Future[None]") -> None:
        del self.lane.loads[self.states]
        if not self.task.cancelled() and self.task.exception() is None:
            self.keep(self.task.result())
        wake(ended)

    async def _join(self, other: "_Load") -> View | None:
        """Wait for another load, and return its view, or `None` if it fails.

        When the other load gets a new deadline for its progress, this one gets the same.
        """
        own = self.history
        while True:
            before = other.history.deadline
            seconds = None if other.is_folding else own.deadline.remaining
            await asyncio.wait([other.task], timeout=seconds)
            if other.history.deadline is not before:
                own.deadline = max(own.deadline, other.history.deadline)
            elif own.deadline.passed and not other.is_folding:
                raise Unavailable(f"{own.filter} was not read in time; try later")
            if other.task.done():
                has_failed = other.task.cancelled() or other.task.exception()
                return None if has_failed else other.task.result()

    async def _read(self, view: View | None) -> View:
        try:
            return await self._read_on(view)
        except HistoryLost:
            if self.states.reads_events:
                raise
        # An append needs no state, so a gap does not stop it.
        return await self._fold_on(None, await self.history.what_is_left(), NO_SECRETS)

    async def _read_on(self, view: View | None) -> View:
        history = self.history
        while part := await history.next_part(view.tip if view else NO_EVENTS):
            if self._has_erasure(part):
                break
            view = await self._fold_on(view, part, await self._unseal(part))
        new = await history.since(view.tip) if view else None
        if new is None or self._has_erasure(new):
            self.states.forget(self.id)
            view = None
            new = await history.between(0)
        is_long = len(new.records) > _LONG_FOLD
        self.is_folding = is_long  # Waiting for the keys of a few events is no progress.
        secrets = await self._unseal(new)
        self.is_folding = True
        view = await self._fold_on(view, new, secrets)
        if is_long:
            history.deadline = history.session.deadline()
        return view

    def _empty(self) -> View:
        return self.states.empty(self.lane, self.id, self.history.era)

    def _has_erasure(self, new: Events) -> bool:
        """Whether `new` has an `Erased`. If so, an earlier state may hold erased values."""
        codec = self.states.codec
        if not codec.sealing or not self.states.reads_events:
            return False
        return any(codec.erasure_in(record) for _, record in new.records)

    async def _unseal(self, new: Events) -> Mapping[int, Secrets]:
        session = self.history.session
        records = list(map(_record, new.records))
        session.telemetry.received(records)
        if not self.states.reads_events:
            return NO_SECRETS
        return await self.states.codec.unseal(session, records, self.history.deadline, to_head=True)

    async def _fold_on(
        self, view: View | None, new: Events, secrets: Mapping[int, Secrets]
    ) -> View:
        states = self.states
        if view is None or not view.tip.version:  # Any history can follow an empty one.
            view = self._empty()
        # The aggregate was removed after its head was read.
        if new.tip.is_removed:
            return view.moved_to(new.tip, view.state)
        state = await _evolve(states, view.state, new.records, secrets, view.keys)
        return view.moved_to(states.tip_after(view.tip, new), states.isolate(state, view.state))


async def replay(
    states: States[S, E],
    session: Session,
    records: Sequence[Numbered],
    deadline: Deadline,
) -> S:
    """The state after the first part of a history. From its `Removed` on, nothing is folded."""
    secrets = await states.codec.unseal(session, [record for _, record in records], deadline)
    earlier = [numbered for numbered in records if not is_removal(numbered[1])]
    return await _evolve(states, states.initial(), earlier, secrets, None)


async def _evolve(
    states: States[S, E],
    start: Isolated[S],
    records: Sequence[Numbered],
    secrets: Mapping[int, Secrets],
    keys: KeyIndex | None,
) -> S:
    state = start.lend()
    decode = states.codec.decode
    after = states.fold.after
    removed = states.codec.removed
    for first in range(0, len(records), _SLICE):
        if first:
            await asyncio.sleep(0)
        some = records[first : first + _SLICE]
        if states.reads_events:
            for _, record in some:
                event = decode(record, secrets.get(record.sequence) if secrets else None)
                # Another program may have written more events after `Removed`.
                if event is None or type(event) is removed:
                    continue
                try:
                    state = after(state, event)
                except Exception as error:
                    error.add_note(f"in evolve, at sequence {record.sequence} on {record.subject}")
                    raise
        if keys:
            collect_keys(keys.latest, some, keys.takes_generated)
            keys.trim()
    return state
