"""A batch: the commits that travel together, and the messages that they become. No I/O is here."""

import asyncio
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter

from natsoc._format.keys import Key
from natsoc._format.links import BatchLinks
from natsoc._format.record import Frame
from natsoc._log.write.commit import Commit, Guards
from natsoc._log.write.lane import Step
from natsoc._time import Deadline
from natsoc._wire.acks import Ack, Write, guard_lines

_deadline = attrgetter("deadline")


@dataclass(slots=True, eq=False)
class Batch:
    """What is sent, resent and settled as one. A batch of one message goes as a plain publish."""

    members: list[Commit]
    """All its commits, checks included, in the order in which they came."""
    commits: list[Commit]
    """The members that have messages. With none, nothing is sent: the checks are made by reading.
    """
    length: int = 0  # in messages, without trailers
    size: int = 0  # in bytes

    # Once its messages are fixed:
    is_fixed: bool = False
    deadline: Deadline = field(init=False)  # the latest of its members'
    frames: list[Frame] = field(init=False)
    guards: dict[str, int] = field(init=False)
    links: dict[str, BatchLinks] = field(init=False)
    """The links of each lane that it writes, by filter."""

    # Once it is launched:
    queued_at: float = 0.0
    began: float = 0.0
    before: int = 0
    """A sequence that the stream had reached before the first send."""
    write: Write | None = None
    """The latest send, until its ack has been taken into account."""
    is_counted: bool = False
    """Whether it is one of the few batches that may be unanswered at a time."""
    may_be_stored: bool = False
    """While it is being settled: whether its commits that have no outcome yet may be stored."""
    acks: Sequence[Ack] = ()
    settling: "asyncio.Task[None] | None" = None
    is_released: bool = False
    _as_sent: list[Commit] | None = None

    @property
    def is_shared(self) -> bool:
        return len(self.commits) > 1

    @property
    def is_out(self) -> bool:
        """Whether it is too late to take a commit back."""
        return self.may_be_stored or (self.write is not None and self.write.sent > 0)

    @property
    def key(self) -> Key | None:
        return None if self.is_shared else self.commits[0].key

    def moves(self, filter: str) -> bool:
        return any(commit.moves(filter) for commit in self.commits)

    def fix_messages(self, max_message: int) -> None:
        """Add the guards and the links, which depend on the commits ahead in the batch.

        The server checks every guard against the state before the batch. All that a lane had ahead
        of this batch is stored, so each commit of a chain is guarded by the lane's tip.
        """
        self.is_fixed = True
        self.deadline = max(map(_deadline, self.members))
        self.frames = []
        self.guards = {}
        self.links = {}
        for commit in self.commits:
            frames = commit.frames.copy()
            for step in commit.steps:
                commit.guards[step.lane.filter] = step.lane.tip.sequence
            for index, filter in commit.carried.items():
                # The server refuses a literal guard on a subject that the batch has written.
                # That earlier write carries the guard, so it is left out here.
                if filter[-1] == ">" or "*" in filter or filter not in self.links:
                    subject, data, lines = frames[index]
                    guard = guard_lines(filter, commit.guards[filter], subject)
                    frames[index] = subject, data, guard + lines
            for step in commit.steps:
                if step.drafts:
                    self._link(step, commit, frames, max_message)
            self.frames += frames
            self.guards |= commit.guards

    def _link(self, step: Step, commit: Commit, frames: list[Frame], max_message: int) -> None:
        """Links are hints, and are left out where they would not fit."""
        lane = step.lane
        links = self.links.get(lane.filter)
        if links is None:
            links = self.links[lane.filter] = BatchLinks(lane.tip.links, lane.tip.sequence)
        index = commit.length - commit.events + step.last_event - 1
        added = links.add(len(self.frames) + index + 1, step.version, step.sizes)
        if commit.largest + len(added) < max_message:
            subject, data, lines = frames[index]
            frames[index] = subject, data, lines + added

    def first_part(self, commits: int, max_message: int) -> "Batch":
        """Its first commits, as if they had been sent as a batch without the others."""
        part = Batch(self.commits[:commits], self.commits[:commits])
        part.length = sum(commit.length for commit in part.commits)
        part.fix_messages(max_message)
        return part

    def as_sent(self) -> list[Commit]:
        """Copies of its commits that keep no caller, lane or state alive."""
        if self._as_sent is None:
            frames = iter(self.frames)
            self._as_sent = [
                commit.with_frames(list(islice(frames, len(commit.frames))), commit.guards.copy())
                for commit in self.commits
            ]
        return self._as_sent

    def blame(self, failed_guards: Guards, known_ids: Container[str]) -> list[Commit]:
        """The commands whose guards made this shared batch fail. It must be absent for good.

        Any other commit that may be the cause is sent alone next, to find out.
        """
        failed = dict(failed_guards)
        losers: list[Commit] = []
        suspects: list[Commit] = []
        for commit in self.commits:
            commit.failed_guards = [filter for filter in commit.guards if filter in failed]
            # A guard below the actual sequence can never pass.
            if commit.steps and any(
                failed[filter] > self.guards[filter] and filter in commit.claims
                for filter in commit.failed_guards
            ):
                losers.append(commit)
            elif commit.failed_guards or commit.message_id in known_ids:
                commit.reads_first = bool(commit.failed_guards)
                suspects.append(commit)
            # Later commits on these aggregates were decided on this one, so they are not to blame.
            for step in commit.steps:
                if step.drafts:
                    failed.pop(step.lane.filter, None)
        if not suspects and not losers:
            suspects = self.commits
        for commit in suspects:
            commit.shares = False
        return losers
