"""Aggregates as states, and the commands that change them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from inspect import isawaitable, iscoroutinefunction
from typing import Any, Generic, NamedTuple, TypeAlias
from uuid import UUID

from natsoc._checks import check_count
from natsoc._domain.append import position_of
from natsoc._domain.codec import Draft
from natsoc._domain.event import E, as_list
from natsoc._domain.expect import Expect, check_expect, expected, meets
from natsoc._domain.history.events import HistoryReader
from natsoc._domain.history.isolation import S
from natsoc._domain.history.snapshots import Snapshots, SnapshotStore, Written
from natsoc._domain.history.states import Folded, State, States
from natsoc._domain.history.tip import conflict
from natsoc._domain.store import EventStore, codec_of, commands_of, read_records
from natsoc._errors import Conflict, InvalidInput
from natsoc._format.commits import read_stamp
from natsoc._format.events import encode_metadata, stored_version
from natsoc._format.ids import Id, id_text
from natsoc._format.keys import Key, make_key
from natsoc._format.tokens import Position
from natsoc._log.session import Session
from natsoc._time import Deadline, jitter

Decision: TypeAlias = Iterable[E] | E | None
Decide: TypeAlias = Callable[[S], Decision[E] | Awaitable[Decision[E]]]

_logger = logging.getLogger("natsoc")


@dataclass(frozen=True, slots=True, kw_only=True)
class Loaded(Generic[S]):
    """An aggregate's `state` at `version`. `position` is its last event's, if it has one."""

    state: S
    version: int
    position: Position | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Executed(Generic[S, E]):
    """What a command did. For a `duplicate`, all but `state` describe the key's first write."""

    state: S
    events: list[E]
    version: int
    position: Position | None
    duplicate: bool


class Repository(Generic[S, E]):
    """A store's aggregates as states: `initial()`, then `evolve(state, event)` for each event.

    A command is tried up to `attempts` times. The latest `cache` aggregates are kept in memory.
    """

    def __init__(
        self,
        store: EventStore[E],
        *,
        initial: Callable[[], S],
        evolve: Callable[[S, E], S],
        attempts: int = 10,
        cache: int = 1024,
        snapshots: Snapshots[S] | None = None,
    ) -> None:
        codec = codec_of(store)
        if not callable(initial) or not callable(evolve):
            raise InvalidInput("initial and evolve must be functions: initial=Order, not Order()")
        if iscoroutinefunction(initial) or iscoroutinefunction(evolve):
            raise InvalidInput("initial and evolve must not be async; do any I/O in decide")
        if not isinstance(snapshots, Snapshots | None):
            raise InvalidInput(f"snapshots takes Snapshots(YourState), not {snapshots!r:.60}")
        saved = SnapshotStore(snapshots, store.name) if snapshots else None
        self._store = store
        self._attempts = check_count("attempts", attempts, least=1)
        self._states = States(codec, initial, evolve, check_count("cache", cache), saved)
        self._turns = commands_of(store)

    @property
    def store(self) -> EventStore[E]:
        return self._store

    async def load(
        self, id: Id, *, until: int | datetime | None = None, at_least: Position | None = None
    ) -> Loaded[S]:
        """The state now, or as of the version or time `until`."""
        session, id = self._store.log._connected(), id_text(id)
        if until is not None:
            version, records = await read_records(self._store, id, 0, until, None, at_least)
            position = records[-1][1].position if records else None
            return Loaded(state=self._states.replay(records), version=version, position=position)
        now = await self._states.fresh(
            session, id, session.deadline(), session.stream.check_position(at_least)
        )
        position = position_of(session, now.tip)
        return Loaded(state=now.state.lend(), version=now.tip.version, position=position)

    async def execute(
        self,
        id: Id,
        decide: Decide[S, E],
        *,
        key: str | UUID | None = None,
        expect: int | Expect | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Executed[S, E]:
        """Store the events that `decide(state)` returns; after a conflict, decide again.

        `decide` refuses by raising, and may run more than once. With a version as `expect`, any
        other version is a `Conflict`. A repeat of `key` on this aggregate stores nothing.
        """
        session, id = self._store.log._connected(), id_text(id)
        filter, deadline = self._states.codec.layout.filter(id), session.deadline()
        command = _Command(
            session,
            self._states,
            id,
            filter,
            make_key(key, filter),
            check_expect(expect),
            encode_metadata(metadata),
            self._attempts,
            deadline,
        )
        check_decide(decide)
        if filter in self._turns.holders and self._turns.holders[filter] is asyncio.current_task():
            raise InvalidInput(
                f"a decide for {filter} calls execute on that same aggregate, which would wait for "
                "itself; return those events instead"
            )
        with session.telemetry.span("execute", self._store.name, id):
            await self._turns.take(filter, deadline)
            try:
                return await command.run(decide)
            finally:
                self._turns.give_up(filter)


class _Change(NamedTuple, Generic[S, E]):
    """A decision, checked and ready to be stored."""

    events: list[E]
    drafts: list[Draft]
    state: State[S]
    result: S
    """The caller's copy of `state`, made now because nothing may fail once the write is stored."""


@dataclass(slots=True)
class _Command(Generic[S, E]):
    session: Session
    states: States[S, E]
    id: str
    filter: str
    key: Key | None
    expect: int | Expect | None
    metadata: str | None
    attempts: int
    deadline: Deadline
    attempt: int = 0
    """0 while it rests on the cache. That try is free, so the cache cannot change the answer."""

    async def run(self, decide: Decide[S, E]) -> Executed[S, E]:
        base = self.states.cached(self.session, self.id)
        if base is None or self._first_write(base):
            base = await self._load(base)
        while not (first := self._first_write(base)):
            try:
                change = await self._decide(decide, base)
            except Exception:
                if not (now := await self._if_outdated(base)):
                    raise
                base = now
                continue
            if change.drafts:
                try:
                    return await self._write(base, change)
                except Conflict:
                    base = await self._after_conflict(base)
            elif now := await self._if_outdated(base):
                base = now
            else:
                return self._result(base, change)
        return await self._duplicate(base, first)

    async def _load(self, known: Folded[S] | None) -> Folded[S]:
        self.attempt += 1
        return await self.states.fresh(self.session, self.id, self.deadline, known=known)

    def _first_write(self, base: Folded[S]) -> Written | None:
        return base.keys.get(self.key.id) if self.key else None

    async def _decide(self, decide: Decide[S, E], base: Folded[S]) -> _Change[S, E]:
        if not meets(base.tip.version, self.expect):
            raise self._conflict(expected(self.expect), base)
        events = await run_decide(decide, base.state.lend(), self.deadline)
        drafts = [self.states.codec.encode(self.id, event, self.metadata) for event in events]
        state = self.states.apply(base.state, drafts)
        return _Change(events, drafts, state, state.lend())

    async def _write(self, base: Folded[S], change: _Change[S, E]) -> Executed[S, E]:
        session, deadline, drafts = self.session, self.deadline, change.drafts
        entries = base.tip.entries(session.stream, drafts)
        guard = {self.filter: base.tip.sequence}
        commit, (end, repeated) = await session.write(
            entries, guard, self.key, self.filter, deadline, recognise=False
        )
        if repeated:
            now = await self._load(base)
            return await self._duplicate(now, self._first_write(now) or await self._written_at(end))
        now = await self.states.stored(
            session, self.id, base, drafts, change.state, commit, end, deadline
        )
        return self._result(now, change)

    async def _if_outdated(self, base: Folded[S]) -> Folded[S] | None:
        """What to decide on instead, if anything. No guard vouches for a refusal or a no-op."""
        again = self.attempt == 0 or self._may_retry()
        now = await self._load(base)
        moved = now.tip.sequence != base.tip.sequence
        return now if moved and (again or self._first_write(now)) else None

    async def _after_conflict(self, base: Folded[S]) -> Folded[S]:
        again = self._may_retry()
        if again and not isinstance(self.expect, int):
            await pause_after_conflict(self.session, self.filter, self.attempt, self.deadline)
        now = await self._load(base)
        if again or self._first_write(now):
            return now
        raise self._conflict(base.tip.version, now)

    def _may_retry(self) -> bool:
        return self.attempt < self.attempts and has_time_to_retry(self.deadline)

    def _conflict(self, version: int | None, now: Folded[S]) -> Conflict:
        return conflict(self.states.codec.store, self.id, self.filter, version, now.tip.version)

    def _result(self, now: Folded[S], change: _Change[S, E]) -> Executed[S, E]:
        return Executed(
            state=change.result,
            events=change.events,
            version=now.tip.version,
            position=position_of(self.session, now.tip),
            duplicate=False,
        )

    async def _written_at(self, end: int) -> Written:
        """The duplicate window knows a key that a snapshot has dropped, or a purge has erased."""
        record = await self.session.record_at(end, self.deadline, end)
        stamp, version = (read_stamp(record), stored_version(record)) if record else (None, None)
        return Written(version or 0, stamp.size if stamp and version else 0, end)

    async def _duplicate(self, now: Folded[S], first: Written) -> Executed[S, E]:
        if first.version > now.tip.version:  # A later load, in another task, has shown the key.
            now = await self._load(now)
        history = await HistoryReader.open(self.session, self.filter, self.deadline)
        records = await history.written(first.version, first.length)
        decoded = [self.states.codec.decode(record) for record in records]
        end = records[-1].sequence if records else first.end
        self.session.note_write(end)
        return Executed(
            state=now.state.lend(),
            events=[event for event in decoded if event is not None],
            version=first.version,
            position=self.session.position(end),
            duplicate=True,
        )


def states_of(repository: Repository[S, E]) -> States[S, E]:
    return repository._states


def check_decide(decide: object) -> None:
    if not callable(decide):
        raise InvalidInput(
            f"decide must be a function from the state to events, not {type(decide).__name__}"
        )


async def run_decide(decide: Decide[S, E], state: S, deadline: Deadline | None) -> list[E]:
    decision = decide(state)
    if type(decision) is not list and isawaitable(decision):
        if deadline is None:
            return as_list(await decision)
        with deadline.counting(False):
            return as_list(await decision)
    return as_list(decision)


def has_time_to_retry(deadline: Deadline) -> bool:
    return deadline.remaining > 2 * deadline.margin


async def pause_after_conflict(
    session: Session, filter: str, attempt: int, deadline: Deadline
) -> None:
    _logger.debug("deciding again after a conflict on %s", filter)
    session.telemetry.count("retries")
    if attempt:
        await asyncio.sleep(min(jitter(attempt, 0.002, 1), deadline.remaining / 4))
