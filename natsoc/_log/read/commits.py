"""Grouping records into commits, and deciding that one is torn.

A commit is torn if the server kept only its first part. It applies a batch message by message: a
single node stops half way if it runs out of storage, and a backup taken under writes can too.
"""

from collections.abc import Sequence

from natsoc._errors import REPAIR_STREAM, HistoryLost
from natsoc._format.commits import (
    Stamp,
    commit_end,
    commit_start,
    is_marker,
    read_stamp,
    same_commit,
)
from natsoc._format.record import Record, was_sourced
from natsoc._log.read.reader import Reader
from natsoc._time import Deadline
from natsoc._wire.fitness import Finding


class Grouper:
    """Takes records in stream order, and gives them back commit by commit."""

    def __init__(self) -> None:
        self.unfinished: list[Record] = []
        """The records so far of a commit whose last message has not come."""
        self._stamp: Stamp | None = None

    def add(self, record: Record) -> list[list[Record]]:
        """The commits that end with `record`: one that it cuts short, and one that it completes."""
        stamp = read_stamp(record)
        is_last = stamp is None or stamp.place == stamp.size
        if is_last and not self.unfinished:
            return [[record]]
        ended = [] if stamp and stamp.continues(self._stamp) else self.flush()
        self.unfinished.append(record)
        self._stamp = stamp
        if is_last:
            ended += self.flush()
        return ended

    def flush(self) -> list[list[Record]]:
        """The unfinished commit, if there is one, as it stands."""
        records = self.unfinished
        self.unfinished = []
        return [records] if records else []


def is_whole(commit: Sequence[Record]) -> bool:
    """Whether no message of the commit has been torn off, deleted or filtered out."""
    stamp = read_stamp(commit[0])
    return stamp is None or stamp.size == sum(not is_marker(record) for record in commit)


def is_torn(record: Record, later: Record | None, head: int) -> bool:
    """Whether the end of `record`'s commit was never stored.

    `later` is a message that stands where more of that commit belongs, if there is any, and `head`
    the stream's last sequence. A message that is missing below the head was deleted, not torn off.
    """
    end = commit_end(record)
    if end == record.sequence or was_sourced(record):  # A source may copy only some subjects.
        return False
    return not same_commit(record, later) if later else head < end


def describe_tear(stream: str, record: Record) -> Finding:
    first = commit_start(record)
    return Finding(
        True,
        f"stream {stream} holds only a first part of the commit at sequence {first}: the server "
        "ran out of storage, or a backup was taken under writes",
        REPAIR_STREAM,
    )


async def ends_torn(reader: Reader, record: Record, deadline: Deadline) -> bool:
    """Whether `record`'s commit is torn. It reads what `is_torn` needs to know."""
    end = commit_end(record)
    if end == record.sequence or was_sourced(record):
        return False
    last = await reader.record_at(end, deadline, record.sequence)
    if last:
        return is_torn(record, last, end)
    head, _ = await reader.head(">", deadline, record.sequence)
    if head >= end:  # The last message was deleted, or another write has just taken its place.
        last = await reader.record_at(end, deadline, head)
    return is_torn(record, last, head)


async def check_not_torn(reader: Reader, record: Record, deadline: Deadline) -> None:
    # A stream that copies others may hold any selection of their messages.
    if not reader.stream.copies_others and await ends_torn(reader, record, deadline):
        raise HistoryLost(str(describe_tear(reader.stream.name, record)))
