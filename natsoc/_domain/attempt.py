"""One attempt of a command: the aggregates that it loads, and its decisions."""

import asyncio
from collections.abc import Awaitable, Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from inspect import isawaitable
from time import monotonic
from typing import Any, TypeAlias, TypeVar

from natsoc._checks import check_count
from natsoc._domain.aggregate import Aggregate
from natsoc._domain.chain import Chain
from natsoc._domain.event import E, as_list
from natsoc._domain.expect import Expect, check_version
from natsoc._domain.history.events import open_history
from natsoc._domain.history.isolation import S
from natsoc._domain.history.key_index import collect_keys
from natsoc._domain.history.snapshots import Rehydrated
from natsoc._domain.history.states import States
from natsoc._domain.turns import Caller
from natsoc._errors import InvalidInput
from natsoc._format.commits import read_stamp
from natsoc._format.events import stored_version
from natsoc._format.keys import Key, KeyedCommit
from natsoc._log.session import Era, Session
from natsoc._time import Deadline

T = TypeVar("T")
Decision: TypeAlias = Iterable[E] | E | None
Decide: TypeAlias = Callable[[S], Decision[E] | Awaitable[Decision[E]]]


@dataclass(slots=True)
class Attempt:
    session: Session
    key: Key | None
    deadline: Deadline
    caller: Caller
    chains: dict[str, Chain] = field(default_factory=dict)
    """Of every aggregate that the call has used, in any attempt."""
    earlier: Mapping[str, Aggregate] | None = None
    """The aggregates of the attempt before."""
    unmoved: Container[str] = ()
    """Those of them that have just been seen to be current."""
    may_use_cache: bool = True
    era: Era | None = None
    """The one in which it began. After a restore, its states may be of the lost history."""
    aggregates: dict[str, Aggregate] = field(default_factory=dict)  # by filter
    event_count: int = 0
    key_found_in: Aggregate | None = None  # one whose history has the key already
    used_cache: bool = False
    """Whether a state was not read for it: one from the cache, or one after pending commits."""
    may_be_stale: bool = False
    """The same, or the caller's code has run since a state was read."""
    closed: bool = False
    """Whether the `work` of a unit has ended. A task that it left running may add nothing more."""
    stopped: float = 0.0
    """For how many seconds the clock was stopped."""
    _in_callers_code: bool = False
    _loads: int = 0  # under way
    _paused_at: float | None = None

    def check_open(self) -> None:
        if self.closed:
            raise InvalidInput("this unit of work has ended; use it only inside its `work`")

    def chain(self, filter: str) -> Chain:
        if (chain := self.chains.get(filter)) is None:
            if (chain := self.session.chains.get(filter)) is None:
                chain = self.session.chains[filter] = Chain(self.session, filter)
            self.chains[filter] = chain
            chain.users += 1
        return chain

    async def load(
        self, states: States[S, E], id: str, filter: str, expect: object = None
    ) -> Aggregate:
        """The state that the aggregate will have once this process's pending commits are stored."""
        chain, caller = self.chain(filter), self.caller
        # Waiting for a turn while keeping another could deadlock.
        may_go = chain.turn.holder in (None, caller) or caller.insists
        loaded = self._at_hand(states, id, chain) if may_go else None
        if loaded is None:
            with self._loading():
                loaded = await self._wait_and_read(states, id, chain, expect == 0)
        return await self._add(loaded) if self.key else self.aggregates.setdefault(filter, loaded)

    async def load_stored(self, old: Aggregate) -> Aggregate:
        """Read an aggregate again, and leave out what is pending."""
        await self.refresh(old)
        return await self._add(Aggregate.at(old.states, old.id, old.chain, old.stored, True))

    async def refresh(self, old: Aggregate) -> None:
        """For the next attempt, which goes on from its `stored` state."""
        read = old.states.at_head(self.session, old.id, self.deadline, old.stored, 0)
        old.stored, deadline = await read
        self.deadline = max(self.deadline, deadline)

    async def find_stale(self) -> set[str]:
        heads = await self.session.heads(self.aggregates, self.deadline)
        pairs = zip(self.aggregates.values(), heads, strict=True)
        return {each.filter for each, (_, head) in pairs if not each.stored.tip.is_at(head)}

    async def _add(self, loaded: Aggregate) -> Aggregate:
        """Look for the key in it, too."""
        if key := self.key:
            keys = loaded.stored.keys
            found = keys.latest
            if key.id not in found and (ranges := keys.where_older(key)):
                with self._loading():
                    history = await open_history(self.session, loaded.filter, self.deadline)
                    for after, until in ranges:
                        collect_keys(found := {}, (await history.between(after, until)).records)
                        if key.id in found:
                            break
                    self.deadline = max(self.deadline, history.deadline)
            loaded.first_write = found.get(key.id)
            if loaded.first_write or loaded.first_use:
                self.key_found_in = loaded
        return self.aggregates.setdefault(loaded.filter, loaded)

    def _at_hand(
        self, states: States[S, E], id: str, chain: Chain, read: Rehydrated[S] | None = None
    ) -> Aggregate | None:
        """If that takes no I/O. `read` is a state that was read just now."""
        cached, known = states.cached(self.session, id), self._known(states, chain.filter)
        if len(chain.steps) >= chain.most:
            return None
        if chain.steps:
            if (state := chain.state_after(states, (read, cached, known))) is None:
                return None
            self.used_cache = self.may_be_stale = True
            return Aggregate.after_steps(states, id, chain, state, self.key)
        if read:
            return Aggregate.at(states, id, chain, read, is_fresh=True)
        is_fresh = chain.filter in self.unmoved
        stored = known if is_fresh else (cached or known) if self.may_use_cache else None
        if not stored or stored.tip.sequence < self.session.era.newest(chain.filter):
            return None
        if chain.last_stored and chain.last_stored.sequence > stored.tip.sequence:
            return None
        self.used_cache, self.may_be_stale = self.used_cache or not is_fresh, True
        return Aggregate.at(states, id, chain, stored, is_fresh=is_fresh)

    def _known(self, states: States[S, E], filter: str) -> Rehydrated[S] | None:
        before = self.earlier and self.earlier.get(filter)
        return before.stored if before and before.states is states else None

    async def _wait_and_read(
        self, states: States[S, E], id: str, chain: Chain, is_new: bool
    ) -> Aggregate:
        """A unit has the turn only while it loads."""
        session, caller, turn = self.session, self.caller, chain.turn
        borrows, read = turn.holder is not caller, None
        if borrows and not caller.insists:
            await turn.take(caller, chain.filter, self.deadline)
        session.admission.under_way += 1
        try:
            while not (loaded := self._at_hand(states, id, chain, read)):
                # Without the turn, it could wait for ever for a chain that others keep adding to.
                if not turn.try_take(caller) and not caller.insists:
                    await turn.take(caller, chain.filter, self.deadline)
                    read = None
                    continue
                if chain.steps:
                    await chain.wait_for_a_step(self.deadline)
                    read = None
                    continue
                newest = chain.last_stored
                read = await self._read(states, id, chain, is_new)
                if chain.last_stored is not newest:  # The read may lack that commit.
                    read = None
            return loaded
        finally:
            session.admission.end()
            if borrows:
                turn.leave(caller)

    async def _read(
        self, states: States[S, E], id: str, chain: Chain, is_new: bool
    ) -> Rehydrated[S]:
        session, known = self.session, self._known(states, chain.filter)
        if (is_new or states.are_mostly_new) and not self.earlier and not chain.last_stored:
            session.stream.check_guard_filter(chain.filter)
            if await session.is_empty(chain.filter, self.deadline):
                self.may_be_stale = True  # A count is not as fresh as a read.
                return states.empty()
        read, deadline = await states.at_head(session, id, self.deadline, known, 0)
        self.deadline = max(self.deadline, deadline)
        states.new_in_a_row = 0 if read.tip.version else states.new_in_a_row + 1
        return read

    async def run_decide(
        self,
        aggregate: Aggregate,
        decide: Decide[Any, E],
        expect: int | Expect | None,
        headers: Mapping[str, str],
    ) -> tuple[list[E], Any]:
        """Add the events of `decide(state)`. Returns them, and the caller's copy of the new state.

        That copy is made now, since nothing may fail once the events are stored.
        """
        codec, id, before = aggregate.states.codec, aggregate.id, aggregate.state
        if expect is not None:
            version = aggregate.version + len(aggregate.drafts)
            check_version(codec.store, id, aggregate.filter, expect, version)
        self.may_be_stale = True
        decision = decide(before.lend())
        if type(decision) is not list and isawaitable(decision):
            with self._deciding(aggregate.chain):
                decision = await self.with_clock_stopped(decision)
            self.check_open()
        if aggregate.state is not before:
            raise InvalidInput(
                f"two commands ran on {codec.store} {id!r} at once; await each in turn"
            )
        events, drafts = as_list(decision), []
        for event in events:
            drafts.append(codec.encode(id, event, headers))
        after = aggregate.states.apply(before, drafts) if drafts else before
        lent = after.lend()
        aggregate.state = after
        aggregate.drafts += drafts
        self.event_count += len(drafts)
        return events, lent

    @contextmanager
    def _deciding(self, chain: Chain) -> Iterator[None]:
        """If the `decide` of an `execute` really waits, only other executes wait with it."""
        caller, turn = self.caller, chain.turn
        if not caller.is_execute:
            yield
            return
        turn.deciding, caller.task = caller, asyncio.current_task()
        loop = asyncio.get_running_loop()
        leaving = None if caller.insists else loop.call_soon(turn.leave, caller)
        try:
            yield
        finally:
            if leaving:
                leaving.cancel()
            turn.deciding = None
            turn.try_take(caller)

    def next(self, *, may_use_cache: bool = False, unmoved: Container[str] = ()) -> "Attempt":
        call = self.session, self.key, self.deadline, self.caller, self.chains
        era = self.session.era
        earlier = self.aggregates if era is self.era else {}
        return Attempt(*call, earlier, unmoved, may_use_cache, era)

    async def read_commit(self, end: int) -> KeyedCommit:
        """For a key that only the server knows. If its commit has been erased, that is empty."""
        record = await self.session.record_at(end, self.deadline, end)
        version, stamp = record and stored_version(record), record and read_stamp(record)
        return KeyedCommit(version or 0, stamp.size if stamp and version else 0, end)

    async def with_clock_stopped(self, callers_code: Awaitable[T]) -> T:
        """The time that the caller's own code takes does not count, but that of its loads does."""
        if self._in_callers_code:
            return await callers_code
        self._set_clock(True, self._loads)
        try:
            return await callers_code
        finally:
            self._set_clock(False, self._loads)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        self._set_clock(self._in_callers_code, self._loads + 1)
        try:
            yield
        finally:
            self._set_clock(self._in_callers_code, self._loads - 1)
        self.check_open()

    def _set_clock(self, in_callers_code: bool, loads: int) -> None:
        """Put off the deadline by the pause that ends now, and begin the next if one is due."""
        if self._paused_at is not None:
            pause = monotonic() - self._paused_at
            self.deadline, self.stopped = self.deadline.later(pause), self.stopped + pause
        self._in_callers_code, self._loads = in_callers_code, loads
        self._paused_at = monotonic() if in_callers_code and not loads else None


def check_command(decide: object, expect: int | Expect | None = None) -> None:
    if not callable(decide):
        raise InvalidInput(
            f"decide must be a function from the state to events, not {type(decide).__name__}"
        )
    if expect is not None and not isinstance(expect, Expect):
        check_count("expect", expect)
