"""One attempt of a command: the aggregates that it loads, its decisions, and their commit."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from inspect import isawaitable
from time import monotonic
from typing import Any, TypeAlias, TypeVar

from natsoc._checks import check_count
from natsoc._domain.codec import Codec, Draft
from natsoc._domain.event import E, as_list
from natsoc._domain.expect import Expect, check_version
from natsoc._domain.history.events import open_history
from natsoc._domain.history.isolation import Isolated, S
from natsoc._domain.history.key_index import KeyIndex, collect_keys
from natsoc._domain.history.states import Rehydrated, States
from natsoc._errors import InvalidInput
from natsoc._format.commits import new_event_id
from natsoc._format.keys import STREAM_SCOPE, Key, KeyedCommit
from natsoc._log.session import Session
from natsoc._log.write.settle import Receipt
from natsoc._time import Deadline

T = TypeVar("T")
Decision: TypeAlias = Iterable[E] | E | None
Decide: TypeAlias = Callable[[S], Decision[E] | Awaitable[Decision[E]]]


@dataclass(slots=True)
class Aggregate:
    """An aggregate as one attempt sees it: what was stored, and the events to add."""

    codec: Codec[Any]
    states: States[Any, Any] | None
    """`None` for `append`, which reads only where the history ends."""
    id: str
    filter: str
    stored: Rehydrated[Any]
    state: Isolated[Any]
    """After `drafts`."""
    drafts: list[Draft] = field(default_factory=list)


@dataclass(slots=True)
class Attempt:
    session: Session
    key: Key | None
    deadline: Deadline
    earlier: Mapping[str, Aggregate] | None = None
    """The aggregates of the attempt before. Only the first attempt may decide on the cache."""
    aggregates: dict[str, Aggregate] = field(default_factory=dict)
    """By filter."""
    events: int = 0
    first_write: tuple[Aggregate, KeyedCommit] | None = None
    """A commit under `key`, if an aggregate's history has one."""
    used_cache: bool = False
    may_be_stale: bool = False
    """Whether a state came from the cache, or the caller's code has run since it was read."""
    closed: bool = False
    """Whether the `work` of a unit has ended. A task that it left running may add nothing more."""
    _paused_at: float | None = None

    def check_open(self) -> None:
        if self.closed:
            raise InvalidInput("this unit of work has ended; use it only inside its `work`")

    async def load(self, states: States[S, E], id: str, filter: str) -> Aggregate:
        stored = states.cached(self.session, id) if self.earlier is None else None
        if stored:
            self.used_cache = self.may_be_stale = True
        else:
            before = self.earlier.get(filter) if self.earlier else None
            known = before.stored if before and before.states is states else None
            stored, deadline = await states.at_head(self.session, id, self._resumed(), known)
            self._go_on_with(deadline)
        loaded = Aggregate(states.codec, states, id, filter, stored, stored.state)
        if key := self.key:
            first = stored.keys.latest.get(key.id)
            if not first and stored.keys.has_older and stored.keys.may_be_older(key):
                history = await open_history(self.session, filter, self._resumed())
                keys: dict[str, KeyedCommit] = {}
                collect_keys(keys, (await history.between(0)).records)
                first = keys.get(key.id)
                self._go_on_with(history.deadline)
            self.first_write = self.first_write or (first and (loaded, first))
        return self.aggregates.setdefault(filter, loaded)

    async def decide(
        self,
        aggregate: Aggregate,
        decide: Decide[Any, E],
        expect: int | Expect | None,
        metadata: str | None,
    ) -> tuple[list[E], Any]:
        """Add the events of `decide(state)`. Returns them, and the caller's copy of the new state.

        That copy is made now, since nothing may fail once the events are stored.
        """
        codec, id, before = aggregate.codec, aggregate.id, aggregate.state
        if expect is not None:
            version = aggregate.stored.tip.version + len(aggregate.drafts)
            check_version(codec.store, id, aggregate.filter, expect, version)
        self.may_be_stale = True
        decision = decide(before.lend())
        if type(decision) is not list and isawaitable(decision):
            decision = await self.outside_timeout(decision)
            self.check_open()
        if aggregate.state is not before:
            raise InvalidInput(
                f"two commands ran on {codec.store} {id!r} at once; await each in turn"
            )
        events, drafts = as_list(decision), []
        for event in events:
            drafts.append(codec.encode(id, event, metadata))
        after = aggregate.states.apply(before, drafts) if aggregate.states and drafts else before
        lent = after.lend()
        aggregate.state = after
        aggregate.drafts += drafts
        self.events += len(drafts)
        return events, lent

    async def commit(self, scope: str) -> Receipt:
        """Store the events, guarded by every aggregate that was loaded. `scope` is the key's."""
        session, guards, messages = self.session, {}, []
        for each in self.aggregates.values():
            guards[each.filter] = each.stored.tip.sequence
            if each.drafts:
                messages += each.stored.tip.next_messages(session.stream, each.drafts)
        # After a conflict, the next attempt finds an aggregate's own key in its history.
        commit, receipt = await session.write(
            messages, guards, self.key, scope, self.deadline, recognise=scope == STREAM_SCOPE
        )
        place, start = 0, receipt.sequence - len(messages)
        for each in self.aggregates.values():
            place += len(each.drafts)
            if each.states and each.drafts and not receipt.duplicate:
                old = each.stored
                tip = old.tip.after(each.drafts, start + place, new_event_id(commit.id, place))
                keys = old.keys if old.tip.version else KeyIndex(old.keys.keeps_older)
                keys.latest[commit.message_id] = KeyedCommit(
                    tip.version, len(each.drafts), receipt.sequence
                )
                now = Rehydrated(tip, each.state, keys, old.saved)
                await each.states.keep(session, each.id, now, self.deadline)
        return receipt

    async def find_moved(self) -> Aggregate | None:
        """An aggregate that has changed since it was read. Without a write, no guard shows that."""
        loaded = self.aggregates if self.may_be_stale else {}
        heads = await self.session.heads(loaded, self.deadline) if loaded else ()
        pairs = zip(loaded.values(), heads, strict=True)
        return next((each for each, (_, head) in pairs if not each.stored.tip.is_at(head)), None)

    async def outside_timeout(self, callers_code: Awaitable[T]) -> T:
        """The time that the caller's own code takes does not count, but that of its loads does."""
        if self._paused_at is not None:
            return await callers_code
        self._paused_at = monotonic()
        try:
            return await callers_code
        finally:
            self.deadline, self._paused_at = self._resumed(), None

    def _resumed(self) -> Deadline:
        pause = 0 if self._paused_at is None else monotonic() - self._paused_at
        return self.deadline._replace(at=self.deadline.at + pause)

    def _go_on_with(self, deadline: Deadline) -> None:
        self.check_open()
        self.deadline, self._paused_at = deadline, self._paused_at and monotonic()


def check_command(decide: object, expect: int | Expect | None = None) -> None:
    if not callable(decide):
        raise InvalidInput(
            f"decide must be a function from the state to events, not {type(decide).__name__}"
        )
    if expect is not None and not isinstance(expect, Expect):
        check_count("expect", expect)
