"""A value for each aggregate, derived from its state as of the events that a term is handling.

States are kept in memory and folded in place, so that each event is folded once. A kept state is
used only if the next event follows on from it. Otherwise the aggregate's history is read again.
That happens:

- after a rollback, a gap, or a takeover;
- for an aggregate that did not fit into memory;
- at an `Erased`, if personal values of its owner went into the state. In a rebuild none did, since
  the keys are already gone.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

from natsoc._cache import Cache
from natsoc._domain.codec import unescaped_id
from natsoc._domain.event import E, Recorded
from natsoc._domain.history.events import open_history
from natsoc._domain.history.isolation import S
from natsoc._domain.history.loading import at_head
from natsoc._domain.personal.sealing import Secrets
from natsoc._domain.removal import purged, removed
from natsoc._domain.repository import Repository
from natsoc._errors import AggregateRemoved, DecodeError
from natsoc._format.checkpoints import StoredCheckpoint
from natsoc._format.events import stored_version
from natsoc._format.record import Record
from natsoc._format.removals import is_removal
from natsoc._log.session import Session
from natsoc._projections.jobs import Item
from natsoc._tasks import run_together

RECENT = 25_000
"""How many of the states that were used last are kept."""
LONG = 1000
"""How many further states are kept for their long histories, which cost most to load again."""
_LONG_HISTORY = 100  # events
_PART = 4000
"""How many events of a history are read into memory at once."""
_SLICE = 500
"""How many events of a history are folded before other tasks may run."""
_LOADS_AT_ONCE = 64


class Derived(NamedTuple):
    """One aggregate's value: a table's row, or a timer's due time."""

    id: str
    record: Record | None
    """The last event that the value reflects. `None` if there is none, or it is not known."""
    value: Any = None
    """`None` if the aggregate has none: no row, or no deadline."""
    error: Exception | None = None
    """Set if the value could not be derived, or not be stored."""

    @property
    def sequence(self) -> int:
        return self.record.sequence if self.record else 0


@dataclass(slots=True)
class _Folded(Generic[S]):
    state: S
    version: int = 0
    sequence: int = 0
    owners: frozenset[str] | None = frozenset()
    """The owners whose personal values went into the state; `None` if they are not known."""


class Folding(Generic[S, E]):
    """Folds states and derives values for one term.

    It must be given every event in order, including those that are skipped or parked.
    """

    def __init__(
        self,
        repository: Repository[S, E],
        derive: Callable[[S, Recorded[E]], object],
        session: Session,
        stored: StoredCheckpoint,
    ) -> None:
        self._states = repository._states
        self._codec = self._states.codec
        self._derive = derive
        self._session = session
        self._recent: Cache[str, _Folded[S]] = Cache(max(RECENT, self._states.cache_size))
        self._long: Cache[str, _Folded[S]] = Cache(LONG)
        self._knows_all = stored.sequence == 0 and not stored.ahead
        """Whether an aggregate that is not kept must be new."""
        self._parked = {each.full_id for each in stored.parked}
        """The ids that have had parked events. An operator may drop such an event, and only a
        gap in the versions would show that a kept state lacks it."""

    async def after(self, items: Sequence[Item], *, each: bool = False) -> list[Derived]:
        """Fold these events, and return the values in stream order.

        Each aggregate gets one value, after its last event; or with `each`, one after every event.
        A skipped event is folded all the same, since the state must equal the repository's.
        """
        waiting: dict[str, list[Item]] = {}
        results: list[Derived] = []
        removed_ids = set()
        for item in items:
            id = item.aggregate[1]
            if item.parks:
                self._parked.add(id)
            elif not is_removal(item.record):
                waiting.setdefault(id, []).append(item)
            elif not item.passed and (each or id not in removed_ids):
                removed_ids.add(id)
                results.append(Derived(id, item.record))
                if not each:
                    waiting.pop(id, None)
        for id, own in list(waiting.items()):
            folded = self._find(id, own[0])
            rest = own if folded is None else self._advance(id, folded, own, each, results)
            if rest:
                waiting[id] = rest
            else:
                del waiting[id]
        while waiting:  # These aggregates' histories have to be read.
            some = [waiting.popitem() for _ in range(min(len(waiting), _LOADS_AT_ONCE))]
            loads = (self._load_and_advance(id, own, each, results) for id, own in some)
            rests = await run_together(loads)
            waiting |= {id: rest for (id, _), rest in zip(some, rests, strict=True) if rest}
        for id in removed_ids:
            self._recent.pop(id, None)
            self._long.pop(id, None)
        return sorted(results, key=lambda result: result.sequence)

    async def as_of(self, ends: Iterable[tuple[str, int]]) -> list[Derived]:
        """For each id and sequence, the value from the history up to there. No state is kept."""
        ends = list(ends)
        results: list[Derived] = []
        for start in range(0, len(ends), _LOADS_AT_ONCE):
            some = ends[start : start + _LOADS_AT_ONCE]
            results += await run_together(self._read_value(id, sequence) for id, sequence in some)
        return results

    def _find(self, id: str, first: Item) -> _Folded[S] | None:
        """A kept or a new state that `first` may follow on from; `None` if a load is needed."""
        folded = self._recent.get(id) or self._long.get(id)
        if folded and id not in self._parked:
            return folded
        version = _version_of(first.record)
        if version is None:
            return self._new() if self._knows_all and id not in self._parked else None
        if folded:
            return folded
        return self._new() if version == 1 else None

    def _goes_on(self, folded: _Folded[S], record: Record, version: int | None) -> bool:
        """Whether `record` can be folded into this state, without reading the history again."""
        if record.sequence <= folded.sequence:  # Its transaction was rolled back.
            return False
        if version and (version > folded.version + 1 or (version == 1 and folded.version)):
            return False
        if folded.owners is None or folded.owners:  # The state may hold personal values.
            erased = self._codec.erasure_in(record)
            return not erased or (folded.owners is not None and erased.owner not in folded.owners)
        return True

    def _advance(
        self,
        id: str,
        folded: _Folded[S],
        items: list[Item],
        each: bool,
        results: list[Derived],
        is_loaded: bool = False,
    ) -> list[Item]:
        """Fold `items`, and add their values to `results`. Returns those that need a load first."""
        last = len(items) - 1
        while last >= 0 and items[last].passed:
            last -= 1
        unused: Recorded[E] | None = None  # the latest event that has not had its value
        for index, item in enumerate(items):
            record = item.record
            try:
                version = stored_version(record)
                follows_load = is_loaded and index == 0
                if not follows_load and not self._goes_on(folded, record, version):
                    if unused:
                        results.append(self._value(id, folded, unused))
                    self._forget(id)
                    return items[index:]
                event = self._fold(id, folded, record, version, item.secrets)
            except Exception as error:
                self._forget(id)  # `evolve` may have changed a part of the state.
                results += _blamed(id, items[index:], error)
                return []
            if event and not item.passed:
                unused = event
            if unused and (each or index == last):
                results.append(self._value(id, folded, unused))
                unused = None
        self._keep(id, folded)
        return []

    async def _load_and_advance(
        self, id: str, items: list[Item], each: bool, results: list[Derived]
    ) -> list[Item]:
        first = items[0].record
        folded = self._new()
        try:
            if not self._codec.layout.can_reach(first.subject):
                raise unescaped_id(first.subject)
            await self._load(id, folded, first.sequence, _version_of(first))
        except AggregateRemoved:
            results.append(Derived(id, items[-1].record))
            return []
        except Exception as error:
            self._forget(id)
            results += _blamed(id, items, error)
            return []
        return self._advance(id, folded, items, each, results, is_loaded=True)

    async def _read_value(self, id: str, sequence: int) -> Derived:
        folded = self._new()
        try:
            last = await self._load(id, folded, sequence + 1, None)
        except AggregateRemoved:
            return Derived(id, None)
        except Exception as error:
            return Derived(id, None, error=error)
        return self._value(id, folded, last) if last else Derived(id, None)

    async def _load(
        self, id: str, folded: _Folded[S], before: int, version: int | None
    ) -> Recorded[E] | None:
        """Fold the aggregate's events before the sequence `before`, and return the last of them.

        `version` is that of the event at `before`, if known. That event is read too, since it may
        be an `Erased`. Raises `AggregateRemoved` if the aggregate has no state there: after
        `Removed`, or since a purge.
        """
        session = self._session
        filter = self._codec.layout.filter(id)
        history = await open_history(session, filter, session.deadline(), before - 1)
        end = version or (await history.tip()).version
        # An `Erased` changes all that came before it, so with a keyring the history is read whole.
        step = end + 1 if self._codec.sealing else _PART
        last = None
        for after in range(0, end, step):
            _, numbered = await history.between(after, min(after + step, end))
            if history.is_purged:
                raise purged(self._codec.store, id)
            history.deadline = session.deadline()
            records = [record for _, record in numbered]
            secrets = await self._codec.unseal(session, records, history.deadline)
            for count, record in enumerate(records, 1):
                if record.sequence >= before:
                    return last
                if is_removal(record):
                    raise removed(self._codec.store, id)
                own = secrets.get(record.sequence)
                last = self._fold(id, folded, record, stored_version(record), own) or last
                if count % _SLICE == 0:
                    await asyncio.sleep(0)
        return last

    def _new(self) -> _Folded[S]:
        return _Folded(self._states.initial().lend())

    def _fold(
        self,
        id: str,
        folded: _Folded[S],
        record: Record,
        version: int | None,
        secrets: Secrets | None,
    ) -> Recorded[E] | None:
        """Fold one event into `folded`, and return it; or `None` if its store ignores its name."""
        codec = self._codec
        event = codec.decode(record, secrets)
        folded.version = version or folded.version + 1
        folded.sequence = record.sequence
        if event is None:
            return None
        if codec.sealing and folded.owners is not None:
            folded.owners |= codec.marked.owners_shown(record, secrets)
        folded.state = self._states.fold.after(folded.state, event)
        return Recorded(record, event, codec.store, id, version)

    def _value(self, id: str, folded: _Folded[S], event: Recorded[E]) -> Derived:
        try:
            return Derived(id, event._record, self._derive(folded.state, event))
        except Exception as error:
            return Derived(id, event._record, error=error)

    def _keep(self, id: str, folded: _Folded[S]) -> None:
        self._long.pop(id, None)
        dropped = self._recent.keep(id, folded)
        if dropped:
            self._knows_all = False
            oldest_id, oldest = dropped
            if oldest.version >= _LONG_HISTORY:
                self._long.keep(oldest_id, oldest)

    def _forget(self, id: str) -> None:
        self._recent.pop(id, None)
        self._long.pop(id, None)
        self._knows_all = False


class FoldingAhead(Folding[S, E]):
    """For values that need only the state, and may be ahead of the checkpoint, as a timer's may.

    It loads as the repository does: with snapshots, and up to the head. So even an aggregate that
    does not fit into memory is loaded only once, however far behind the term is.
    """

    def __init__(
        self,
        repository: Repository[S, E],
        derive: Callable[[S], object],
        session: Session,
        stored: StoredCheckpoint,
    ) -> None:
        super().__init__(repository, lambda state, _: derive(state), session, stored)
        self._derive_from_state = derive
        self._ahead: dict[str, tuple[int, Derived]] = {}
        """For each aggregate that was loaded beyond the term's events: how far, and its value."""

    async def after(self, items: Sequence[Item], *, each: bool = False) -> list[Derived]:
        known: dict[str, Derived] = {}
        others = []
        for item in items:
            id = item.aggregate[1]
            sequence, value = self._ahead.get(id) or (0, None)
            if value and item.record.sequence <= sequence:
                known[id] = value
            else:
                others.append(item)
            if value and item.record.sequence >= sequence:
                del self._ahead[id]
        known |= {result.id: result for result in await super().after(others)}
        return list(known.values())

    async def _load_and_advance(
        self, id: str, items: list[Item], each: bool, results: list[Derived]
    ) -> list[Item]:
        last = items[-1].record
        folded, value = await self._load_to_head(id, last.sequence)
        results.append(value._replace(record=last))
        if folded:
            self._keep(id, folded)
            if folded.sequence > last.sequence:
                self._ahead[id] = folded.sequence, value
        else:
            self._forget(id)
        return []

    async def _read_value(self, id: str, sequence: int) -> Derived:
        return (await self._load_to_head(id, sequence))[1]

    async def _load_to_head(self, id: str, at_least: int) -> tuple[_Folded[S] | None, Derived]:
        states = self._states
        session = self._session
        try:
            view = states.cached(session, id)
            if not view or view.tip.sequence < at_least:
                view, _ = await at_head(states, session, id, session.deadline(), at_least=at_least)
            if view.tip.is_removed or not view.tip.version:  # or all its events are deleted
                return None, Derived(id, None)
            owners = None if self._codec.sealing else frozenset[str]()
            folded = _Folded(view.state.lend(), view.tip.version, view.tip.sequence, owners)
            return folded, Derived(id, None, self._derive_from_state(folded.state))
        except Exception as error:
            return None, Derived(id, None, error=error)


def _version_of(record: Record) -> int | None:
    """`None` also if the version is damaged. That error is raised when the event is folded."""
    try:
        return stored_version(record)
    except DecodeError:
        return None


def _blamed(id: str, items: list[Item], error: Exception) -> list[Derived]:
    """None of `items` can be folded. Blame the error on the first that is not skipped."""
    return [Derived(id, item.record, error=error) for item in items if not item.passed][:1]
