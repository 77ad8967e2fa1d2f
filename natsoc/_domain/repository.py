"""Aggregates as states, and the commands that change them."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from inspect import iscoroutinefunction
from typing import Any, Generic
from uuid import UUID

from natsoc._checks import check_count
from natsoc._domain.aggregate import Aggregate
from natsoc._domain.attempt import Attempt, Decide, check_command
from natsoc._domain.command import Command
from natsoc._domain.context import event_headers
from natsoc._domain.event import E
from natsoc._domain.expect import Expect
from natsoc._domain.history.events import read_whole_commit
from natsoc._domain.history.fold import Fold
from natsoc._domain.history.isolation import Isolated, S, Trusted
from natsoc._domain.history.snapshots import Snapshots, SnapshotStore
from natsoc._domain.history.states import States
from natsoc._domain.store import EventStore, check_store
from natsoc._domain.turns import Caller
from natsoc._errors import InvalidInput
from natsoc._format.ids import Id, id_text
from natsoc._format.keys import make_key
from natsoc._format.tokens import Position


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
    With `copy=False` no state is copied, so `evolve` must return a new one and nothing mutate one.

    By default a state is copied at each use, unless it is frozen dataclasses and models, tuples,
    frozensets and `MappingProxyType` of plain values throughout, with no `cached_property`.
    `evolve` may return `None` only if `initial` or an annotation makes that a state.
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
        copy: bool = True,
    ) -> None:
        check_store(store)
        if not callable(initial) or not callable(evolve):
            raise InvalidInput("initial and evolve must be functions: initial=Order, not Order()")
        if iscoroutinefunction(initial) or iscoroutinefunction(evolve):
            raise InvalidInput("initial and evolve must not be async; do any I/O in decide")
        if not isinstance(snapshots, Snapshots | None):
            raise InvalidInput(f"snapshots takes Snapshots(YourState), not {snapshots!r:.60}")
        if snapshots and store._codec.sealing:
            raise InvalidInput(
                f"store {store.name} has a keyring, and a snapshot would keep what was erased; "
                "leave snapshots out"
            )
        if not isinstance(copy, bool):
            raise InvalidInput(f"copy takes True or False, not {copy!r:.60}")
        isolate: type[Isolated[S]] = Isolated if copy else Trusted
        saved = SnapshotStore(snapshots, store.name, isolate) if snapshots else None
        self._store = store
        self._attempts = check_count("attempts", attempts, least=1)
        self._states = States(
            store._codec, Fold(initial, evolve), check_count("cache", cache), saved, isolate
        )

    @property
    def store(self) -> EventStore[E]:
        return self._store

    async def load(
        self,
        id: Id,
        *,
        until: int | datetime | Position | None = None,
        at_least: Position | None = None,
    ) -> Loaded[S]:
        """The state now, or as of the version, time or position `until`."""
        session, id = self._store.log._connected(), id_text(id)
        if until is not None:
            version, records, deadline = await self._store._select(id, 0, until, None, at_least)
            state = await self._states.replay(
                session, self._states.empty().state, records, deadline
            )
            sequence = records[-1][1].sequence if records else 0
        else:
            floor = session.stream.check_position(at_least)
            now, _ = await self._states.at_head(session, id, session.deadline(), None, floor)
            state, version, sequence = now.state.lend(), now.tip.version, now.tip.sequence
        position = session.position(sequence) if sequence else None
        return Loaded(state=state, version=version, position=position)

    async def execute(
        self,
        id: Id,
        decide: Decide[S, E],
        *,
        key: str | UUID | None = None,
        fingerprint: str | bytes | None = None,
        expect: int | Expect | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Executed[S, E]:
        """Store the events that `decide(state)` returns; after a conflict, decide again.

        `decide` refuses by raising, and may run more than once. With a version as `expect`, any
        other version is a `Conflict`. A repeat of `key` on this aggregate stores nothing, and
        raises `KeyReused` if its `fingerprint` differs from the first call's.
        """
        session, id, codec = self._store._log._connected(), id_text(id), self._states.codec
        (filter, scope), headers = codec.layout.filter_and_scope(id), event_headers(metadata)
        check_command(decide, expect)
        deciding = (chain := session.chains.get(filter)) and chain.turn.deciding
        if deciding and deciding.task is asyncio.current_task():
            raise InvalidInput(
                f"a decide for {filter} calls execute on that same aggregate, which would wait for "
                "itself; return those events instead"
            )
        parsed = make_key(key, scope, fingerprint)
        attempt = Attempt(session, parsed, session.deadline(), Caller(True))
        command = _Execute(
            attempt, scope, self._attempts, expect, filter, self._states, id, decide, headers
        )
        with session.telemetry.span("execute", codec.store, id):
            return await command.run()


@dataclass(slots=True)
class _Execute(Command[Executed[S, E]]):
    states: States[S, E]
    id: str
    decide: Decide[S, E]
    headers: Mapping[str, str]
    _decided: tuple[Aggregate, list[E], S] = field(init=False)

    async def prepare(self) -> None:
        attempt, filter = self.attempt, self.filter
        loaded = await attempt.load(self.states, self.id, filter, self.expect)
        if not attempt.key_found_in:
            decided = await attempt.run_decide(loaded, self.decide, self.expect, self.headers)
            self._decided = loaded, *decided

    def result(self, end: int) -> Executed[S, E]:
        before, events, state = self._decided
        sequence, version = end or before.stored.tip.sequence, before.version + len(events)
        at = self.attempt.session.position(sequence) if sequence else None
        return Executed(state=state, events=events, version=version, position=at, duplicate=False)

    async def duplicate(self, end: int) -> Executed[S, E]:
        session, now = self.attempt.session, self.attempt.aggregates[self.filter]
        # The server or another task may have seen the key, in a later history than the loaded one.
        if not now.first_write or now.first_write.version > now.stored.tip.version:
            now = await self.restart_with(now)
        first = now.first_write or await self.attempt.read_commit(end)
        records = await read_whole_commit(session, self.filter, first, self.attempt.deadline)
        codec = self.states.codec
        secrets = await codec.unseal(session, records, self.attempt.deadline)
        events = (codec.decode(record, secrets.get(record.sequence)) for record in records)
        return Executed(
            state=now.stored.state.lend(),
            events=[event for event in events if event is not None],
            version=first.version,
            position=session.position(end),
            duplicate=True,
        )
