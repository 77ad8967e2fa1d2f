"""Aggregates as states, and the commands that change them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from inspect import iscoroutinefunction
from typing import Any, Generic
from uuid import UUID

from natsoc._checks import check_count
from natsoc._domain.attempt import Attempt, Decide, check_attempts, check_command
from natsoc._domain.command import Command
from natsoc._domain.context import event_headers
from natsoc._domain.event import E
from natsoc._domain.expect import Expect
from natsoc._domain.history.events import read_whole_commit
from natsoc._domain.history.fold import Fold
from natsoc._domain.history.isolation import Isolated, S, Trusted
from natsoc._domain.history.loading import at_head, replay
from natsoc._domain.history.snapshots import Snapshots, SnapshotStore
from natsoc._domain.history.states import States
from natsoc._domain.removal import in_handler, removed
from natsoc._domain.results import Executed, Loaded, executed
from natsoc._domain.store import EventStore, check_store
from natsoc._errors import InvalidInput
from natsoc._format.ids import Id
from natsoc._format.keys import make_key
from natsoc._format.tokens import Position
from natsoc._log.session import Step
from natsoc._reruns import check_write, running_unit


class Repository(Generic[S, E]):
    """Loads a store's aggregates as states, and runs commands on them.

    An aggregate's state is `initial()`, followed by `evolve(state, event)` for each of its events.
    `evolve` may return `None` only if `initial` returns it too, or an annotation says that `None`
    is a state.

    After a conflict, a command is tried again until the log's timeout, or at most `attempts` times
    in all. The states of the `cache` aggregates that were used last are kept in memory. `snapshots`
    also saves states in a bucket.

    Your code gets a copy of a cached state, unless the state is immutable throughout: frozen
    dataclasses and models, tuples, frozensets and `MappingProxyType` of plain values, with no
    `cached_property`. With `copy=False` no state is copied, so `evolve` must return a new state,
    and no code may mutate one.
    """

    def __init__(
        self,
        store: EventStore[E],
        *,
        initial: Callable[[], S],
        evolve: Callable[[S, E], S],
        attempts: int | None = None,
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
        fold = Fold(initial, evolve)
        saved = SnapshotStore(snapshots, store._codec, fold, isolate) if snapshots else None
        self._store = store
        self._attempts = check_attempts(attempts)
        self._states = States(
            store._codec, fold, check_count("cache", cache), saved, isolate, store._snapshots
        )
        if saved:
            store._snapshots.add(saved)
            if saved.digest:
                self._states.digests.append(saved.digest)

    @property
    def store(self) -> EventStore[E]:
        """The store that has the aggregates' events."""
        return self._store

    async def load(
        self,
        id: Id,
        *,
        until: int | datetime | Position | None = None,
        at_least: Position | None = None,
    ) -> Loaded[S]:
        """Return an aggregate's present state, or its state as of `until`.

        `until` is a version, a time or a position. With `at_least`, the state includes everything
        up to that position. An aggregate with no events has the state `initial()` and version 0.

        If the `work` of a unit loads a present state, the unit commits only if that aggregate has
        not changed since.

        A removed aggregate raises `AggregateRemoved`. Until it is purged, it can still be loaded
        with `until`, and in a projection's handler.
        """
        return await self._load(self._store._tenancy.identify(id), until, at_least)

    async def _load(
        self, id: str, until: int | datetime | Position | None, at_least: Position | None
    ) -> Loaded[S]:
        session = self._store._log._connected()
        if until is not None:
            version, records, deadline = await self._store._select(id, 0, until, None, at_least)
            state = await replay(self._states, session, records, deadline)
            sequence = records[-1][1].sequence if records else 0
        else:
            floor = session.stream.check_position(at_least)
            if unit := running_unit(session):
                view = await unit.load_and_guard(self._states, id, floor)
            else:
                deadline = session.deadline()
                if session.admission.must_wait:
                    await session.admission.wait(deadline)
                view, _ = await at_head(self._states, session, id, deadline, at_least=floor)
            if view.tip.is_removed:
                return await self._load_removed(id, view.tip.version)
            state = view.state.lend()
            version = view.tip.version
            sequence = view.tip.sequence
        position = session.position(sequence) if sequence else None
        return Loaded(state=state, version=version, position=position)

    async def _load_removed(self, id: str, version: int) -> Loaded[S]:
        if not in_handler.get():
            raise removed(self._store.name, id)
        return await self._load(id, version, None)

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

        `decide` returns an event, a list of events or `None`, and may be async. It refuses the
        command by raising, and may run more than once. If `expect` is a version and the aggregate
        is at another, the call raises `WrongVersion`, which is a `Conflict`.

        A call that repeats a `key` on this aggregate stores nothing, and its result is a
        `duplicate`. It raises `KeyReused` if its `fingerprint` differs from the first call's.
        """
        session = self._store._log._connected()
        check_write("execute", session, key)
        states = self._states
        id = states.codec.tenancy.identify(id)
        filter, scope = states.codec.layout.filter_and_scope(id)
        headers = event_headers(metadata)
        check_command(decide, expect)
        parsed = make_key(key, scope, fingerprint)
        attempt = Attempt(session, parsed, session.deadline(), is_execute=True)
        command = _Execute(
            attempt, scope, self._attempts, expect, states, id, filter, decide, headers
        )
        with session.telemetry.span("execute", states.codec.store, id):
            return await command.run()


@dataclass(slots=True)
class _Execute(Command[Executed[S, E]]):
    """The command behind `Repository.execute`."""

    states: States[S, E]
    id: str
    filter: str
    decide: Decide[S, E]
    headers: str
    _step: Step = field(init=False)
    _events: list[E] = field(init=False)

    async def prepare(self) -> None:
        attempt = self.attempt
        step = attempt.take(self.states, self.id, self.filter)
        if step is None:
            step = await attempt.load(self.states, self.id, self.filter, self.expect)
        self._step = step
        if attempt.key_found_in is None:
            self._events = await attempt.run_decide(step, self.decide, self.expect, self.headers)

    def result(self, end: int) -> Executed[S, E]:
        step = self._step
        sequence = end or step.base_sequence
        position = self.attempt.session.position(sequence) if sequence else None
        return executed(step.state, self._events, step.version, position)

    async def duplicate(self, end: int) -> Executed[S, E]:
        session = self.attempt.session
        step = self.attempt.steps[self.filter]
        first = self.attempt.first_write
        # The server or another task may have seen the key, in a later history than the loaded one.
        if not first or first.version > step.version:
            step = await self.read_again(step)
            if step.is_removed:
                raise removed(self.states.codec.store, self.id)
        first = self.attempt.first_write or await self.attempt.read_commit(end)
        records = await read_whole_commit(session, self.filter, first, self.attempt.deadline)
        codec = self.states.codec
        secrets = await codec.unseal(session, records, self.attempt.deadline)
        decoded = (codec.decode(record, secrets.get(record.sequence)) for record in records)
        events = [event for event in decoded if event is not None]
        return executed(step.state, events, first.version, session.position(end), duplicate=True)
