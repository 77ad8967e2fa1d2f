"""A commit from when the log takes it until its fate is known, and what rests on it meanwhile."""

import asyncio
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from natsoc._format.record import Record
from natsoc._log.write.commit import Commit
from natsoc._log.write.settle import Receipt
from natsoc._time import Deadline
from natsoc._wire.acks import Ack

Outcome = Receipt | Exception | None
"""`None`: it was decided on a commit that has proved absent, so it must be decided again."""


class Fate(Enum):
    OPEN = auto()
    STORED = auto()
    ABSENT = auto()  # for good
    UNKNOWN = auto()


OPEN, STORED, ABSENT, UNKNOWN = Fate


@dataclass(slots=True, eq=False)
class Pending:
    """With no messages it is a *check*: a refusal or a no-op, which rests on its guards too."""

    commit: Commit
    deadline: Deadline
    search_key: bool = True
    shares: bool = True
    writes: Mapping[str, int] | None = None
    """For a command: each aggregate that it writes, by filter, with how many of the commit's
    messages follow that aggregate's last. `None` for a commit that can be in no chain."""
    bases: Mapping[str, "Pending"] | None = None
    """For each filter, the commit that it was decided on, if that was not stored yet. The guard's
    sequence is then that commit's to give."""
    fate: Fate = OPEN
    end: int = 0
    """Once stored, the sequence of its last message."""
    dependents: "list[Pending] | None" = None
    answers: Sequence[Ack] = ()
    """To the earlier batches that it was in."""
    is_suspect: bool = False
    """Whether one of its guards has probably failed, so that reading comes before sending."""
    doubt: tuple[float, int] | None = None
    """If an earlier batch with it may have been stored: that flight's `began` and `before`."""
    unproved: Mapping[str, int] | None = None
    """For a check: its guards that no batch has proved, if one has proved some."""
    heads: Mapping[str, Record | None] | None = None
    """For a check: the newest match of each guard that no batch has proved."""
    failed_guards: Collection[str] = ()
    """After a `Conflict`, which names only one of them."""
    answer: "asyncio.Future[Outcome]" = field(init=False)

    def placed(self, start: int, notes: dict[str, Any]) -> None:
        """It is about to go after `start` other messages, in a batch that shares these `notes`."""

    def ended(self) -> None:
        """Its fate has just been set, and no caller has heard yet. This must not raise."""

    def sequence(self, filter: str) -> int | None:
        """What the guard on `filter` must name; `None` if that rests on what is not stored."""
        if not self.bases or (base := self.bases.get(filter)) is None:
            return self.commit.guards[filter]
        return base.end - base.writes[filter] if base.writes and base.fate is STORED else None

    def is_proved_by(self, held: Container[str]) -> bool:
        """For a check: these guards held in its batch, first sent after its call began."""
        left = self.unproved or self.commit.guards
        self.unproved = {filter: left[filter] for filter in left if filter not in held}
        return not self.unproved

    def rest_on_bases(self) -> None:
        for base in (self.bases or {}).values():
            if base.fate is OPEN:
                base.dependents = base.dependents or []
                base.dependents.append(self)

    def falls_with_it(self) -> "Iterator[Pending]":
        """The open commits that rest on this one, directly or not, nearest first."""
        waiting, seen = [self], set()
        for pending in waiting:
            for dependent in pending.dependents or ():
                if dependent.fate is OPEN and dependent not in seen:
                    seen.add(dependent)
                    waiting.append(dependent)
                    yield dependent
