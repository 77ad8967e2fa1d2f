"""Commands on several aggregates, stored together or not at all."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from inspect import isawaitable
from typing import Any, Generic, TypeVar
from uuid import UUID

from natsoc._checks import check_count
from natsoc._domain.append import position_of
from natsoc._domain.codec import Draft
from natsoc._domain.event import E
from natsoc._domain.expect import Expect, check_expect, expected, meets
from natsoc._domain.history.events import HistoryReader
from natsoc._domain.history.isolation import S
from natsoc._domain.history.snapshots import Written
from natsoc._domain.history.states import Folded, State, States
from natsoc._domain.history.tip import conflict
from natsoc._domain.repository import (
    Decide,
    Executed,
    Loaded,
    Repository,
    check_decide,
    has_time_to_retry,
    pause_after_conflict,
    run_decide,
    states_of,
)
from natsoc._domain.turns import staggered
from natsoc._errors import Conflict, InvalidInput
from natsoc._format.events import encode_metadata
from natsoc._format.ids import Id, id_text
from natsoc._format.keys import STREAM_SCOPE, Key, make_key
from natsoc._format.tokens import Position
from natsoc._log.log import Log
from natsoc._log.session import Session
from natsoc._time import Deadline

T = TypeVar("T")


class Committed(Generic[T]):
    """What `atomically` did. `position` is `None` if there was nothing to store."""

    __slots__ = ("_value", "duplicate", "position")

    def __init__(self, _value: tuple[T] | None, position: Position | None, /) -> None:
        self._value = _value
        self.position = position
        self.duplicate = _value is None

    @property
    def value(self) -> T:
        """What `work` returned."""
        if self._value is None:
            raise InvalidInput(
                "this call was a duplicate, and the first call's value was not stored; check "
                ".duplicate, and load what you need"
            )
        return self._value[0]

    def __repr__(self) -> str:
        return (
            f"<Committed {'duplicate' if self.duplicate else repr(self.value)} {self.position!r}>"
        )


@dataclass(slots=True)
class _Touched:
    """An aggregate that a unit has loaded, with the events that it means to add."""

    states: States[Any, Any]
    id: str
    base: Folded[Any]
    state: State[Any]
    drafts: list[Draft] = field(default_factory=list)

    @property
    def version(self) -> int:
        return self.base.tip.version + len(self.drafts)


class UnitOfWork:
    """What the `work` of `atomically` loads and changes aggregates through."""

    def __init__(self, _attempt: "_Attempt", /) -> None:
        self._attempt = _attempt

    async def load(self, repository: Repository[S, E], id: Id) -> Loaded[S]:
        """The state with this unit's own events. The unit commits only if no other changes it."""
        touched = await self._attempt.touch(repository, id)
        position = position_of(self._attempt.session, touched.base.tip)
        return Loaded(state=touched.state.lend(), version=touched.version, position=position)

    async def execute(
        self,
        repository: Repository[S, E],
        id: Id,
        decide: Decide[S, E],
        *,
        expect: int | Expect | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Executed[S, E]:
        """Add the events of `decide(state)` to the unit. Until it commits they have no position."""
        attempt, expect = self._attempt, check_expect(expect)
        check_decide(decide)
        encode_metadata(metadata)
        text = encode_metadata({**attempt.metadata, **(metadata or {})})
        touched = await attempt.touch(repository, id)
        codec, id, version = touched.states.codec, touched.id, touched.version
        if not meets(version, expect):
            raise conflict(codec.store, id, codec.layout.filter(id), expected(expect), version)
        events = await run_decide(decide, touched.state.lend(), None)
        attempt.check_open()
        if touched.version != version:
            raise InvalidInput(
                f"two commands ran on {codec.store} {id!r} at once; await each in turn"
            )
        drafts = [codec.encode(id, event, text) for event in events]
        state = touched.states.apply(touched.state, drafts)
        result = state.lend()
        touched.state = state
        touched.drafts += drafts
        return Executed(
            state=result, events=events, version=touched.version, position=None, duplicate=False
        )


class _Attempt:
    """One run of `work`, and the commit that follows from it."""

    def __init__(
        self,
        log: Log,
        session: Session,
        key: Key | None,
        metadata: Mapping[str, Any],
        deadline: Deadline,
        *,
        trust_cache: bool,
    ) -> None:
        self.session = session
        self.metadata = metadata
        self.used_cache = False
        self.moved = ""
        """The filter of an aggregate that changed under this attempt."""
        self._log = log
        self._key = key
        self._deadline = deadline
        self._trust_cache = trust_cache
        self._touched: dict[str, _Touched] = {}
        self._open = True

    def check_open(self) -> None:
        if not self._open:
            raise InvalidInput("this unit of work has ended; use it only inside its `work`")

    async def touch(self, repository: Repository[S, E], id: Id) -> _Touched:
        self.check_open()
        if not isinstance(repository, Repository) or repository.store.log is not self._log:
            raise InvalidInput(
                "a unit takes only repositories that are on the Log given to atomically"
            )
        states, id = states_of(repository), id_text(id)
        filter = states.codec.layout.filter(id)
        if filter not in self._touched:
            base = states.cached(self.session, id) if self._trust_cache else None
            self.used_cache |= base is not None
            if base is None:
                with self._deadline.counting(True):
                    base = await states.fresh(self.session, id, self._deadline)
                self.check_open()
            self._touched.setdefault(filter, _Touched(states, id, base, base.state))
        if self._touched[filter].states is not states:
            raise InvalidInput(f"a unit reaches {filter} through one repository only")
        return self._touched[filter]

    async def run(self, work: Callable[[UnitOfWork], Awaitable[T]]) -> Committed[T] | None:
        """The outcome, or `None` if something that it rested on has `moved`."""
        try:
            try:
                with self._deadline.counting(False):
                    if not isawaitable(running := work(UnitOfWork(self))):
                        raise InvalidInput("work must be an async function of the unit")
                    value = await running
            finally:
                self._open = False
        except Exception:
            if (duplicate := await self._check()) or self.moved:
                return duplicate
            raise
        if not any(touched.drafts for touched in self._touched.values()) or self._in_histories():
            return await self._check() or (None if self.moved else Committed((value,), None))
        try:
            return await self._commit(value)
        except Conflict as error:
            self.moved = error.filter
            return None

    async def conflict(self) -> Committed[Any]:
        """Raise the conflict in versions, unless the fresh history shows the key after all."""
        touched = self._touched[self.moved]
        version, store = touched.base.tip.version, touched.states.codec.store
        touched.base = await touched.states.fresh(self.session, touched.id, self._deadline)
        if end := await self._end_in_histories():
            return self._duplicate(end)
        raise conflict(store, touched.id, self.moved, version, touched.base.tip.version)

    async def _commit(self, value: T) -> Committed[T]:
        session, deadline = self.session, self._deadline
        changed = [touched for touched in self._touched.values() if touched.drafts]
        entries = [e for t in changed for e in t.base.tip.entries(session.stream, t.drafts)]
        guards = {filter: touched.base.tip.sequence for filter, touched in self._touched.items()}
        commit, (end, repeated) = await session.write(
            entries, guards, self._key, STREAM_SCOPE, deadline
        )
        if repeated:
            return self._duplicate(end)
        behind = len(entries)
        for t in changed:
            behind -= len(t.drafts)
            await t.states.stored(
                session, t.id, t.base, t.drafts, t.state, commit, end, deadline, behind
            )
        return Committed((value,), session.position(end))

    async def _check(self) -> Committed[Any] | None:
        """With no write, no guard vouches for what was read: look at the heads and the key."""
        session, touched = self.session, self._touched
        heads = await session.heads(list(touched), self._deadline)
        stale = (
            f
            for f, (head, _) in zip(touched, heads, strict=True)
            if head != touched[f].base.tip.sequence
        )
        self.moved = next(stale, "")
        end = 0 if self.moved else await self._end_in_histories()
        if self._key and not end:
            end = await session.find_key(self._key, None, self._deadline)
        return self._duplicate(end) if end else None

    def _in_histories(self) -> tuple[str, Written] | None:
        """The filter of an aggregate that has a commit under the key, and that commit."""
        for filter, touched in self._touched.items():
            if self._key and (first := touched.base.keys.get(self._key.id)):
                return filter, first
        return None

    async def _end_in_histories(self) -> int:
        if not (found := self._in_histories()):
            return 0
        filter, first = found
        history = await HistoryReader.open(self.session, filter, self._deadline)
        await history.written(first.version, 1)
        return first.end

    def _duplicate(self, end: int) -> Committed[Any]:
        self.session.note_write(end)
        return Committed(None, self.session.position(end))


async def atomically(
    log: Log,
    work: Callable[[UnitOfWork], Awaitable[T]],
    *,
    key: str | UUID | None = None,
    metadata: Mapping[str, Any] | None = None,
    attempts: int = 10,
) -> Committed[T]:
    """Run `work(unit)` and store all its events in one commit; after a conflict, run it again.

    Every aggregate that it loaded is guarded, also one that it only read. A `key` is kept for good.
    """
    if not isinstance(log, Log) or not callable(work):
        raise InvalidInput("atomically takes a Log and an async function: atomically(log, work)")
    session, parsed = log._connected(), make_key(key, STREAM_SCOPE)
    check_count("attempts", attempts, least=1)
    encode_metadata(metadata)
    # Refuse a stream without markers before `work` has run.
    if parsed and parsed.permanent:
        session.stream.marker("key")
    deadline = session.deadline()
    with session.telemetry.span("atomically"):
        attempt = _Attempt(log, session, parsed, metadata or {}, deadline, trust_cache=True)
        committed = await attempt.run(work)
        # An attempt that rests on the cache is free: the cache must not change the answer.
        for tried in range(0 if attempt.used_cache else 1, attempts):
            if committed or not has_time_to_retry(deadline):
                break
            await pause_after_conflict(session, attempt.moved, tried, deadline)
            async with staggered(session, attempt.moved, deadline):
                attempt = _Attempt(
                    log, session, parsed, metadata or {}, deadline, trust_cache=False
                )
                committed = await attempt.run(work)
        return committed or await attempt.conflict()
