"""Each aggregate's state as of the event that a projection is handling."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic

from natsoc._domain.codec import unescaped_id
from natsoc._domain.event import E, Recorded
from natsoc._domain.history.events import open_history
from natsoc._domain.history.isolation import S, Trusted
from natsoc._domain.history.loading import replay
from natsoc._domain.personal.marks import Erased
from natsoc._domain.repository import Repository
from natsoc._format.checkpoints import StoredCheckpoint
from natsoc._format.tokens import Position
from natsoc._tasks import run_together

RECENT, LONG = 25_000, 1000
"""So many states are kept: those used last, and beyond them those that cost most to load again."""
_LONG_HISTORY = 100
_PART = 4000
_LOADS_AT_ONCE = 64
_SPOILT = 2**64


@dataclass(slots=True)
class _Folded(Generic[S]):
    state: S
    length: int = 0
    sequence: int = 0
    """Its last event's. If that event comes again, its transaction was rolled back."""


class Folding(Generic[S, E]):
    """The states are its own, and are folded in place: a copy would cost as much as they are large.

    It relies on getting every event within one term, in order.
    """

    def __init__(self, repository: Repository[S, E]) -> None:
        self._store = repository.store
        self._states = repository._states
        self._size = max(RECENT, repository._states.cache_size)
        self._recent: OrderedDict[str, _Folded[S]] = OrderedDict()
        self._long: OrderedDict[str, _Folded[S]] = OrderedDict()
        self._knows_all = False
        """Whether an aggregate that is not kept must be new."""

    def begin_term(self, stored: StoredCheckpoint) -> None:
        self._recent.clear()
        self._long.clear()
        self._knows_all = Position.parse(stored.position).sequence == 0 and not stored.ahead

    async def fold(self, events: Sequence[Recorded[E]]) -> list[tuple[S, Recorded[E]]]:
        """For each aggregate among `events`: its state after them, and the last of them."""
        by_id: dict[str, list[Recorded[E]]] = {}
        for event in events:
            by_id.setdefault(event.aggregate_id, []).append(event)
        found = {id: self._find(own[0]) for id, own in by_id.items()}
        for event in events if self._states.codec.sealing else ():
            if type(event.data) is Erased:  # What came before is folded anew, with replacements.
                id = event.aggregate_id
                by_id[id], found[id] = by_id[id][by_id[id].index(event) :], None
        missing = [by_id[id][0] for id, folded in found.items() if folded is None]
        for start in range(0, len(missing), _LOADS_AT_ONCE):
            firsts = missing[start : start + _LOADS_AT_ONCE]
            loaded = await run_together(map(self._load_before, firsts))
            found |= {first.aggregate_id: each for first, each in zip(firsts, loaded, strict=True)}
        results = []
        for id, own in by_id.items():
            folded = found[id]
            assert folded
            self._keep(id, folded)
            results.append((self._advance(folded, own), own[-1]))
        return results

    def _find(self, first: Recorded[E]) -> _Folded[S] | None:
        id = first.aggregate_id
        folded = self._recent.get(id) or self._long.get(id)
        if folded and folded.sequence < first._record.sequence:
            return folded
        return self._new() if first.version == 1 or (self._knows_all and not folded) else None

    def _new(self) -> _Folded[S]:
        return _Folded(self._states.initial().lend())

    async def _load_before(self, event: Recorded[E]) -> _Folded[S]:
        if not self._states.codec.layout.can_reach(event.subject):
            raise unescaped_id(event.subject)
        session, sequence = self._store.log._connected(), event._record.sequence
        filter = self._store.filter(event.aggregate_id)
        history = await open_history(session, filter, session.deadline(), sequence)
        folded, end = self._new(), event.version or (await history.tip()).version
        # An `Erased` changes all that came before it, so with a keyring there is one part.
        step = end + 1 if self._states.codec.sealing else _PART
        for after in range(0, end, step):
            _, records = await history.between(after, min(after + step, end))
            start, history.deadline = Trusted(folded.state), session.deadline()
            folded.state = await replay(
                self._states, session, start, records, history.deadline, sequence
            )
            folded.length += len(records)
        return folded

    def _advance(self, folded: _Folded[S], events: list[Recorded[E]]) -> S:
        fold, state = self._states.fold, folded.state
        folded.sequence = _SPOILT  # in case `evolve` raises half way
        for event in events:
            if (state := fold.evolve(state, event.data)) is None:
                fold.check_none(event.data)
        folded.state, folded.sequence = state, events[-1]._record.sequence
        folded.length += len(events)
        return state

    def _keep(self, id: str, folded: _Folded[Any]) -> None:
        self._long.pop(id, None)
        self._recent[id] = folded
        self._recent.move_to_end(id)
        if len(self._recent) > self._size:
            self._knows_all = False
            id, oldest = self._recent.popitem(last=False)
            if oldest.length >= _LONG_HISTORY:
                self._long[id] = oldest
                if len(self._long) > LONG:
                    self._long.popitem(last=False)
