"""The state at the head, with the cache and the snapshots that spare most of the work for it."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic

from natsoc._domain.codec import Codec, Draft
from natsoc._domain.event import E
from natsoc._domain.history.events import open_history
from natsoc._domain.history.isolation import Isolated, S
from natsoc._domain.history.key_index import KeyIndex, collect_keys
from natsoc._domain.history.linking import Numbered
from natsoc._domain.history.snapshots import SnapshotStore
from natsoc._domain.history.tip import Tip
from natsoc._errors import InvalidInput
from natsoc._log.session import Session
from natsoc._time import Deadline

_LONG_FOLD = 1000
"""Folding more events than this is progress, and leaves a command its whole time for the write."""


@dataclass(slots=True)
class Rehydrated(Generic[S]):
    """An aggregate as of `tip`."""

    tip: Tip
    state: Isolated[S]
    keys: KeyIndex
    """Later states of this history share and extend it, so it may reach past `tip`. The one at
    version 0 is never extended, since any history can follow an empty one."""
    saved: int = 0
    """The version of the latest snapshot."""


class States(Generic[S, E]):
    """One repository's aggregates."""

    def __init__(
        self,
        codec: Codec[E],
        initial: Callable[[], S],
        evolve: Callable[[S, E], S],
        cache_size: int,
        snapshots: SnapshotStore[S] | None,
    ) -> None:
        self.codec = codec
        self._initial = initial
        self._evolve = evolve
        self._cache_size = cache_size
        self._snapshots = snapshots
        self._cache: OrderedDict[str, Rehydrated[S]] = OrderedDict()
        self._session: Session | None = None

    def cached(self, session: Session, id: str) -> Rehydrated[S] | None:
        """Possibly stale: only a guarded write or a look at the head can prove it current."""
        if session is not self._session:  # The stream may have been replaced in between.
            self._session, self._cache = session, OrderedDict()
        return self._cache.get(id)

    async def at_head(
        self,
        session: Session,
        id: str,
        deadline: Deadline,
        known: Rehydrated[S] | None = None,
        at_least: int = 0,
    ) -> tuple[Rehydrated[S], Deadline]:
        """The present state, folded on from the cache, from `known` or from a snapshot.

        Also returns the deadline from here on, which is a later one after a long history.
        """
        with session.telemetry.span("load", self.codec.store, id):
            known = self.cached(session, id) or known
            snapshots = self._snapshots
            if not known and snapshots and (saved := await snapshots.load(session, id, deadline)):
                tip, state, latest = saved
                known = Rehydrated(tip, Isolated(state), KeyIndex(False, latest), tip.version)
            history = await open_history(session, self.codec.layout.filter(id), deadline, at_least)
            new = await history.since(known.tip) if known else None
            if known is None or new is None:
                self._cache.pop(id, None)
                keys = KeyIndex(keeps_older=not self._snapshots)
                known = Rehydrated(Tip(), Isolated(self._initial()), keys)
                new = await history.between(0)
            now = known
            if new.records:
                keys = known.keys if known.tip.version else KeyIndex(known.keys.keeps_older)
                folded = Isolated(self.fold(known.state, new.records))
                now = Rehydrated(new.tip, folded, keys, known.saved)
                collect_keys(now.keys.latest, new.records)
            deadline = session.deadline() if len(new.records) > _LONG_FOLD else history.deadline
            await self.keep(session, id, now, deadline)
            return now, deadline

    def fold(self, start: Isolated[S] | None, records: Iterable[Numbered]) -> S:
        """The state after stored events. `None` starts from the initial state."""
        state = (start or Isolated(self._initial())).lend()
        decode, evolve = self.codec.decode, self._evolve
        for _, record in records:
            if (event := decode(record)) is not None:
                try:
                    state = evolve(state, event)
                except Exception as error:
                    error.add_note(f"in evolve, at sequence {record.sequence} on {record.subject}")
                    raise
        return state

    def apply(self, start: Isolated[S], drafts: Sequence[Draft]) -> Isolated[S]:
        """The state after new events. One that `evolve` raises on would break every later load."""
        state = start.lend()
        for draft in drafts:
            try:
                state = self._evolve(state, draft.event)
            except Exception as error:
                name = type(draft.event).__name__
                raise InvalidInput(f"{name} was not stored, as evolve raises {error!r}") from error
        return Isolated(state)

    async def keep(self, session: Session, id: str, now: Rehydrated[S], deadline: Deadline) -> None:
        """Cache a state that is known to be stored, and save a snapshot if one is due."""
        now.keys.trim()
        present, snapshots, tip = self.cached(session, id), self._snapshots, now.tip
        if present and present.tip.sequence > tip.sequence:
            return
        self._cache[id] = now
        self._cache.move_to_end(id)
        if len(self._cache) > self._cache_size:
            self._cache.popitem(last=False)
        if (
            snapshots
            and tip.version - now.saved >= snapshots.every
            and not session.stream.read_only
        ):
            now.saved = tip.version
            await snapshots.save(session, id, tip, now.state.value, now.keys.latest, deadline)
