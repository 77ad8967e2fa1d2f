"""Commits: the stamp that joins their messages, their markers, and the ids of their events."""

import os
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from natsoc._format.headers import needle
from natsoc._format.record import (
    Outgoing,
    Record,
    find_header,
    header_searcher,
    stored_time,
    with_headers,
)
from natsoc._format.subjects import MARKERS

COMMIT = "Natsoc-Commit"
ID = "Natsoc-Id"
COMMIT_ID_LENGTH = 24
MAX_MESSAGES = 1000
"""The most messages in one commit, markers included. It is the server's limit for a batch."""

_COMMIT = needle(COMMIT)
_ID = needle(ID)
_search_lone_stamp = header_searcher(COMMIT, rb"[0-9a-f]+ 1 1")


def new_commit_id() -> str:
    return os.urandom(COMMIT_ID_LENGTH // 2).hex()


class Stamp(NamedTuple):
    """A message's place in its commit. Markers count up to 0, and other messages from 1."""

    commit: str
    place: int
    size: int

    def continues(self, earlier: "Stamp | None") -> bool:
        return earlier is not None and earlier.commit == self.commit and earlier.place < self.place


def add_stamps(messages: Sequence[Outgoing], commit: str, size: int) -> list[Outgoing]:
    """Stamp one commit's messages. Any markers come first, and then `size` other messages."""
    return [
        (subject, data, {COMMIT: f"{commit} {place} {size}", **own})
        for place, (subject, data, own) in enumerate(messages, size - len(messages) + 1)
    ]


def lone_stamps() -> Iterator[str]:
    """The stamps of new commits of one message each, made many at a time for a bulk load."""
    while True:
        id_bytes = COMMIT_ID_LENGTH // 2
        commits = os.urandom(id_bytes * 256).hex(" ", id_bytes).split()
        yield from [f"{commit} 1 1" for commit in commits]


def read_stamp(record: Record) -> Stamp | None:
    """`None` for a foreign message, or a damaged header: either is a commit by itself."""
    value = find_header(record, _COMMIT)
    if value is None or len(value) > 80:
        return None
    try:
        commit, place, size = value.split(b" ")
        stamp = Stamp(commit.decode("ascii"), int(place), int(size))
    except ValueError:
        return None
    in_range = -MAX_MESSAGES < stamp.place <= stamp.size <= MAX_MESSAGES and stamp.size > 0
    return stamp if in_range else None


def stands_alone(record: Record) -> bool:
    """A quick test for the usual commit, which is one message."""
    match = _search_lone_stamp(record._block)
    return match is None or match.lastindex is not None


def commit_start(record: Record) -> int:
    """The sequence of the first message of this record's commit that is no marker."""
    stamp = read_stamp(record)
    if stamp is None:
        return record.sequence
    return record.sequence - max(stamp.place - 1, 0)


def commit_end(record: Record) -> int:
    """The sequence of the last message of this record's commit."""
    stamp = read_stamp(record)
    if stamp is None:
        return record.sequence
    return record.sequence + stamp.size - stamp.place


def same_commit(earlier: Record, later: Record) -> bool:
    stamp = read_stamp(later)
    return stamp is not None and stamp.continues(read_stamp(earlier))


def event_id(record: Record) -> str:
    """An id that no other message has, and that `ingest` keeps."""
    if kept := find_header(record, _ID):
        return kept.decode(errors="replace")
    if stamp := read_stamp(record):
        return new_event_id(stamp.commit, stamp.place)
    return f"{stored_time(record):x}-{record.sequence}"


def new_event_id(commit: str, place: int) -> str:
    return f"{commit}-{place}"


def as_whole_commit(records: list[Record]) -> list[Record]:
    """Some of a commit's events, numbered anew as if they were all. Each keeps its id."""
    stamp = read_stamp(records[0])
    if stamp is None or stamp.size == len(records):
        return records
    return [
        with_headers(
            record, {COMMIT: f"{stamp.commit} {place} {len(records)}", ID: event_id(record)}
        )
        for place, record in enumerate(records, 1)
    ]


def marker_subject(stream: str, suffix: str) -> str:
    """`suffix` is `guard`, `gaps`, `key.<key id>`, or `>` for the filter of them all."""
    return f"{MARKERS}{stream}.{suffix}"


def is_marker(record: Record) -> bool:
    """Whether this is a marker of any stream: a mirror holds the markers of its origin."""
    return record.subject.startswith(MARKERS)


def count_until(records: list[Record], time: datetime, previous: Record | None = None) -> int:
    """How many of `records` are no later than `time`. A commit that has begun is not split."""
    for count, record in enumerate(records):
        if record.time > time and not (previous and same_commit(previous, record)):
            return count
        previous = record
    return len(records)
