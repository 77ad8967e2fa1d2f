"""Folding events into states, with the cache and the snapshots that spare most of that work."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic

from natsoc._domain.codec import Codec, Draft
from natsoc._domain.event import E
from natsoc._domain.history.events import HistoryReader, Numbered, Stretch
from natsoc._domain.history.isolation import S, copy_of, is_frozen
from natsoc._domain.history.snapshots import KEYS_KEPT, SnapshotStore, Written
from natsoc._domain.history.tip import Tip
from natsoc._errors import InvalidInput
from natsoc._format.commits import new_event_id, read_stamp
from natsoc._format.keys import stored_key_id
from natsoc._format.subjects import MARKERS
from natsoc._log.session import Session
from natsoc._log.write.commit import Commit
from natsoc._time import Deadline

_LONG_FOLD = 1000
"""Folding more events than this is progress, and leaves a command its whole time for the write."""


class State(Generic[S]):
    """A state that no caller's code has a reference to, unless it is immutable."""

    __slots__ = ("_frozen", "value")

    def __init__(self, value: S) -> None:
        self.value = value
        self._frozen = is_frozen(value)

    def lend(self) -> S:
        return self.value if self._frozen else copy_of(self.value)


@dataclass(slots=True)
class Folded(Generic[S]):
    """An aggregate as of `tip`."""

    tip: Tip
    state: State[S]
    keys: dict[str, Written]
    """By key id. Later folds of this history share and extend it, so it may reach past `tip`."""
    saved: int = 0
    """The version of the latest snapshot."""


class States(Generic[S, E]):
    def __init__(
        self,
        codec: Codec[E],
        initial: Callable[[], S],
        evolve: Callable[[S, E], S],
        size: int,
        snapshots: SnapshotStore[S] | None,
    ) -> None:
        self.codec = codec
        self._initial = initial
        self._evolve = evolve
        self._size = size
        self._snapshots = snapshots
        self._cache: OrderedDict[str, Folded[S]] = OrderedDict()
        self._session: Session | None = None

    def cached(self, session: Session, id: str) -> Folded[S] | None:
        """Possibly stale: only a guarded write or a look at the head can vouch for it."""
        if session is not self._session:  # The stream may have been replaced in between.
            self._session, self._cache = session, OrderedDict()
        return self._cache.get(id)

    async def fresh(
        self,
        session: Session,
        id: str,
        deadline: Deadline,
        at_least: int = 0,
        known: Folded[S] | None = None,
    ) -> Folded[S]:
        with session.telemetry.span("load", self.codec.store, id):
            known = self.cached(session, id) or known
            if (
                known is None
                and self._snapshots
                and (saved := await self._snapshots.load(session, id, deadline))
            ):
                known = Folded(saved[0], State(saved[1]), saved[2], saved[0].version)
            history = await HistoryReader.open(
                session, self.codec.layout.filter(id), deadline, at_least
            )
            stretch = await history.since(known.tip) if known else None
            if known is None or stretch is None:
                self._cache.pop(id, None)
                known, stretch = Folded(Tip(), State(self._initial()), {}), await history.between(0)
            folded = self._extend(known, stretch) if stretch.records else known
            if len(stretch.records) > _LONG_FOLD:
                deadline.renew()
            await self._keep(session, id, folded, deadline)
            return folded

    def replay(self, records: Iterable[Numbered]) -> S:
        return self._fold(State(self._initial()).lend(), records)

    def apply(self, state: State[S], drafts: Sequence[Draft]) -> State[S]:
        """The state after new events. One that `evolve` raises on would break every later load."""
        if not drafts:
            return state
        value = state.lend()
        for draft in drafts:
            try:
                value = self._evolve(value, draft.event)
            except Exception as error:
                name = type(draft.event).__name__
                raise InvalidInput(f"{name} was not stored, as evolve raises {error!r}") from error
        return State(value)

    async def stored(
        self,
        session: Session,
        id: str,
        base: Folded[S],
        drafts: Sequence[Draft],
        state: State[S],
        commit: Commit,
        end: int,
        deadline: Deadline,
        behind: int = 0,
    ) -> Folded[S]:
        """Take in a commit that ended at `end`, with `behind` messages after this aggregate's."""
        tip = base.tip.after(
            drafts,
            end - behind,
            new_event_id(
                commit.id, sum(not m[0].startswith(MARKERS) for m in commit.messages) - behind
            ),
        )
        keys = base.keys if base.tip.version else {}
        keys[commit.message_id] = Written(tip.version, len(drafts), end)
        folded = Folded(tip, state, keys, base.saved)
        await self._keep(session, id, folded, deadline)
        return folded

    def _extend(self, known: Folded[S], stretch: Stretch) -> Folded[S]:
        state = State(self._fold(known.state.lend(), stretch.records))
        keys = known.keys if known.tip.version else {}  # An empty one can precede any history.
        for version, record in stretch.records:
            stamp = read_stamp(record)
            if stamp and (key := stored_key_id(record, stamp)):
                end, earlier = record.sequence + stamp.size - stamp.place, keys.get(key)
                if earlier is None:
                    keys[key] = Written(version, 1, end)
                elif stamp.place > 1 and earlier.version + 1 == version:
                    keys[key] = Written(version, earlier.length + 1, end)
        return Folded(stretch.tip, state, keys, known.saved)

    def _fold(self, state: S, records: Iterable[Numbered]) -> S:
        decode, evolve = self.codec.decode, self._evolve
        for _, record in records:
            if (event := decode(record)) is not None:
                try:
                    state = evolve(state, event)
                except Exception as error:
                    error.add_note(f"in evolve, at sequence {record.sequence} on {record.subject}")
                    raise
        return state

    async def _keep(self, session: Session, id: str, folded: Folded[S], deadline: Deadline) -> None:
        present = self.cached(session, id)
        if self._size and (present is None or present.tip.sequence <= folded.tip.sequence):
            self._cache[id] = folded
            self._cache.move_to_end(id)
            if len(self._cache) > self._size:
                self._cache.popitem(last=False)
        snapshots, tip = self._snapshots, folded.tip
        if (
            snapshots
            and tip.version - folded.saved >= snapshots.every
            and not session.stream.read_only
        ):
            folded.saved = tip.version
            if len(folded.keys) > 2 * KEYS_KEPT:
                folded.keys = dict(list(folded.keys.items())[-KEYS_KEPT - KEYS_KEPT // 2 :])
            await snapshots.save(session, id, tip, folded.state.value, folded.keys, deadline)
