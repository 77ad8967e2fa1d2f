"""The hints of an aggregate's older keys, in chunks beside its snapshot."""

from array import array
from collections.abc import Sequence
from typing import TypeVar

from natsoc._format.snapshots import (
    HintChunk,
    OlderKeys,
    Snapshot,
    chunk_key,
    chunk_name,
    pack_hints,
    unpack_hints,
)
from natsoc._log.session import Bucket, Hints
from natsoc._tasks import run_together
from natsoc._time import Deadline

T = TypeVar("T")

GROUP = 32
"""How many chunks, of 32 KiB each, are read or written at once."""
_RELEASED_KEYS = 1000
"""An earlier release's snapshot has this many keys at most, and no hints for older ones."""


def hints_in(snapshot: Snapshot) -> Hints | None:
    if older := snapshot.older_keys:
        return Hints(unpack_hints(older.hints), unread=older.chunks)
    if len(snapshot.keys) < _RELEASED_KEYS:
        return None
    oldest = min(commit.version for commit in snapshot.keys.values())
    return Hints(unread=[HintChunk(after=0, until=oldest)])


def in_groups(chunks: Sequence[T]) -> list[Sequence[T]]:
    return [chunks[start : start + GROUP] for start in range(0, len(chunks), GROUP)]


async def read(
    bucket: Bucket, store: str, id: str, hints: Hints, some: Sequence[HintChunk], deadline: Deadline
) -> None:
    """Move `some` unread chunks into `hints`. One that is missing or damaged stays unread."""
    named = [chunk for chunk in some if chunk.name]
    keys = [chunk_key(store, id, chunk.name) for chunk in named]
    entries = await bucket.get_many(keys, deadline, confirm=False)
    for chunk, entry in zip(named, entries, strict=True):
        if entry and chunk_name(entry.data) == chunk.name and chunk in hints.unread:
            hints.unread.remove(chunk)
            hints.chunks.append((chunk, unpack_hints(entry.data)))


async def save(
    bucket: Bucket, store: str, id: str, hints: Hints | None, deadline: Deadline
) -> OlderKeys:
    """Store the chunks that are new. The result describes the hints as they were at the call."""

    async def put(chunk: HintChunk, full: "array[int]") -> None:
        data = pack_hints(full)
        name = chunk_name(data)
        await bucket.put(chunk_key(store, id, name), data, deadline)
        chunk.name = name

    hints = hints or Hints()
    chunks = [*hints.unread, *(chunk for chunk, _ in hints.chunks)]
    newest = pack_hints(hints.newest)
    for some in in_groups([(chunk, full) for chunk, full in hints.chunks if not chunk.name]):
        await run_together(put(*each) for each in some)
    return OlderKeys(chunks=chunks, hints=newest)
