"""Where histories end, for `append`, which needs no state."""

from collections.abc import Iterable, Sequence
from typing import Any

from natsoc._domain.codec import Codec
from natsoc._domain.event import E
from natsoc._domain.history.events import AggregateHistory
from natsoc._domain.history.fold import Fold
from natsoc._domain.history.isolation import Isolated, Trusted
from natsoc._domain.history.snapshots import SnapshotStore
from natsoc._domain.history.states import States
from natsoc._errors import HistoryLost
from natsoc._log.session import NO_EVENTS, Lane, Step, Tip, View

_CACHED = 1024
_CACHED_WITH_KEYRING = 10_000


class _Stateless(States[None, E]):
    """A `States` that folds nothing, so every state is `None`."""

    reads_events = False

    def __init__(self, codec: Codec[E], all_snapshots: Iterable[SnapshotStore[Any]] = ()) -> None:
        size = _CACHED_WITH_KEYRING if codec.sealing else _CACHED
        fold: Fold[None, E] = Fold(lambda: None, lambda *_: None)
        super().__init__(codec, fold, size, isolate=Trusted, all_snapshots=all_snapshots)

    def _after_others(self, start: Isolated[None], steps: Sequence[Step]) -> Isolated[None]:
        return start


class KeyedTips(_Stateless[E]):
    """For appends with a key: a tip and the keys. A load reads the history, but decodes nothing."""

    def is_current(self, id: str) -> bool:
        view = self._cache.get(id)
        return view is not None and view.is_at_tip


class Tips(_Stateless[E]):
    """For appends with no key: only a tip, which any lane can give without a read."""

    learns_keys = False

    async def read(
        self, lane: Lane, id: str, known: View | None, history: AggregateHistory
    ) -> View:
        """Find the tip, by reading only the newest event.

        With a keyring, a tip also has the owners' generations. So this reads all events since
        `known`, but decrypts none.
        """
        view = self.empty(lane, id, history.era)
        if self.codec.sealing:
            view.tip = await self._read_on(known.tip if known else NO_EVENTS, history)
        else:
            view.tip = await history.tip()
        self.forget(id)
        return view

    async def _read_on(self, tip: Tip, history: AggregateHistory) -> Tip:
        try:
            while part := await history.next_part(tip):
                tip = self.tip_after(tip, part)
            new = await history.since(tip)
            if new is None:
                tip = NO_EVENTS
                new = await history.between(0)
        except HistoryLost:
            # What is left of a history with a gap can still be read, so it must be erasable.
            tip = NO_EVENTS
            new = await history.what_is_left()
        return self.tip_after(tip, new)

    def _view_at_tip(self, lane: Lane, id: str, view: View | None) -> View:
        if view is None or not view.is_at_tip:
            assert lane.era
            view = self.empty(lane, id, lane.era)
            view.tip = lane.tip
            self.keep(view)
        return view
