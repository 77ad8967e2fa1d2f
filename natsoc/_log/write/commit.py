"""The one value that every write becomes: stamped messages, with their guards placed."""

from collections.abc import Mapping, Sequence

from natsoc._errors import InvalidInput
from natsoc._format import headers, keys
from natsoc._format.commits import COMMIT, MAX_MESSAGES, new_commit_id
from natsoc._format.keys import KEY, PERMANENT, STREAM_SCOPE, Key
from natsoc._format.record import Outgoing
from natsoc._format.subjects import matches
from natsoc._log.guard import Guard
from natsoc._log.stream import Stream
from natsoc._log.write.placement import place_guards
from natsoc._wire import acks


class Commit:
    __slots__ = ("count", "frames", "guards", "id", "key", "key_guard", "scope", "size", "trailers")

    def __init__(self, id: str, key: Key | None, scope: str, guards: Sequence[Guard]) -> None:
        self.id = id
        self.key = key
        self.scope = scope
        self.guards = guards
        self.key_guard: Guard | None = None
        self.frames: list[Outgoing] = []
        self.trailers: Sequence[Outgoing] = ()
        """Markers that follow it in its batch, but are no part of it."""
        self.count = 0
        """Its messages, without markers."""
        self.size = 0

    @property
    def key_id(self) -> str:
        return self.key.id if self.key else self.id

    @property
    def key_text(self) -> str:
        return self.key.text if self.key else keys.generated_key(self.id, self.scope)

    @property
    def is_covered(self) -> bool:
        return any(map(self.is_covered_by, self.guards))

    def is_covered_by(self, guard: Guard) -> bool:
        """Whether storing this commit moves `guard`, so that it cannot be stored twice."""
        return any(matches(guard.filter, frame[0]) for frame in self.frames)


def entry(stream: Stream, subject: str, data: bytes, fields: Mapping[str, str] | None) -> Outgoing:
    """A checked copy of a message that a caller gave."""
    subject = stream.check_subject(subject)
    if type(data) is not bytes:
        if not isinstance(data, bytes | bytearray | memoryview):
            raise InvalidInput(f"the data for {subject} must be bytes, not {type(data).__name__}")
        data = bytes(data)
    return subject, data, headers.application_headers(fields)


def measure(subject: str, data: bytes, fields: dict[str, str], limit: int) -> int:
    """nats-py does not count headers, and the server closes a connection that sends too much."""
    block = headers.block_size(fields) + acks.BATCH_HEADER_BYTES
    if block > headers.MAX_BLOCK:
        raise InvalidInput(
            f"the headers for {subject} take {block:,} bytes, over the limit of "
            f"{headers.MAX_BLOCK:,}; move some of them into the payload"
        )
    if block + len(data) > limit:
        raise InvalidInput(
            f"the message for {subject} takes {block + len(data):,} bytes with its headers, over "
            f"the limit of {limit:,} (max_payload or max_msg_size); make it smaller"
        )
    return block + len(data)


def key_guard(stream: Stream, key: Key | None, scope: str) -> Guard | None:
    """A caller's key for the whole stream is kept for good, as a marker guarded at 0."""
    if key is None or key.generated or scope != STREAM_SCOPE:
        return None
    return Guard(stream.marker(f"key.{key.id}"), 0)


def build(
    stream: Stream,
    entries: Sequence[Outgoing],
    guards: Sequence[Guard],
    key: Key | None,
    scope: str,
    limit: int,
    context: Mapping[str, str] | None = None,
) -> Commit:
    commit, size = Commit(new_commit_id(), key, scope, guards), len(entries)
    shared = {KEY: key.id} if key else {}
    if key and (guard := key_guard(stream, key, scope)):
        commit.key_guard, guards = guard, [*guards, guard]
        entries, shared = [(guard.filter, b"", {}), *entries], {KEY: f"{key.id} {PERMANENT}"}
    subjects = [subject for subject, _, _ in entries]
    markers, carried, trailing = place_guards(subjects, guards, stream.replicas > 1)
    if markers:
        entries = [*[(stream.marker("guard"), b"", {})] * markers, *entries]
    if trailing:
        subject = stream.marker("guard")
        commit.trailers = [
            (subject, b"", acks.guard_headers(guard.filter, guard.sequence, subject))
            for guard in trailing
        ]
        commit.size += sum(measure(*trailer, limit) for trailer in commit.trailers)
    commit.guards, commit.count = guards, size
    if (total := len(entries) + len(trailing)) > MAX_MESSAGES:
        raise InvalidInput(
            f"the commit has {total:,} messages, markers included, and the server stores at "
            f"most {MAX_MESSAGES:,} atomically; split it, or use ingest"
        )
    if context:
        shared.update(context)
    unplaced = iter(carried)
    for place, (subject, data, fields) in enumerate(entries, size - len(entries) + 1):
        guard = next(unplaced, None)
        control = acks.guard_headers(guard.filter, guard.sequence, subject) if guard else {}
        if place == size:
            control[acks.MESSAGE_ID] = commit.key_id
        control[COMMIT] = f"{commit.id} {place} {size}"
        if shared:
            control |= shared
        control |= fields
        commit.size += measure(subject, data, control, limit)
        commit.frames.append((subject, data, control))
    return commit
