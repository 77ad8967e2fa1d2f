"""The one builder. Every write becomes a `Commit`: stamped messages with their guards placed."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from natsoc._errors import InvalidInput
from natsoc._format.commits import MAX_MESSAGES, add_stamps, new_commit_id
from natsoc._format.headers import MAX_BLOCK, application_headers
from natsoc._format.keys import FINGERPRINT, KEY, PERMANENT, Key
from natsoc._format.record import Outgoing
from natsoc._format.subjects import matches
from natsoc._log.write.placement import place_guards
from natsoc._wire.acks import BATCH_HEADER_BYTES, EXPECTED_SEQUENCE, MESSAGE_ID, guard_headers
from natsoc._wire.stream import Stream

Guards = Mapping[str, int]
"""For each filter, the sequence that its newest match is expected to have."""


@dataclass(slots=True)
class Commit:
    id: str
    message_id: str
    """What the server recognises a resend by: the key's id, or with no key the commit's."""
    guards: Guards
    messages: list[Outgoing]  # as they are sent, markers included
    key: Key | None = None
    scope: str | None = None
    """Of its key. `None` for a chunk of a bulk load, which no caller can repeat by a key."""
    trailers: Sequence[Outgoing] = ()
    """Markers that follow it in its batch, but are no part of it."""
    size: int = 0  # in bytes
    largest: int = 0  # the bytes of its largest message
    carried: Mapping[int, str] | None = None
    """The filter of the guard on each message that has one, by index."""
    parts: "Sequence[Commit]" = ()
    """If it stands for a shared batch: that batch's commits. Its ids are then the first one's."""

    @property
    def has_several_messages(self) -> bool:
        return len(self.messages) + len(self.trailers) > 1

    def sealed(self, carried: Mapping[int, str]) -> Self:
        """Add the server's headers: the message id, and each guard at its index in `carried`."""
        subject, data, headers = self.messages[-1]
        self.messages[-1] = subject, data, {MESSAGE_ID: self.message_id, **headers}
        for index, filter in carried.items():
            subject, data, headers = self.messages[index]
            guard = guard_headers(filter, self.guards[filter], subject)
            self.messages[index] = subject, data, guard | headers
        self.carried = carried
        return self

    def guard_with(self, sequences: Guards) -> None:
        """For a command in a chain, whose guards are known only when its batch is formed."""
        self.guards = {filter: sequences[filter] for filter in self.guards}
        for index, filter in (self.carried or {}).items():
            self.messages[index][2][EXPECTED_SEQUENCE] = str(sequences[filter])

    def after_writes_to(self, filters: Container[str]) -> Sequence[Outgoing]:
        """Its messages for later in a batch. The server refuses a literal guard after a write."""
        messages = self.messages
        for index, filter in (self.carried or {}).items():
            if filter in filters and filter[-1] != ">" and "*" not in filter:
                subject, data, headers = messages[index]
                kept = {k: v for k, v in headers.items() if not k.startswith(EXPECTED_SEQUENCE)}
                messages = [*messages[:index], (subject, data, kept), *messages[index + 1 :]]
        return messages

    def moves(self, filter: str) -> bool:
        """Whether storing it moves a guard on `filter`. No second copy can then pass that guard."""
        return any(matches(filter, subject) for subject, _, _ in self.messages)


def build(
    stream: Stream,
    messages: Sequence[Outgoing],
    guards: Guards,
    key: Key | None,
    scope: str,
    max_message: int,
    trace: Mapping[str, str] | None = None,
) -> Commit:
    """A commit of new messages. It raises if any part is wrong, so that nothing is sent."""
    id, count, shared = new_commit_id(), len(messages), {KEY: key.id} if key else {}
    if key and key.permanent:  # It is kept for good as a marker, which is guarded at 0.
        marker = stream.marker(f"key.{key.id}")
        messages, guards = [(marker, b"", {}), *messages], {**guards, marker: 0}
        shared[KEY] = f"{key.id} {PERMANENT}"
    if key and key.digest:
        shared[FINGERPRINT] = key.digest
    markers, carried, trailing = place_guards(messages, guards, stream.is_clustered)
    if markers:
        messages = [*[(stream.marker("guard"), b"", {})] * markers, *messages]
    if (total := len(messages) + len(trailing)) > MAX_MESSAGES:
        raise InvalidInput(
            f"the commit has {total:,} messages, markers included, and the server stores at "
            f"most {MAX_MESSAGES:,} atomically; split it, or use ingest"
        )
    if trace:
        shared.update(trace)
    stamped = add_stamps(messages, id, count, shared)
    commit = Commit(id, key.id if key else id, guards, stamped, key, scope).sealed(carried)
    if trailing:
        subject = stream.marker("guard")
        commit.trailers = [(subject, b"", guard_headers(f, guards[f], subject)) for f in trailing]
    for message in (*commit.messages, *commit.trailers):
        commit.size += (size := measure(message, max_message))
        if size > commit.largest:
            commit.largest = size
    return commit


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


def measure(message: Outgoing, limit: int) -> int:
    """nats-py does not count headers, and the server closes a connection that sends too much."""
    subject, data, headers = message
    text = "".join(headers) + "".join(headers.values())
    # Four bytes go round each header, and twelve round them all.
    block = len(text.encode()) + 4 * len(headers) + 12 + BATCH_HEADER_BYTES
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
