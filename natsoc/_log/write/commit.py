"""The one builder. Every write becomes a `Commit`: stamped messages, and a place for each guard."""

import asyncio
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from natsoc._errors import InvalidInput
from natsoc._format.commits import COMMIT, MAX_MESSAGES, new_commit_id
from natsoc._format.headers import (
    BLOCK_BYTES,
    MAX_BLOCK,
    application_headers,
    from_lines,
    to_lines,
)
from natsoc._format.keys import FINGERPRINT, KEY, PERMANENT, Key
from natsoc._format.links import MAX_STEPS_BYTES, BatchLinks
from natsoc._format.record import Frame, Outgoing
from natsoc._format.subjects import MAX_BYTES, matches
from natsoc._log.write.lane import Step
from natsoc._log.write.placement import place_guards
from natsoc._time import Deadline
from natsoc._wire.acks import BATCH_HEADER_BYTES, MESSAGE_ID, Ack, guard_lines
from natsoc._wire.stream import Stream

if TYPE_CHECKING:
    from natsoc._log.write.batch import Batch

Guards = Mapping[str, int]
"""For each filter, the sequence that its newest match is expected to have."""

_ADDED_BYTES = MAX_BYTES + 256
"""The most that a guard and a batch's headers add to a message."""


@dataclass(slots=True, eq=False)
class Commit:
    """One write, from when it is built until its outcome is known.

    With no messages it is a *check*: a refusal or a no-op, which must be confirmed before it is
    reported.
    """

    id: str
    message_id: str
    """What the server recognises a resend by: the key's id, or with no key the commit's."""
    guards: dict[str, int]
    """The guard on a lane gets its sequence only when the commit's batch is formed."""
    frames: list[Frame]
    """Its messages, still without the headers that depend on the batch: guards and links."""
    length: int
    """How many frames belong to it. Any others are *trailers*, markers that only carry a guard."""
    carried: Mapping[int, str]
    """The filter of the guard on each frame that has one, by index."""
    key: Key | None = None
    scope: str | None = None
    """The scope of its key. `None` for a chunk of a bulk load, which has no key."""
    events: int = 0
    """How many of its messages are not markers."""
    size: int = 0
    """About how many bytes it takes."""
    largest: int = 0
    """An upper bound on the bytes of any one of its messages."""
    shares: bool = True
    """Whether it may travel in one batch with others."""

    # Given when it is handed to the sequencer:
    deadline: Deadline = field(init=False)
    steps: Sequence[Step] = ()
    """For a command: one for each aggregate that it loaded."""
    claims: Collection[str] = ()
    """For a command: its lanes' filters and its message id. One batch at a time can have each."""
    answer: "asyncio.Future[None]" = field(init=False)

    # While it is open:
    is_open: bool = True
    batch: "Batch | None" = None
    acks: Sequence[Ack] = ()
    """The answers to the earlier batches that it was in."""
    reads_first: bool = False
    """Whether one of its guards has probably failed, so that reading comes before sending."""
    unsettled_send: tuple[float, int] | None = None
    """If an earlier batch with it may have been stored: that batch's `began` and `before`."""

    # Its outcome:
    stands: bool = False
    """Whether it is stored, a duplicate, or for a check confirmed."""
    end: int = 0
    """The sequence of its last message; for a duplicate, of the first write's."""
    is_duplicate: bool = False
    error: Exception | None = None
    failed_guards: Collection[str] = ()
    """After a `Conflict`: all the filters whose guards failed. The error names only one."""

    @property
    def may_be_stored(self) -> bool:
        """Whether it is too late to take it back."""
        return bool(self.frames and (self.batch.is_out if self.batch else self.unsettled_send))

    def put_on_lanes(self, steps: Sequence[Step]) -> None:
        """Add each step to its lane. None of them may have been overtaken."""
        self.steps = steps
        claims = self.claims = [self.message_id] if self.frames else []
        for step in steps:
            step.lane.add(step, self)
            claims.append(step.lane.filter)

    def store(self, end: int, links: Mapping[str, BatchLinks]) -> None:
        """Move its lanes on, now that it ends at the sequence `end`. `links` are its batch's."""
        self.end = end
        for step in self.steps:
            step.lane.store(step, self, links.get(step.lane.filter))

    def prove(self, held: Container[str]) -> bool:
        """Confirm a check on the lanes whose filters are `held`. Returns whether none is left."""
        for step in self.steps:
            if step.lane.filter in held:
                step.lane.store(step, self, None)
        self.steps = [step for step in self.steps if step.commit]
        return not self.steps

    def take_off_lanes(self, is_unknown: bool, by_conflict: bool) -> "list[Commit]":
        """Undo the steps of a commit that failed, is a duplicate, or has an unknown outcome.

        Returns the commits that were decided on it, directly or not, nearest first.
        """
        fallen = [self]
        seen = {self}
        for commit in fallen:
            for step in commit.steps:
                lane = step.lane
                if is_unknown or (by_conflict and lane.filter in self.failed_guards):
                    lane.is_stale = True
                later = [each for each in lane.drop(step, by_conflict) if each not in seen]
                seen.update(later)
                fallen += later
        return fallen[1:]

    def moves(self, filter: str) -> bool:
        """Whether storing it moves a guard on `filter`. No second copy can then pass that guard."""
        return any(matches(filter, subject) for subject, _, _ in self.frames[: self.length])

    @property
    def subject(self) -> str:
        """The subject of its last message."""
        return self.frames[self.length - 1][0]

    @property
    def moves_a_guard(self) -> bool:
        return any(map(self.moves, self.guards))

    @property
    def needs_message_id(self) -> bool:
        """Whether only its message id stops a second copy of it, or a repeat under its key."""
        if not self.moves_a_guard:
            return True
        if self.key is None or self.key.permanent:
            return False
        return self.key.generated or not any(step.indexes for step in self.steps)

    def with_frames(self, frames: list[Frame], guards: dict[str, int]) -> "Commit":
        """A copy that goes alone. `frames` end with its own, and already carry `guards`."""
        trailers = len(self.frames) - self.length
        length = len(frames) - trailers
        copy = Commit(self.id, self.message_id, guards, frames, length, {}, self.key, self.scope)
        copy.size = self.size
        copy.largest = self.largest
        copy.shares = False
        return copy

    def drop_message_id(self) -> None:
        subject, data, lines = self.frames[self.length - 1]
        lines = lines.removeprefix(f"{MESSAGE_ID}: {self.message_id}\r\n")
        self.frames[self.length - 1] = subject, data, lines


def new_check() -> Commit:
    return Commit("", "", {}, [], 0, {})


def lone_marker(subject: str, data: bytes = b"") -> Commit:
    """A marker that belongs to no commit."""
    id = new_commit_id()
    return Commit(id, id, {}, [(subject, data, f"{MESSAGE_ID}: {id}\r\n")], 1, {}, shares=False)


def build(
    stream: Stream,
    messages: Sequence[Frame],
    guards: dict[str, int],
    key: Key | None,
    scope: str,
    max_message: int,
    trace: Mapping[str, str] | None = None,
) -> Commit:
    """A commit of new messages. It raises if any part is wrong, so that nothing is sent."""
    id = new_commit_id()
    message_id = key.id if key else id
    events = len(messages)
    if key and key.permanent:  # It is kept for good as a marker, which is guarded at 0.
        marker = stream.marker(f"key.{key.id}")
        messages = [(marker, b"", ""), *messages]
        guards = {**guards, marker: 0}
    markers, carried, trailers = place_guards(messages, guards, stream.is_clustered)
    length = markers + len(messages)
    if markers or trailers:
        blank = stream.marker("guard"), b"", ""
        messages = [*[blank] * markers, *messages, *[blank] * trailers]
    if len(messages) > MAX_MESSAGES:
        raise InvalidInput(
            f"the commit has {len(messages):,} messages, markers included, and the server stores "
            f"at most {MAX_MESSAGES:,} atomically; split it, or use ingest"
        )

    shared = _key_lines(key) if key else ""
    frames: list[Frame] = []
    place = events - length
    size = 0
    for subject, data, lines in messages:
        place += 1
        if trace and place <= events:
            lines = _with_trace(lines, trace)
        if place < events:
            lines = f"{COMMIT}: {id} {place} {events}\r\n{shared}{lines}"
        elif place == events:
            lines = (
                f"{MESSAGE_ID}: {message_id}\r\n{COMMIT}: {id} {place} {events}\r\n{shared}{lines}"
            )
        frames.append((subject, data, lines))
        size += len(data) + len(lines)

    commit = Commit(id, message_id, guards, frames, length, carried, key, scope, events, size)
    # Most commits are far within every limit, even if each character takes four bytes.
    commit.largest = 4 * size + _ADDED_BYTES
    if commit.largest > MAX_BLOCK or commit.largest + MAX_STEPS_BYTES > max_message:
        commit.largest = max(_measure_all(commit, max_message))
    return commit


def _measure_all(commit: Commit, max_message: int) -> Iterator[int]:
    for index, (subject, data, lines) in enumerate(commit.frames):
        if filter := commit.carried.get(index):
            lines += guard_lines(filter, commit.guards[filter], subject)
        yield measure(subject, data, lines, max_message)


def _key_lines(key: Key) -> str:
    lines = f"{KEY}: {key.id} {PERMANENT}\r\n" if key.permanent else f"{KEY}: {key.id}\r\n"
    return f"{lines}{FINGERPRINT}: {key.digest}\r\n" if key.digest else lines


def _with_trace(lines: str, trace: Mapping[str, str]) -> str:
    """A message's own trace headers win."""
    own = from_lines(lines) if any(name in lines for name in trace) else ()
    return to_lines({name: value for name, value in trace.items() if name not in own}) + lines


def check_message(
    stream: Stream, subject: str, data: bytes, headers: Mapping[str, str] | None
) -> Outgoing:
    """A checked copy of a message that a caller gave."""
    subject = stream.check_subject(subject)
    if type(data) is not bytes:
        if not isinstance(data, bytes | bytearray | memoryview):
            raise InvalidInput(f"the data for {subject} must be bytes, not {type(data).__name__}")
        data = bytes(data)
    return subject, data, application_headers(headers)


def measure(subject: str, data: bytes, lines: str, limit: int) -> int:
    """A message's size with its headers. It raises if that is over `limit`.

    nats-py does not count headers, and the server closes a connection that sends too much.
    """
    block = len(lines if lines.isascii() else lines.encode()) + BLOCK_BYTES + BATCH_HEADER_BYTES
    if block > MAX_BLOCK:
        raise InvalidInput(
            f"the headers for {subject} take {block:,} bytes, over the limit of "
            f"{MAX_BLOCK:,}; move some of them into the payload"
        )
    if block + len(data) > limit:
        raise InvalidInput(
            f"the message for {subject} takes {block + len(data):,} bytes with its headers, over "
            f"the limit of {limit:,} (max_payload or max_msg_size); make it smaller"
        )
    return block + len(data)
