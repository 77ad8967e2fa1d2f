"""What this process knows of one aggregate: where its history ends, and what is on its way there.

A lane is the cache and the chain at once. Its `tip` is the end of what is stored. Its `writes` are
the steps that have been decided since, each on the state after the one before. The next command
decides on the state after them all, and does not wait for their acks.

A lane lives as long as a repository's cache, a call or a pending commit refers to it. States,
events and generations belong to the layer above, and are only carried here.
"""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from natsoc._format.commits import event_id, new_event_id
from natsoc._format.keys import KeyedCommit
from natsoc._format.links import BatchLinks, HistoryLinks
from natsoc._format.record import Record
from natsoc._log.read.era import Era
from natsoc._log.write.key_index import KeyIndex
from natsoc._tasks import wake

if TYPE_CHECKING:
    from natsoc._log.write.commit import Commit

LONGEST_CHAIN = 2000
"""Two full batches. Each step holds a state."""
_CHAIN_AFTER_CONFLICT = 16


@dataclass(slots=True)
class Tip:
    """The end of an aggregate's history: all that the next commit needs to know of it."""

    version: int = 0
    sequence: int = 0
    event_id: str = ""
    links: HistoryLinks = field(default_factory=HistoryLinks)
    generations: Mapping[str, Any] = field(default_factory=dict)
    """In a store with a keyring: which key each owner's next personal value goes under."""
    is_removed: bool = False

    def is_at(self, record: Record | None) -> bool:
        """Whether `record` is the last event. After a restore, another may have its sequence."""
        if record is None:
            return self.sequence == 0
        return record.sequence == self.sequence and event_id(record) == self.event_id


NO_EVENTS = Tip()


@dataclass(slots=True, eq=False)
class View:
    """One repository's state of an aggregate, as of `tip`. It has only what is stored."""

    lane: "Lane"
    owner: Any
    id: str
    era: Era
    tip: Tip
    state: Any
    keys: KeyIndex
    """The index is shared with later views of this history, and so may reach past `tip`."""
    saved: int = 0
    """The version of the latest snapshot."""

    @property
    def is_at_tip(self) -> bool:
        """Whether it has all that its lane knows to be stored."""
        return self.tip.sequence == self.lane.tip.sequence and self.era is self.lane.era

    def moved_to(self, tip: Tip, state: Any) -> "View":
        return View(self.lane, self.owner, self.id, self.era, tip, state, self.keys, self.saved)


@dataclass(slots=True, eq=False)
class Step:
    """One commit's part in one lane: what it was decided on, and what it adds, if anything."""

    lane: "Lane"
    view: View
    """The view that gets `state` once the step is stored."""
    changes: int
    """The lane's `changes` when the step was taken."""
    base: "Step | None"
    """The pending write that it was decided on. With none, that was `tip`."""
    tip: Tip
    indexes: tuple[KeyIndex, ...]
    """The indexes that get its commit's key: one for each view that has this step's events."""
    # The next four fields include the step's own events.
    version: int
    state: Any
    generations: Mapping[str, Any]
    is_removed: bool
    drafts: Sequence[Any] = ()
    """Its events, which the log does not look into."""
    sizes: tuple[int, ...] = ()
    """About how many bytes each of them takes."""
    last_event: int = 0
    """The place of its last event among all of its commit's, counted from 1."""
    commit: "Commit | None" = None
    """Its commit, while the step is pending."""
    # Once it is stored:
    sequence: int = 0  # of its last event
    end: int = 0  # the last sequence of its commit

    @property
    def is_overtaken(self) -> bool:
        """Whether its lane no longer ends in the state that it was taken from."""
        return self.lane.changes != self.changes

    @property
    def base_sequence(self) -> int:
        """The sequence of the last event that it was decided on; 0 if none, or not yet stored."""
        return self.base.sequence if self.base else self.tip.sequence

    @property
    def written(self) -> KeyedCommit:
        return KeyedCommit(self.version, len(self.drafts), self.end)

    def overtake(self) -> None:
        """Mark a step that was taken from an earlier state than the lane's last."""
        self.changes = self.lane.changes - 1

    def drop_events(self) -> None:
        """Take the events back, for a command that was refused after all."""
        self.version -= len(self.drafts)
        self.drafts = ()


class Lane:
    __slots__ = (
        "__weakref__",
        "_waiters",
        "changes",
        "changes_at_read",
        "era",
        "filter",
        "is_stale",
        "loads",
        "longest_chain",
        "reads",
        "tip",
        "writes",
    )

    def __init__(self, filter: str) -> None:
        self.filter = filter
        self.tip = NO_EVENTS
        self.era: Era | None = None
        """The era in which `tip` was read."""
        self.is_stale = True
        """Whether `tip` is unknown, or likely to be out of date. It must be read before a use."""
        self.writes: dict[str, Step] = {}
        """The pending steps with events, in order, by message id: that is, by key."""
        self.reads: dict[Step, None] = {}
        """The pending steps that only rest on the lane."""
        self.loads: dict[object, Any] = {}
        """The loads that are under way, by the owner of their view."""
        self.changes = 0
        """How often the end of the lane has changed. Storing a pending step does not change it."""
        self.changes_at_read = 0
        """The value of `changes` when a read last found another writer's events."""
        self.longest_chain = LONGEST_CHAIN
        """The most steps that may be pending. A failure makes all later steps decide again, so it
        cuts this to half their number. Each stored step adds 1.
        """
        self._waiters: tuple[asyncio.Future[None], ...] = ()

    @property
    def is_busy(self) -> bool:
        return bool(self.writes or self.reads)

    def note_read(self, tip: Tip, era: Era, earlier: Tip) -> None:
        """Take the tip from a read. `earlier` is the lane's own when that read began.

        A history that is shorter than `earlier` was purged or restored.
        """
        if self.is_busy:  # Its pending steps rest on the present tip.
            known = next(reversed(self.writes.values()), self.tip)
            self.is_stale |= tip.version > known.version
            return
        if tip.sequence < self.tip.sequence and self.tip is not earlier:
            return
        if tip.sequence != self.tip.sequence or era is not self.era:
            self.changes += 1
            self.changes_at_read = self.changes
        self.tip = tip
        self.era = era
        self.is_stale = False

    def add(self, step: Step, commit: "Commit") -> None:
        step.commit = commit
        if step.drafts:
            self.writes[commit.message_id] = step
            self.changes += 1
        else:
            self.reads[step] = None

    def store(self, step: Step, commit: "Commit", links: BatchLinks | None) -> None:
        """Take a step off, as stored or proved. `links` are those of this lane in its batch."""
        step.commit = None
        if self._waiters:
            self._wake()
        if not step.drafts:
            del self.reads[step]
            return
        del self.writes[commit.message_id]
        step.end = commit.end
        step.sequence = commit.end - commit.events + step.last_event
        step.base = None  # Else the newest step would keep all earlier ones alive.
        for index in step.indexes:
            if commit.key or index.takes_generated:
                index.add(commit.message_id, step.version, len(step.drafts), step.end)
        if self.longest_chain < LONGEST_CHAIN:
            self.longest_chain += 1
        if links and links.version == step.version:  # Only the batch's last step moves the tip.
            view = step.view
            last_event = new_event_id(commit.id, step.last_event)
            after = links.stored_at(step.sequence)
            view.tip = Tip(
                step.version, step.sequence, last_event, after, step.generations, step.is_removed
            )
            view.state = step.state
            view.era.note_newest(self.filter, step.sequence)
            self.tip = view.tip

    def drop(self, step: Step, by_conflict: bool = False) -> "list[Commit]":
        """Take off a step that is not stored. Returns the commits that were decided on it."""
        if step.commit is None:
            return []
        self._wake()
        if not step.drafts:
            del self.reads[step]
            step.commit = None
            return []
        later: list[Step] = []
        while True:
            _, last = self.writes.popitem()
            if last is step:
                break
            later.append(last)
        if later:
            least = _CHAIN_AFTER_CONFLICT if by_conflict else 1
            self.longest_chain = max(len(later) // 2, least)
        readers = [each for each in self.reads if each.version >= step.version]
        for each in readers:
            del self.reads[each]
        self.changes += 1
        fallen = [*reversed(later), *readers]
        commits = [each.commit for each in fallen if each.commit]
        for each in (step, *fallen):
            each.commit = None
        return commits

    def next_end(self) -> "asyncio.Future[None]":
        """A future that is done when the next pending step has been taken off."""
        ended = asyncio.get_running_loop().create_future()
        self._waiters += (ended,)
        return ended

    def _wake(self) -> None:
        for waiter in self._waiters:
            wake(waiter)
        self._waiters = ()
