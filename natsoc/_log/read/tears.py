"""Keeping torn commits from a replay and a feed, which may be given only some of a commit."""

import asyncio
from collections import OrderedDict

from natsoc._errors import HistoryLost
from natsoc._format.commits import commit_end, read_stamp, same_commit, stands_alone
from natsoc._format.record import Record
from natsoc._log.read.commits import describe_tear, ends_torn
from natsoc._log.read.reader import Reader
from natsoc._time import Deadline
from natsoc._wire.stream_api import at_sequence

_REMEMBERED = 1000
_AT_ONCE = 256


class Tears:
    """One log's. Its feeds all meet a new commit at once, and share what they ask about it."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._era = reader.look.era
        self._whole: OrderedDict[str, None] = OrderedDict()  # by commit id
        self._asking: dict[str, asyncio.Event] = {}

    async def count_sound(self, records: list[Record]) -> int:
        """How many come before the first torn commit. If none does, it raises `HistoryLost`."""
        stream = self._reader.stream
        if stream.read_only or stream.copies_others:
            return len(records)
        open_ended = _open_ended(records)
        ids = list(open_ended)
        for start in range(0, len(ids), _AT_ONCE):
            some = {id: open_ended[id] for id in ids[start : start + _AT_ONCE]}
            if torn := await self._first_torn(some, self._reader.deadline()):
                count = records.index(torn)
                while count and same_commit(records[count - 1], torn):
                    count -= 1
                if not count:
                    raise HistoryLost(str(describe_tear(stream.name, torn)))
                return count
        return len(records)

    async def _first_torn(self, commits: dict[str, Record], deadline: Deadline) -> Record | None:
        for answered in {self._asking[id] for id in commits if id in self._asking}:
            await answered.wait()
        if self._era is not self._reader.look.era:
            self._era = self._reader.look.era
            self._whole.clear()
        doubtful = {id: record for id, record in commits.items() if id not in self._whole}
        if not doubtful:
            return None
        answered = asyncio.Event()
        self._asking |= dict.fromkeys(doubtful, answered)
        try:
            return await self._ask(doubtful, deadline)
        finally:
            answered.set()
            for id in doubtful:
                self._asking.pop(id, None)

    async def _ask(self, commits: dict[str, Record], deadline: Deadline) -> Record | None:
        reader = self._reader
        queries = [at_sequence(commit_end(record)) for record in commits.values()]
        ends = await reader.api.ask_leader(queries, deadline)
        for (id, record), end in zip(commits.items(), ends, strict=True):
            is_whole = end is not None and same_commit(record, end)
            if not is_whole and await ends_torn(reader, record, reader.deadline()):
                return record
            self._whole[id] = None
            if len(self._whole) > _REMEMBERED:
                self._whole.popitem(last=False)
        return None


def _open_ended(records: list[Record]) -> dict[str, Record]:
    """By its id, the latest record of each commit whose last message is not among them."""
    found = {}
    for record in records:
        if not stands_alone(record) and (stamp := read_stamp(record)):
            if stamp.place < stamp.size:
                found[stamp.commit] = record
            else:
                found.pop(stamp.commit, None)
    return found
