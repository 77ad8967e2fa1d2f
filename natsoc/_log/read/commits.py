"""Commits of which the server kept only a first part.

It applies a batch message by message. A single node stops half way if the account or the server
runs out of storage, and a backup taken under writes can end half way too.
"""

from natsoc._errors import HistoryLost
from natsoc._format.commits import commit_end, read_stamp, same_commit
from natsoc._format.record import Record, was_sourced
from natsoc._log.read.reader import Reader
from natsoc._time import Deadline
from natsoc._wire.denials import Denied


def torn(stream: str, record: Record) -> HistoryLost:
    stamp = read_stamp(record)
    first = record.sequence - (max(stamp.place - 1, 0) if stamp else 0)
    return HistoryLost(
        f"stream {stream} holds only a first part of the commit at sequence {first}: the server "
        "ran out of storage, or a backup was taken under writes; delete every message of that "
        'commit, as "A torn commit" in docs/operations.md shows'
    )


async def check_whole(reader: Reader, record: Record, deadline: Deadline) -> None:
    """Raise `HistoryLost` if the end of this record's commit was never stored."""
    end = commit_end(record)
    # A stream that copies others, or once did, may hold any selection of their messages.
    if end == record.sequence or reader.stream.copies_others or was_sourced(record):
        return
    last = await reader.ask({"seq": end}, deadline, record.sequence)
    if last is None:
        head, _ = await reader.newest(">", deadline, record.sequence)
        if head >= end:
            return  # It was stored, and deleted since.
    if last is None or not same_commit(record, last):
        raise torn(reader.stream.name, record)


async def check_end(reader: Reader, deadline: Deadline) -> None:
    """Refuse a stream that ends inside a commit, before later writes bury it."""
    try:
        _, newest = await reader.newest(">", deadline)
    except Denied:
        return  # Each call that needs the permission will say so.
    if newest:
        await check_whole(reader, newest, deadline)
