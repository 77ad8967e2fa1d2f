"""Keeping torn commits out of replays and feeds.

A filter may show a reader only the first messages of a commit, so its last one has to be looked up.
All the feeds of a log meet a new commit at once, so they share that look-up.
"""

import asyncio

from natsoc._errors import HistoryLost
from natsoc._format.commits import commit_end, read_stamp, same_commit, stands_alone
from natsoc._format.record import Record
from natsoc._log.read.commits import describe_tear, ends_torn
from natsoc._log.read.reader import Reader
from natsoc._tasks import run_together

_AT_ONCE = 256
_FETCH_BYTES = 16 * 2**20


async def count_sound(reader: Reader, records: list[Record]) -> int:
    """How many of `records` come before the first torn commit.

    It raises `HistoryLost` if the very first record belongs to one.
    """
    stream = reader.stream
    if stream.read_only or stream.copies_others:
        return len(records)
    open_ended = list(_open_ended(records).items())
    for start in range(0, len(open_ended), _AT_ONCE):
        if torn := await _first_torn(reader, dict(open_ended[start : start + _AT_ONCE])):
            count = records.index(torn)
            while count and same_commit(records[count - 1], torn):
                count -= 1
            if not count:
                raise HistoryLost(str(describe_tear(stream.name, torn)))
            return count
    return len(records)


def _open_ended(records: list[Record]) -> dict[str, Record]:
    """By commit id, the latest record of each commit whose last message is not in `records`."""
    found = {}
    for record in records:
        stamp = None if stands_alone(record) else read_stamp(record)
        if stamp is None:
            continue
        if stamp.place < stamp.size:
            found[stamp.commit] = record
        else:
            found.pop(stamp.commit, None)
    return found


async def _first_torn(reader: Reader, commits: dict[str, Record]) -> Record | None:
    era = reader.look.era
    for answered in {era.being_checked[id] for id in commits if id in era.being_checked}:
        await answered.wait()
    doubtful = {id: record for id, record in commits.items() if not era.is_whole(id)}
    if not doubtful:
        return None
    answered = asyncio.Event()
    era.being_checked |= dict.fromkeys(doubtful, answered)
    try:
        ends = {id: commit_end(record) for id, record in doubtful.items()}
        found = await _commits_at(reader, list(ends.values()))
        for id, record in doubtful.items():
            if found.get(ends[id]) != id and await ends_torn(reader, record, reader.deadline()):
                return record
            era.note_whole(id)
        return None
    finally:
        answered.set()
        for id in doubtful:
            era.being_checked.pop(id, None)


async def _commits_at(reader: Reader, sequences: list[int]) -> dict[int, str]:
    """The id of the commit at each of the `sequences` that a replica has.

    They are fetched a few at a time, since any message may be of the largest size.
    """
    largest = reader.connection.client.max_payload
    step = max(1, _FETCH_BYTES // largest)
    deadline = reader.deadline()

    async def fetch(some: list[int]) -> dict[int, str]:
        records = await reader.api.fetch(some, len(some) * largest, deadline)
        stamps = {sequence: read_stamp(record) for sequence, record in records.items()}
        return {sequence: stamp.commit for sequence, stamp in stamps.items() if stamp}

    parts = (sequences[start : start + step] for start in range(0, len(sequences), step))
    return {n: id for part in await run_together(map(fetch, parts)) for n, id in part.items()}
