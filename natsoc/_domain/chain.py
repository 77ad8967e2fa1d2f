"""An aggregate's commits that this process has decided, and the server has not yet stored.

The next command decides on the state after them. Nothing here is ever shown by a `load`.
"""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from natsoc._domain.codec import Draft
from natsoc._domain.history.isolation import Isolated
from natsoc._domain.history.snapshots import Rehydrated
from natsoc._domain.history.states import States
from natsoc._domain.history.tip import Tip
from natsoc._domain.personal.generations import Generations
from natsoc._domain.turns import Turn, too_late
from natsoc._format.commits import new_event_id
from natsoc._format.keys import KeyedCommit
from natsoc._format.links import LINK_HEADERS, BatchLinks
from natsoc._log.session import OPEN, STORED, Pending, Session
from natsoc._tasks import wait_at_most, wake
from natsoc._time import Deadline

MOST_STEPS = 2000
"""Two full batches. Each step holds a state."""


class Chain:
    """It exists only while a call uses the aggregate, or a commit to it is pending."""

    __slots__ = (
        "_waiters",
        "filter",
        "keys",
        "last_stored",
        "most",
        "session",
        "steps",
        "stored",
        "turn",
        "users",
    )

    def __init__(self, session: Session, filter: str) -> None:
        self.session = session
        self.filter = filter
        self.users = 0
        self.turn = Turn()
        self.steps: list[Step] = []
        self.most = MOST_STEPS
        """A failure makes all later steps decide again, so it halves this. A stored one adds 1."""
        self._waiters: tuple[asyncio.Future[None], ...] = ()
        self.last_stored: Step | None = None
        self.keys: dict[str, Step] = {}
        """The steps by key id. A generated key counts, as its call can end before its batch."""
        self.stored: dict[States[Any, Any], Rehydrated[Any]] = {}
        """The latest stored state of each repository that decides on these steps."""

    @property
    def newest(self) -> "Step | None":
        """A command was overtaken if this has changed since it took its state."""
        return self.steps[-1] if self.steps else self.last_stored

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            del self.session.chains[self.filter]
            self.last_stored = None  # It refers back, and a cycle would wait for the collector.

    async def wait_for_a_step(self, deadline: Deadline) -> None:
        """Until one has been stored, or has failed."""
        if deadline.remaining <= deadline.margin:
            raise too_late(self.filter, deadline)
        self._waiters += (ended := asyncio.get_running_loop().create_future(),)
        await wait_at_most(ended, deadline.remaining - deadline.margin)

    def state_after(
        self, states: States[Any, Any], at_hand: Iterable[Rehydrated[Any] | None]
    ) -> Isolated[Any] | None:
        """One repository's state after all steps; `None` if it lacks the state before them."""
        others: list[Step] = []
        for step in reversed(self.steps):
            if step.states is states:
                state = step.state
                break
            others.append(step)
        else:
            stored = states.find(self.steps[0].tip_before, [self.stored.get(states), *at_hand])
            if stored is None:
                return None
            self.stored[states], state = stored.to_write_on(), stored.state
        if not others:
            return state
        return states.apply_others(state, [d for step in reversed(others) for d in step.drafts])

    def add(self, step: "Step", stored: Rehydrated[Any], message_id: str) -> None:
        if isinstance(step.before, Step):  # That may have been stored meanwhile, with its key.
            self.stored.setdefault(step.states, stored)
        else:
            self.stored = {step.states: stored.to_write_on()}
        self.keys[message_id] = step
        self.steps.append(step)
        self.users += 1

    def remove(self, step: "Step", message_id: str) -> None:
        self.steps.remove(step)
        if self.keys.get(message_id) is step:
            del self.keys[message_id]
        for waiter in self._waiters:
            wake(waiter)
        self._waiters = ()


@dataclass(slots=True, eq=False)
class Step:
    """What one commit adds to one aggregate."""

    chain: Chain
    states: States[Any, Any]
    id: str
    before: "Step | Tip"
    drafts: Sequence[Draft]
    version: int
    state: Isolated[Any]
    behind: int
    """How many messages of its commit follow its last event."""
    generations: Generations
    pending: "Decided" = field(init=False)
    links: BatchLinks | None = None
    # The rest is set once it is stored.
    sequence: int = 0
    written: KeyedCommit | None = None
    now: Rehydrated[Any] | None = None
    """Only for a repository's last step in a batch."""
    _tip: Tip | None = None

    @property
    def tip_before(self) -> Tip:
        return self.before.tip if isinstance(self.before, Step) else self.before

    @property
    def tip(self) -> Tip:
        if self._tip is None:
            assert self.links
            event_id = new_event_id(self.pending.commit.id, self.pending.events - self.behind)
            links = self.links.stored_at(self.sequence)
            self._tip = Tip(self.version, self.sequence, event_id, links, self.generations)
        return self._tip

    def end(self) -> None:
        chain, pending = self.chain, self.pending
        steps, message_id = chain.steps, pending.commit.message_id
        chain.remove(self, message_id)
        if pending.fate is STORED:
            chain.most += chain.most < MOST_STEPS
            self.sequence, chain.last_stored = pending.end - self.behind, self
            self.written = KeyedCommit(self.version, len(self.drafts), pending.end)
            for each in chain.stored.values():
                each.keys.add(message_id, self.written)
            if not (steps and steps[0].pending.end and steps[0].states is self.states):
                earlier = chain.stored[self.states]
                self.now = Rehydrated(self.tip, self.state, earlier.keys, earlier.saved)
                chain.stored[self.states] = self.now
                chain.session.era.note_newest(chain.filter, self.sequence)
                self.states.remember(chain.session, self.id, self.now)
        elif not isinstance(self.before, Step) or self.before.pending.fate in (OPEN, STORED):
            chain.most = min(chain.most, len(steps) + 1) // 2 or 1
        self.before = _NO_TIP  # Else the newest step would keep all earlier ones alive.
        chain.release()


_NO_TIP = Tip()
_size = attrgetter("size")


@dataclass(slots=True, eq=False)
class Decided(Pending):
    """A command's commit. Its links depend on its batch, so they are written last."""

    steps: Sequence[Step] = ()
    events: int = 0
    room: int = 0
    """For links in a message. They are hints, and are left out where they would not fit."""

    def placed(self, start: int, notes: dict[str, Any]) -> None:
        messages = self.commit.messages
        for step in self.steps:
            if (links := notes.get(step.chain.filter)) is None:
                tip = step.tip_before
                links = BatchLinks(tip.links, tip.sequence)
            place, sizes = len(messages) - step.behind, list(map(_size, step.drafts))
            headers = messages[place - 1][2]
            if step.links:  # from an earlier batch
                for name in LINK_HEADERS:
                    headers.pop(name, None)
            step.links = notes[step.chain.filter] = links.then(start + place, step.version, sizes)
            if len(step.links.earlier.text) < self.room:
                headers.update(step.links.headers())

    def ended(self) -> None:
        for step in self.steps:
            step.end()
        self.steps = ()
