"""Which waiting commits go in which batch. No I/O is here.

The server checks every guard of a batch against the state before it. A command may therefore follow
another on the same aggregate only if it was decided on that one: a *chain*. An aggregate is in at
most one batch at a time, and its commits leave in the order in which they came.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Any

from natsoc._format.record import Outgoing
from natsoc._log.write.commit import Commit
from natsoc._log.write.pending import OPEN, Pending
from natsoc._log.write.sharing import MAX_BYTES, Footprint

_BATCHES_PER_ROUND = 16


@dataclass(slots=True, eq=False)
class Batch:
    members: list[Pending] = field(default_factory=list)  # with the checks
    commits: list[Pending] = field(default_factory=list)
    expected: dict[str, int] = field(default_factory=dict)
    """For every filter of a member, the sequence of its newest match before the batch."""
    writers: dict[str, Pending] = field(default_factory=dict)
    """For each aggregate that it writes, the last commit to do so."""
    messages: int = 0
    size: int = 0
    _message_ids: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, pending: Pending) -> "Batch":
        """Like `add`, but quicker, for a commit that goes alone and rests on no other."""
        commit, members = pending.commit, [pending]
        writers = dict.fromkeys(pending.writes or (), pending)
        return cls(members, members, dict(commit.guards), writers, len(commit.messages))

    def admits(self, pending: Pending, max_messages: int) -> bool:
        """Whether a command was decided on just the state that it would follow here."""
        commit, bases = pending.commit, pending.bases or {}
        for filter in pending.unproved or commit.guards:
            if writer := self.writers.get(filter):
                if bases.get(filter) is not writer:
                    return False
            elif (at := pending.sequence(filter)) is None or self.expected.get(filter, at) != at:
                return False
        if not self.commits:
            return True
        if not commit.messages:  # What was first sent before the check began proves nothing to it.
            return not self.commits[0].doubt
        return (
            pending.shares
            and self.commits[0].shares
            and self.messages + len(commit.messages) <= max_messages
            and self.size + commit.size <= MAX_BYTES
            and commit.message_id not in self._message_ids
        )

    def add(self, pending: Pending) -> None:
        commit = pending.commit
        self.members.append(pending)
        for filter in pending.unproved or commit.guards:
            if filter not in self.expected:
                self.expected[filter] = pending.sequence(filter) or 0
        if commit.messages:
            self.commits.append(pending)
            self.messages += len(commit.messages)
            self.size += commit.size
            self._message_ids.add(commit.message_id)
            for filter in pending.writes or ():
                self.writers[filter] = pending

    def seal(self) -> Commit:
        """All its commits as one, which is what is sent, resent and settled."""
        notes: dict[str, Any] = {}
        first = self.commits[0]
        if len(self.commits) == 1:
            if first.bases:
                first.commit.guard_with(self.expected)
            first.placed(0, notes)
            return first.commit
        messages: list[Outgoing] = []
        guards: dict[str, int] = {}
        written: set[str] = set()
        for pending in self.commits:
            commit = pending.commit
            if pending.bases:
                commit.guard_with(self.expected)
            pending.placed(len(messages), notes)
            messages += commit.after_writes_to(written) if pending.bases else commit.messages
            guards.update(commit.guards)
            written.update(pending.writes or ())
        parts = [pending.commit for pending in self.commits]
        return Commit(parts[0].id, parts[0].message_id, guards, messages, parts=parts)

    def blame(self, failed_guards: Iterable[str], known_ids: Container[str]) -> None:
        """It is absent for good. The commits that may be why go alone next, to find out."""
        failed, blamed = set(failed_guards), []
        for pending in self.commits:
            pending.is_suspect = not failed.isdisjoint(pending.commit.guards)
            failed.difference_update(pending.writes or ())  # The rest rest on this one.
            if pending.is_suspect or pending.commit.message_id in known_ids:
                blamed.append(pending)
        for pending in blamed or self.commits:
            pending.shares = False


def form_batches(
    queue: Iterable[Pending],
    busy: Container[str],
    moving: set[tuple[str, int]],
    max_messages: int,
    room: float,
) -> tuple[list[Batch], list[Pending]]:
    """The batches to send now, with about `room` messages, and the commits that must wait.

    `busy` has the aggregates of the batches in flight. `moving` has the guards that transactions in
    flight rest on and will move, and gets those of the new batches.
    """
    batches: list[Batch] = []
    waiting: list[Pending] = []
    owners: dict[str, Batch | None] = {}  # None: an earlier commit on that aggregate waits
    commands, checks = Batch(), Batch()
    transactions: list[tuple[Footprint, Batch]] = []
    for pending in (rest := iter(queue)):
        if pending.fate is not OPEN:
            continue
        if room <= 0:
            return batches, [*waiting, pending, *rest]
        commit, batch = pending.commit, None
        if pending.writes is None:
            batch = _place_transaction(pending, transactions, moving, max_messages)
        else:
            filters = pending.unproved or commit.guards
            joined = {owners.get(f) for f in filters if f in owners or f in busy}
            if not joined:
                batch = commands if commit.messages else checks
                if not pending.shares:
                    batch = Batch()
                elif batch.commits and not batch.admits(pending, max_messages):
                    batch = commands = Batch()
            elif len(joined) == 1:
                batch = joined.pop()
            # A check is proved by reading, which a write in the same batch would overtake.
            if batch and (
                (batch is checks and commit.messages) or not batch.admits(pending, max_messages)
            ):
                batch = None
            for filter in filters:
                owners[filter] = batch
        if batch is None:
            waiting.append(pending)
        else:
            batches += () if batch.members else (batch,)
            batch.add(pending)
            room -= len(commit.messages)
    return batches, waiting


def _place_transaction(
    pending: Pending,
    groups: list[tuple[Footprint, Batch]],
    moving: set[tuple[str, int]],
    max_messages: int,
) -> Batch | None:
    guards = pending.commit.guards.items()
    if not pending.shares:
        return Batch()
    if not moving.isdisjoint(guards):  # It must fail if that rival is stored.
        pending.is_suspect = True
        return None
    if pending.is_suspect:
        return Batch()
    own = Footprint(pending.commit)
    for footprint, batch in groups:
        agree = all(batch.expected.get(filter, at) == at for filter, at in guards)
        if agree and footprint.admits(own, max_messages):
            footprint.add(own)
            break
    else:
        if len(groups) == _BATCHES_PER_ROUND:
            return None
        groups.append((own, batch := Batch()))
    moving.update(guard for guard in guards if pending.commit.moves(guard[0]))
    return batch
