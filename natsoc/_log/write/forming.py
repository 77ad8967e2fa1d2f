"""Which queued commits go in which batch. No I/O is here.

The server checks every guard of a batch against the state before it. So two commands on one
aggregate can share a batch only because the second was decided on the first, which their lane
ensures. A lane is in at most one batch at a time, and its commits leave in the order in which they
came. Transactions have no lanes, and share only if they are independent: see `sharing.py`.
"""

from collections.abc import Iterable
from typing import NamedTuple

from natsoc._log.write.batch import Batch
from natsoc._log.write.commit import Commit
from natsoc._log.write.sharing import MAX_BYTES, Footprint

_TRANSACTION_BATCHES = 16


class Limits(NamedTuple):
    room: float
    """About how many more messages may be sent now."""
    max_messages: int
    """In one batch."""
    prefers_plain: bool
    """Whether a command of one message goes alone, unless others wait behind it on its lane."""
    may_share: bool
    """Whether a new shared batch may be sent now."""


def goes_alone(commit: Commit, prefers_plain: bool) -> bool:
    if not commit.shares:
        return True
    if not prefers_plain or commit.length != 1 or not commit.steps:
        return False
    return len(commit.steps[0].lane.writes) == 1


class Claims:
    """The lanes, message ids and guards that batches in flight hold. No other may use them."""

    def __init__(self) -> None:
        self._taken: dict[str, Batch] = {}
        """The batch that holds each lane's filter and each message id."""
        self._moving: set[tuple[str, int]] = set()
        """The guards that transactions in flight rest on, and will move."""

    def form_batches(
        self, queue: Iterable[Commit], limits: Limits
    ) -> tuple[list[Batch], list[Commit]]:
        """The batches to send now, and the commits that must wait."""
        room, max_messages, prefers_plain, may_share = limits
        taken = self._taken
        are_free = taken.keys().isdisjoint
        batches: list[Batch] = []
        waiting: list[Commit] = []
        held: set[str] = set()  # the claims of waiting commits, which none may overtake
        commands = checks = None
        transactions: list[tuple[Footprint, Batch]] = []
        for commit in queue:
            if not commit.is_open:
                continue
            batch = None
            if room <= 0 or (held and not held.isdisjoint(commit.claims)):
                pass
            elif not are_free(commit.claims):
                batch = self._batch_to_follow(commit, max_messages)
            elif not commit.frames:
                batch = checks = checks or Batch([], [])
            elif goes_alone(commit, prefers_plain):
                batch = Batch([], [])
            elif may_share and not commit.steps:
                batch = self._place_transaction(commit, transactions, max_messages)
            elif may_share:
                if not (commands and _has_room(commands, commit, max_messages)):
                    commands = Batch([], [])
                batch = commands

            if batch is None:
                waiting.append(commit)
                held.update(commit.claims)
                continue
            if not batch.members:
                batches.append(batch)
            commit.batch = batch
            batch.members.append(commit)
            for claim in commit.claims:
                taken[claim] = batch
            if commit.frames:
                batch.commits.append(commit)
                batch.length += commit.length
                batch.size += commit.size
                room -= commit.length
        return batches, waiting

    def are_free(self, commit: Commit) -> bool:
        return self._taken.keys().isdisjoint(commit.claims)

    def free(self, batch: Batch) -> None:
        for commit in batch.members:
            for claim in commit.claims:
                self._taken.pop(claim, None)
            if not commit.frames:  # The batch may have proved some of a check's lanes.
                commit.claims = [step.lane.filter for step in commit.steps]
        if self._moving and batch.commits:
            self._moving.difference_update(batch.guards.items())

    def _batch_to_follow(self, commit: Commit, max_messages: int) -> Batch | None:
        """The batch that has the commits ahead of this one, if it can take this one too."""
        batches = set(map(self._taken.get, commit.claims))
        batches.discard(None)
        batch = batches.pop()
        if batches or batch is None or batch.is_fixed or commit.message_id in self._taken:
            return None
        if not commit.frames:
            # A batch that was first sent before the check began proves nothing to it.
            return None if batch.commits and batch.commits[0].unsettled_send else batch
        # Checks alone are proved by reading, which a write in the same batch would overtake.
        shares = commit.shares and batch.commits and batch.commits[0].shares
        return batch if shares and _has_room(batch, commit, max_messages) else None

    def _place_transaction(
        self, commit: Commit, groups: list[tuple[Footprint, Batch]], max_messages: int
    ) -> Batch | None:
        guards = commit.guards.items()
        if not self._moving.isdisjoint(guards):  # It must fail if that rival is stored.
            commit.reads_first = True
            return None
        if commit.reads_first:
            return Batch([], [])
        own = Footprint(commit)
        for footprint, batch in groups:  # noqa: B007
            if footprint.admits(own, max_messages):
                footprint.add(own)
                break
        else:
            if len(groups) == _TRANSACTION_BATCHES:
                return None
            batch = Batch([], [])
            groups.append((own, batch))
        self._moving.update(guard for guard in guards if commit.moves(guard[0]))
        return batch


def _has_room(batch: Batch, commit: Commit, max_messages: int) -> bool:
    return batch.length + commit.length <= max_messages and batch.size + commit.size <= MAX_BYTES
