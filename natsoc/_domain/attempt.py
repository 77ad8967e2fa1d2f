"""One attempt of a command: the aggregates that it has loaded, and what it has decided.

For each aggregate, an attempt has one `Step`, which starts from the state after the pending commits
in that aggregate's lane. `take` gives the step at once if the cache is enough. Otherwise `load`
waits for its turn and reads. Both also look for the call's key. `run_decide` then adds events to
the step, and `submit.py` hands the steps to the log.
"""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from inspect import isawaitable
from itertools import count
from operator import attrgetter
from typing import Any, TypeAlias, TypeVar

from natsoc._checks import check_count
from natsoc._domain.clock import Clock
from natsoc._domain.codec import Codec, Draft
from natsoc._domain.event import E, Event, as_list
from natsoc._domain.expect import Expect, check_version
from natsoc._domain.history.isolation import S
from natsoc._domain.history.loading import at_head
from natsoc._domain.history.old_keys import find_old_key
from natsoc._domain.history.states import States
from natsoc._domain.removal import removed
from natsoc._errors import InvalidInput
from natsoc._format.commits import read_stamp
from natsoc._format.events import stored_version
from natsoc._format.keys import Key, KeyedCommit
from natsoc._format.tenants import quoted
from natsoc._log.session import NO_EVENTS, Caller, Lane, Session, Step, View, too_late
from natsoc._reruns import Rerunnable
from natsoc._tasks import wait_at_most
from natsoc._time import Deadline

T = TypeVar("T")
Decision: TypeAlias = Iterable[E] | E | None
Decide: TypeAlias = Callable[[S], Decision[E] | Awaitable[Decision[E]]]

_size = attrgetter("size")
_next_number = count().__next__
_PLAIN_DECISIONS = (list, Event)
"""Testing for these types is much quicker than `isawaitable`."""


@dataclass(slots=True)
class Attempt:
    session: Session
    key: Key | None
    deadline: Deadline
    is_execute: bool = False
    is_unit: bool = False
    number: int = field(default_factory=_next_number)
    """Orders calls by when they began. All attempts of a call have the same number."""
    caller: Caller | None = None
    """The call's place in `Turns`, once it has needed one."""
    earlier: "Mapping[str, Step] | None" = None
    """The steps of the attempt before."""
    fresh: frozenset[str] = frozenset()
    """The filters of the lanes that this call has read, or found current.

    A conflict on one of them is due to a rival, and not to a stale cache.
    """

    steps: dict[str, Step] = field(default_factory=dict)  # by filter
    has_events: bool = False
    must_seal: bool = False
    """Whether the attempt has events for a store with a keyring."""
    key_found_in: Step | None = None
    """The step whose aggregate already has the call's key, if any."""
    first_use: KeyedCommit | Step | None = None
    """The commit that has the key: a stored one, or the step of a pending one."""
    used_cache: bool = False
    """Whether any of the attempt's states came from the cache, wholly or in part."""
    may_be_stale: bool = False
    """Whether a state was not freshly read, or other tasks may have run since the read."""
    closed: bool = False
    """Whether the `work` of a unit has ended. A task that it left running may add nothing more."""

    guards: "list[Step] | None" = None
    """Steps for the aggregates that a unit's `work` has read directly, and not through the unit.

    They join `steps` when `work` has ended.
    """

    clock: Clock | None = None
    """Made when the caller's code first awaits."""
    _loads: int = 0  # under way

    @property
    def first_write(self) -> KeyedCommit | None:
        """The key's first commit, if that is known to be stored."""
        if isinstance(self.first_use, Step):
            return self.first_use.written if self.first_use.end else None
        return self.first_use

    def next(self, fresh: frozenset[str]) -> "Attempt":
        return Attempt(
            self.session,
            self.key,
            self.deadline,
            self.is_execute,
            self.is_unit,
            self.number,
            self.caller,
            self.steps,
            fresh,
        )

    def as_caller(self) -> Caller:
        if self.caller is None:
            self.caller = Caller(self.number, self.is_execute)
        return self.caller

    def check_open(self) -> None:
        if self.closed:
            raise InvalidInput("this unit of work has ended; use it only inside its `work`")

    # Loading

    def take(self, states: States[S, E], id: str, filter: str) -> Step | None:
        """Like `load`, if that needs no read and no wait. Otherwise `None`."""
        session = self.session
        view = states.cached(session, id)
        lane = view.lane if view else session.lanes.get(filter)
        if lane is None or session.turns.is_contested(filter):
            return None
        if states.distrust and states.should_ask_first(lane) and filter not in self.fresh:
            return None
        step = states.next_step(lane, id, view)
        if step is None or (self.key and not self._look_for_key(step, self.key)):
            return None
        self.used_cache = True
        self.may_be_stale = True
        self.steps[filter] = step
        return step

    async def load(self, states: States[S, E], id: str, filter: str, expect: object = None) -> Step:
        """Return a step with the aggregate's state as it will be after its pending commits."""
        self._update_clock(more_loads=1)
        try:
            step = await self._wait_and_read(states, id, self.session.lane(filter), expect == 0)
            if self.key and not self._look_for_key(step, self.key):
                self.session.turns.hold(self.as_caller(), filter)
                await self._search_for_key(step, self.key)
        finally:
            self._update_clock(more_loads=-1)
            # A unit holds a lane only while it loads, since its `work` may be slow.
            if self.is_unit:
                self.session.turns.release(self.as_caller(), filter)
        self.check_open()
        return self.steps.setdefault(filter, step)

    async def load_stored(self, old: Step) -> Step:
        """Read an aggregate again, and leave out what is pending. Nothing is decided on this."""
        states = old.view.owner
        view, deadline = await at_head(states, self.session, old.view.id, self.deadline, old.view)
        self.deadline = max(self.deadline, deadline)
        step: Step = states.step_after(view)
        self.steps[old.lane.filter] = step
        if self.key and not self.key_found_in and not step.is_removed:
            await self._search_for_key(step, self.key)
        return step

    async def load_and_guard(self, states: States[S, E], id: str, at_least: int) -> View:
        """Read an aggregate's stored state for a unit's `work`, and make it a guard of the unit."""
        session = self.session
        lane = session.lane(states.codec.layout.filter(id))
        with self.clock_running():
            # The unit has reserved this lane since its last attempt lost, so no new steps join it
            # and this wait ends.
            while lane.writes and self.earlier and lane.filter in self.earlier:
                await self._wait_for_a_step(lane)
            view, deadline = await at_head(states, session, id, self.deadline, at_least=at_least)
            self.deadline = max(self.deadline, deadline)
        if not self.closed:
            guard = states.step_after(view)
            if lane.writes or not view.is_at_tip:
                guard.overtake()
            self.guards = self.guards or []
            self.guards.append(guard)
            self.fresh |= {lane.filter}
        return view

    def close(self) -> None:
        """Note that the `work` of a unit has ended, and add its `guards` to `steps`."""
        self.may_be_stale = True
        self.closed = True
        for guard in self.guards or ():
            step = self.steps.setdefault(guard.lane.filter, guard)
            if guard.is_overtaken:
                step.changes = min(step.changes, guard.changes)

    def _earlier_view(self, states: States[S, E], filter: str) -> View | None:
        step = self.earlier.get(filter) if self.earlier else None
        return step.view if step and step.view.owner is states else None

    async def _wait_and_read(
        self, states: States[S, E], id: str, lane: Lane, expects_new: bool
    ) -> Step:
        """Wait for the call's turn and read, until the lane can give a step.

        The call holds the lane while it reads, so that the calls behind it need not read too.
        """
        session = self.session
        caller = self.as_caller()
        read = None
        is_fresh = False
        while True:
            if session.turns.is_contested(lane.filter):
                await session.turns.wait(caller, lane.filter, self.deadline)
            view = states.cached(session, id) or self._earlier_view(states, lane.filter)
            if read and read.is_at_tip and not (view and view.is_at_tip):
                view = read
            may_use = read or lane.filter in self.fresh or not states.should_ask_first(lane)
            step = states.next_step(lane, id, view) if may_use else None
            if step:
                break
            session.turns.hold(caller, lane.filter)
            if lane.is_busy:
                await self._wait_for_a_step(lane)
            elif not read and self._is_likely_new(states, lane, expects_new):
                read, is_fresh = await self._read_new(states, id, lane)
            else:
                read = await self._read(states, id, lane, view)
                is_fresh = True
        if read and is_fresh and step.base is None and step.tip.sequence >= read.tip.sequence:
            self.fresh |= {lane.filter}
        else:
            self.used_cache = True
            self.may_be_stale = True
        return step

    async def _wait_for_a_step(self, lane: Lane) -> None:
        seconds = self.deadline.remaining - self.deadline.margin
        if seconds <= 0:
            raise too_late(lane.filter, self.deadline)
        await wait_at_most(lane.next_end(), seconds)

    def _is_likely_new(self, states: States[S, E], lane: Lane, expects_new: bool) -> bool:
        if self.earlier or lane.tip.sequence or self.session.era.newest(lane.filter):
            return False
        return expects_new or states.are_mostly_new

    async def _read_new(self, states: States[S, E], id: str, lane: Lane) -> tuple[View, bool]:
        """Read an aggregate that is probably new, by counting its events.

        Returns its view, and whether the server was asked for this call.
        """
        session = self.session
        era = session.era
        session.stream.check_guard_filter(lane.filter)
        must_ask = not session.absences.was_just_empty(lane.filter)
        if must_ask:
            with session.admission:
                is_empty = await session.absences.is_empty(lane.filter, self.deadline)
            if not is_empty:
                return await self._read(states, id, lane, None), True
        await states.codec.check_new(session, id, self.deadline)
        self.may_be_stale = True  # A count is not as fresh as a read.
        view = states.empty(lane, id, era)
        lane.note_read(NO_EVENTS, era, NO_EVENTS)
        states.keep(view)
        return view, must_ask

    async def _read(self, states: States[S, E], id: str, lane: Lane, known: View | None) -> View:
        seemed_current = known and known.is_at_tip and not lane.is_stale
        before = lane.tip.sequence
        self.used_cache |= known is not None
        view, deadline = await at_head(states, self.session, id, self.deadline, known)
        self.deadline = max(self.deadline, deadline)
        states.new_in_a_row = 0 if view.tip.version else states.new_in_a_row + 1
        if seemed_current and view.tip.sequence != before:
            states.note_stale()
        return view

    def _look_for_key(self, step: Step, key: Key) -> bool:
        """Look for the key in memory. Returns false if the stored history must be searched too."""
        if step.is_removed:  # Its keys have ended with it.
            return True
        keys = step.view.keys
        first = step.lane.writes.get(key.id) or keys.find(key.id)
        if first:
            self.key_found_in = step
            self.first_use = first
            return True
        return not keys.may_be_older(key)

    async def _search_for_key(self, step: Step, key: Key) -> None:
        self.may_be_stale = True
        first, deadline = await find_old_key(self.session, step.view, key, self.deadline)
        self.deadline = max(self.deadline, deadline)
        if first:
            self.key_found_in = step
            self.first_use = first

    async def read_commit(self, end: int) -> KeyedCommit:
        """Describe the commit that ends at `end`, for a repeat that only the server noticed.

        If that commit has been deleted, the result has version 0 and no events.
        """
        record = await self.session.reader.record_at(end, self.deadline, end)
        version = stored_version(record) if record else None
        if not record or not version:
            return KeyedCommit(0, 0, end)
        stamp = read_stamp(record)
        return KeyedCommit(version, stamp.size if stamp else 0, end)

    # Deciding

    async def run_decide(
        self, step: Step, decide: Decide[Any, E], expect: int | Expect | None, headers: str
    ) -> list[E]:
        """Add the events of `decide(state)` to the step, and return them."""
        states: States[Any, E] = step.view.owner
        id = step.view.id
        before = step.state
        if step.is_removed:
            raise removed(states.codec.store, id)
        if expect is not None:
            check_version(states.codec.store, id, step.lane.filter, expect, step.version)
        with Rerunnable(self.session):
            decision = decide(before.lend())
            if not isinstance(decision, _PLAIN_DECISIONS) and isawaitable(decision):
                self.may_be_stale = True
                if self.is_execute:
                    self.session.turns.begin_async_decide(self.as_caller(), step.lane.filter)
                decision = await self.with_clock_stopped(decision)
                self.check_open()
        if step.state is not before or step.is_removed:
            raise InvalidInput(
                f"two commands ran on {states.codec.store} {quoted(id)} at once; await each in turn"
            )
        events = as_list(decision)
        if events:
            drafts = []
            for event in events:
                drafts.append(states.codec.encode(id, event, headers))
            after = states.apply(before, drafts)
            if not after.is_frozen:
                after.copy_ahead()  # Nothing may fail once the events are stored.
            step.state = after
            self.add_events(step, drafts)
        return events

    async def remove(self, step: Step, expect: int | Expect | None, headers: str) -> None:
        """Add `Removed` to the step, unless its aggregate is removed already."""
        codec: Codec[Any] = step.view.owner.codec
        if step.is_removed:
            return
        check_version(codec.store, step.view.id, step.lane.filter, expect, step.version)
        draft = await self.draft_own_event(step, codec.new_removal(), headers, removes=True)
        if step.is_removed:  # by another task of this unit
            return
        self.add_events(step, [draft])
        step.is_removed = True

    async def draft_own_event(
        self, step: Step, event: Event, headers: str, *, removes: bool
    ) -> Draft:
        """Encode `Removed` or `Erased`.

        These events lack the attributes that a layout may put in a subject, and the stream may
        accept only some values there. So the draft takes those of the aggregate's newest event.
        """
        codec: Codec[Any] = step.view.owner.codec
        draft = codec.encode(step.view.id, event, headers, removes=removes)
        if not codec.layout.attributes:
            return draft
        if step.drafts:
            other = step.drafts[-1].subject
        elif step.base and step.base.drafts:
            other = step.base.drafts[-1].subject
        else:
            with self.clock_running():
                _, newest = await self.session.head(step.lane.filter, self.deadline)
            self.check_open()
            other = newest.subject if newest else ""
        return replace(draft, subject=codec.layout.with_attributes_of(draft.subject, other))

    def add_events(self, step: Step, drafts: Sequence[Draft]) -> None:
        step.drafts = [*step.drafts, *drafts] if step.drafts else drafts
        step.sizes += tuple(map(_size, drafts))
        step.version += len(drafts)
        self.has_events = True
        if step.view.owner.codec.sealing:
            self.must_seal = True

    # The clock

    async def with_clock_stopped(self, callers_code: Awaitable[T]) -> T:
        """Await the caller's code. Only the time of its loads counts against the timeout."""
        if self.clock is None:
            self.clock = Clock()
        if self.clock.in_callers_code:
            return await callers_code
        self.clock.in_callers_code = True
        self._update_clock()
        try:
            return await callers_code
        finally:
            self.clock.in_callers_code = False
            self._update_clock()

    @contextmanager
    def clock_running(self) -> Iterator[None]:
        """Count the block against the timeout: it is natsoc's own read, inside a unit's `work`."""
        self._update_clock(more_loads=1)
        try:
            yield
        finally:
            self._update_clock(more_loads=-1)

    def _update_clock(self, more_loads: int = 0) -> None:
        self._loads += more_loads
        if self.clock:
            pause = self.clock.update(self._loads)
            if pause:
                self.deadline = self.deadline.later(pause)


def check_command(decide: object, expect: int | Expect | None = None) -> None:
    if not callable(decide):
        raise InvalidInput(
            f"decide must be a function from the state to events, not {type(decide).__name__}"
        )
    if expect is not None:
        check_expect(expect)


def check_expect(expect: int | Expect | None) -> None:
    if expect is not None and not isinstance(expect, Expect):
        check_count("expect", expect)


def check_attempts(attempts: int | None) -> int | None:
    return None if attempts is None else check_count("attempts", attempts, least=1)
