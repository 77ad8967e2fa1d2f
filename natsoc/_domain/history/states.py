"""One repository's aggregates: its cache of views, and the state that a command decides on.

A command normally decides on the cached state without reading, and lets the guard prove that state
current. If other writers often make the cache stale, `distrust` rises, and commands read the head
first for a while.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic

from natsoc._cache import Cache
from natsoc._domain.codec import Codec, Draft
from natsoc._domain.digest.folds import FoldDigest
from natsoc._domain.event import E
from natsoc._domain.history.events import Events
from natsoc._domain.history.fold import Fold, NoState
from natsoc._domain.history.isolation import Isolated, S
from natsoc._domain.history.snapshots import SnapshotStore
from natsoc._domain.personal.marks import Erased
from natsoc._errors import InvalidInput
from natsoc._exposure import note_exposure
from natsoc._log.session import NO_EVENTS, Era, KeyIndex, Lane, Session, Step, Tip, View

_USES_PER_STALE = 32
"""Reading the head first pays if more than one cached state in this many is stale.

A commit on a stale state makes the whole batch that it shares fail.
"""
_MOSTLY_NEW = 8
"""After this many new aggregates in a row, the next one is expected to be new too."""


@dataclass(slots=True, eq=False)
class States(Generic[S, E]):
    """The cached views of one repository, and the fold that makes their states."""

    codec: Codec[E]
    fold: Fold[S, E]
    cache_size: int = 0
    snapshots: SnapshotStore[S] | None = None
    isolate: type[Isolated[S]] = Isolated
    all_snapshots: Iterable[SnapshotStore[Any]] = ()
    """The snapshots of every repository on the same store."""
    learns_keys: ClassVar[bool] = True
    reads_events: ClassVar[bool] = True
    new_in_a_row: int = 0
    """How many of the latest aggregates that commands had to read were new."""
    distrust: int = 0
    """Rises with each cached state that proves stale, and falls with each `should_ask_first`."""
    digests: list[FoldDigest] = field(default_factory=list)
    """The digests that are not computed yet. That must happen before the next fold."""
    _cache: Cache[str, View] = field(init=False)  # by id
    _era: Era | None = None

    def __post_init__(self) -> None:
        self._cache = Cache(self.cache_size)

    @property
    def are_mostly_new(self) -> bool:
        return self.new_in_a_row >= _MOSTLY_NEW

    def should_ask_first(self, lane: Lane) -> bool:
        """Whether a command reads the head before it decides, although its state is cached."""
        self.distrust = max(self.distrust - 1, 0)
        return self.distrust > _USES_PER_STALE and not lane.is_busy

    def note_stale(self) -> None:
        self.distrust = min(self.distrust + _USES_PER_STALE, 4 * _USES_PER_STALE)

    def empty(self, lane: Lane, id: str, era: Era) -> View:
        return View(lane, self, id, era, NO_EVENTS, self.initial(), KeyIndex())

    def initial(self) -> Isolated[S]:
        while self.digests:
            self.digests.pop().read()
        return self.isolate(self.fold.initial())

    def cached(self, session: Session, id: str) -> View | None:
        """The cached view, which may be stale: only a guard or a read of the head can tell."""
        if session.era is not self._era:
            self._era = session.era
            self._cache.clear()
        if self.codec.sealing:
            note_exposure()
        return self._cache.use(id)

    def keep(self, view: View) -> None:
        """Cache a view, unless the cached one is as new, or is in use by pending steps."""
        if not self.cache_size or view.era is not self._era:
            return
        if present := self._cache.get(view.id):
            # The pending steps will advance the cached view as they are stored.
            is_in_use = view.lane.writes and present.is_at_tip
            if is_in_use or present.tip.sequence >= view.tip.sequence:
                return
        self._cache.keep(view.id, view)

    def forget(self, id: str) -> None:
        self._cache.pop(id, None)

    def next_step(self, lane: Lane, id: str, view: View | None) -> Step | None:
        """A step with the state after the lane's pending steps.

        Returns `None` if that takes a read or a wait.
        """
        if lane.is_stale or lane.era is not self._era or len(lane.writes) >= lane.longest_chain:
            return None
        if not lane.writes:
            if view is None or view.tip is not lane.tip:
                view = self._view_at_tip(lane, id, view)
            return self.step_after(view) if view else None

        # Find this repository's last pending step, and collect the later steps of other
        # repositories, newest first.
        others: list[Step] = []
        for pending in reversed(lane.writes.values()):
            if pending.view.owner is self:
                view = pending.view
                state = pending.state
                break
            others.append(pending)
        else:
            view = self._view_at_tip(lane, id, view)
            if view is None:
                return None
            state = view.state
        if others:
            state = self._after_others(state, others[::-1])
            if state is None:
                return None
        base = others[0] if others else pending
        indexes = (view.keys,) if self.learns_keys else ()
        if indexes:  # The keys of the other repositories' commits must reach this view too.
            for other in others:
                if not any(index is view.keys for index in other.indexes):
                    other.indexes += indexes
        return Step(
            lane,
            view,
            lane.changes,
            base,
            lane.tip,
            indexes,
            base.version,
            state,
            base.generations,
            base.is_removed,
        )

    def step_after(self, view: View) -> Step:
        """A step with the view's stored state, whatever is pending in the lane."""
        lane = view.lane
        tip = view.tip
        indexes = (view.keys,) if self.learns_keys else ()
        return Step(
            lane,
            view,
            lane.changes,
            None,
            tip,
            indexes,
            tip.version,
            view.state,
            tip.generations,
            tip.is_removed,
        )

    def _view_at_tip(self, lane: Lane, id: str, view: View | None) -> View | None:
        return view if view and view.is_at_tip else None

    def _after_others(self, start: Isolated[S], steps: Sequence[Step]) -> Isolated[S] | None:
        """The state after other repositories' new events, or `None` if they cannot be folded."""
        drafts = [
            self.codec.read_again(draft)
            for step in steps
            for draft in step.drafts
            if not draft.is_removal
        ]
        try:
            return self.apply(start, drafts)
        except InvalidInput:
            return None  # A load will say why, if they are stored.

    def tip_after(self, before: Tip, new: Events) -> Tip:
        sealing = self.codec.sealing
        if not sealing:
            return new.tip
        records = (record for _, record in new.records)
        return replace(new.tip, generations=sealing.generations_after(before.generations, records))

    def apply(self, start: Isolated[S], drafts: Sequence[Draft]) -> Isolated[S]:
        """The state after new events.

        If `evolve` raises on one, that event is refused, since it would break every later load.
        """
        state = start.value if start.is_frozen else start.lend()
        sealing = self.codec.sealing
        for draft in drafts:
            # The state after `Erased` can be had only by folding the whole history again.
            if sealing and type(draft.event) is Erased:
                raise InvalidInput("a command cannot decide on Erased; call keyring.erase(owner)")
            try:
                state = self.fold.after(state, draft.event)
            except NoState:
                raise
            except Exception as error:
                what = type(error).__name__ if sealing else repr(error)
                cause = None if sealing else error
                name = type(draft.event).__name__
                raise InvalidInput(f"{name} was not stored, as evolve raises {what}") from cause
        return self.isolate(state, start)
