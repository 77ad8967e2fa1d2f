"""An aggregate as one attempt sees it: what it decides on, and the events to add."""

from dataclasses import dataclass
from typing import Any, Self

from natsoc._domain.chain import Chain, Step
from natsoc._domain.codec import Draft
from natsoc._domain.history.isolation import Isolated
from natsoc._domain.history.snapshots import Rehydrated
from natsoc._domain.history.states import States
from natsoc._domain.personal.generations import Generations
from natsoc._format.keys import Key, KeyedCommit


@dataclass(slots=True)
class Aggregate:
    states: States[Any, Any]
    id: str
    filter: str
    chain: Chain
    newest: Step | None
    """The chain's, when the state was taken."""
    stored: Rehydrated[Any]
    version: int  # before `drafts`
    before: Isolated[Any]
    state: Isolated[Any]  # after `drafts`
    drafts: list[Draft]
    is_fresh: bool = False
    """Whether it was read for this attempt, so that the cache is not to blame for a conflict."""
    base: Step | None = None
    """The pending commit that `version` and `before` come from. `stored` is then older."""
    first_use: Step | None = None  # a pending commit under the attempt's key
    first_write: KeyedCommit | None = None  # a stored one

    @classmethod
    def at(
        cls,
        states: States[Any, Any],
        id: str,
        chain: Chain,
        stored: Rehydrated[Any],
        is_fresh: bool,
    ) -> Self:
        version, state, newest = stored.tip.version, stored.state, chain.last_stored
        return cls(
            states, id, chain.filter, chain, newest, stored, version, state, state, [], is_fresh
        )

    @classmethod
    def after_steps(
        cls, states: States[Any, Any], id: str, chain: Chain, state: Isolated[Any], key: Key | None
    ) -> Self:
        base, stored = chain.steps[-1], chain.stored[states]
        made = cls(states, id, chain.filter, chain, base, stored, base.version, state, state, [])
        made.base, made.first_use = base, key and chain.keys.get(key.id)
        return made

    @property
    def generations(self) -> Generations:
        """Before `drafts`."""
        return (self.base or self.stored.tip).generations

    def note_base_stored(self) -> None:
        if base := self.base:
            self.stored = Rehydrated(base.tip, self.before, self.stored.keys, self.stored.saved)
            if self.first_use and not self.first_write:
                self.first_write = self.first_use.written
            self.base = None
