"""What `ingest` and `natsoc import` send: many commits, new or copied, in one atomic batch."""

import re
from collections.abc import Awaitable, Callable, Sequence
from copy import copy

from natsoc._checks import MAX_SEQUENCE
from natsoc._errors import Disallowed
from natsoc._format import commits
from natsoc._format.commits import COMMIT, ID, MAX_MESSAGES, new_commit_id, read_stamp
from natsoc._format.headers import check_header, to_lines
from natsoc._format.keys import FINGERPRINT, KEY, PERMANENT, stored_digest
from natsoc._format.links import LINK_HEADERS
from natsoc._format.record import TIME, Outgoing, Record, original_time, to_frames
from natsoc._format.times import format_time
from natsoc._log.session import Session
from natsoc._log.write.commit import Commit, measure
from natsoc._log.write.placement import place_on_own_writes
from natsoc._wire.acks import MESSAGE_ID, guard_lines
from natsoc._wire.stream import Stream

_PERMANENT_KEY = re.compile(rf"([0-9a-f]{{32}}) {PERMANENT}")
_MAX_BYTES = 2**20
_ID_BYTES = len(f"{MESSAGE_ID}: {new_commit_id()}\r\n")


class Chunk:
    """Whole commits that are sent as one batch."""

    def __init__(self, max_message: int) -> None:
        self.messages: list[Outgoing] = []
        self._limit = max_message - _ID_BYTES
        self._size = 0

    def try_add(self, commit: list[Outgoing]) -> bool:
        """Add the stamped messages of one commit, if there is room for them all."""
        size = self._size
        for subject, data, headers in commit:
            size += measure(subject, data, to_lines(headers), self._limit)
        if self.messages and (len(self.messages) + len(commit) > MAX_MESSAGES or size > _MAX_BYTES):
            return False
        self.messages += commit
        self._size = size
        return True

    def check_room_for_guard(self, message: Outgoing) -> None:
        subject, data, headers = message
        guard = guard_lines(subject, MAX_SEQUENCE, "")
        measure(subject, data, guard + to_lines(headers), self._limit)

    async def store(
        self, session: Session, store_part: "Callable[[Chunk], Awaitable[None]]"
    ) -> None:
        """Store the chunk whole; or in parts, if the server takes fewer messages in a batch."""
        while self.messages:
            part = copy(self)
            size = self._whole_commits(session.max_batch)
            part.messages = self.messages[:size]
            try:
                await store_part(part)
            except Disallowed:
                if self._whole_commits(session.max_batch) >= size:
                    raise
            else:
                del self.messages[:size]

    def _whole_commits(self, most: int) -> int:
        """How many messages to send next: whole commits of up to `most`, but at least one."""
        if len(self.messages) <= most:
            return len(self.messages)
        whole = 0
        for count, (_, _, headers) in enumerate(self.messages, 1):
            if whole and count > most:
                break
            _, place, size = headers.get(COMMIT, "- 1 1").split()
            if place == size:
                whole = count
        return whole

    def to_commit(self, guards: Sequence[tuple[str, int] | None] = ()) -> Commit:
        """`guards` has, for each message, the filter and sequence that guard it, if any do."""
        subjects = [subject for subject, _, _ in self.messages] if guards else []
        carried = place_on_own_writes(subjects, [guard and guard[0] for guard in guards])
        id = new_commit_id()
        frames = to_frames(self.messages)
        subject, data, lines = frames[-1]
        frames[-1] = subject, data, f"{MESSAGE_ID}: {id}\r\n{lines}"
        return Commit(
            id, id, dict(filter(None, guards)), frames, len(frames), carried, shares=False
        )


def bare_key_marker(stream: Stream, key_id: str, record: Record) -> Outgoing:
    """The copy of a marker whose commit has no event left. It belongs to no commit."""
    headers = {KEY: f"{key_id} {PERMANENT}", TIME: format_time(original_time(record))}
    if digest := stored_digest(record):
        headers[FINGERPRINT] = digest
    return stream.marker(f"key.{key_id}"), b"", headers


def restamp(stream: Stream, records: Sequence[Record]) -> list[Outgoing]:
    """The messages that store one commit, or the given part of it, as a whole commit."""
    first = read_stamp(records[0])
    commit = first.commit if first else new_commit_id()
    messages: list[Outgoing] = []
    for place, record in enumerate(records, 1):
        stream.check_subject(record.subject)
        kept = {TIME: format_time(original_time(record))}
        id = commits.event_id(record)
        if id != commits.new_event_id(commit, place):
            kept[ID] = id
        for name, value in record.stored_headers.items():
            # Links hold sequences, which mean nothing in another stream.
            if name not in (COMMIT, ID, *LINK_HEADERS) and not name.lower().startswith("nats-"):
                kept.setdefault(name, value)
        messages.append((record.subject, record.data, kept))
    _, _, headers = messages[0]
    if key := _PERMANENT_KEY.fullmatch(headers.get(KEY, "")):
        kept = {name: headers[name] for name in (KEY, FINGERPRINT) if name in headers}
        messages.insert(0, (stream.marker(f"key.{key[1]}"), b"", kept))
    messages = commits.add_stamps(messages, commit, len(records))
    for _, _, headers in messages:
        for name, value in headers.items():
            check_header(name, value)
    return messages
