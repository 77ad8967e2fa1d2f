"""Which keys an aggregate's commits have.

The latest are kept exactly. Of each older one there is only a *hint* of eight bytes, which says
what event to read if a key may be that one. The stored history then decides.

A commit with no key has a generated one, which few callers ever use. Those take no room here until
one of them is asked for.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from natsoc._format.commits import COMMIT_ID_LENGTH, read_stamp
from natsoc._format.keys import Key, KeyedCommit, stored_key_id
from natsoc._format.record import Record
from natsoc._format.snapshots import HintChunk, hint, hinted_version

_KEPT = 1100
"""An earlier release expects a snapshot to have the last 1,000, and the index can be ahead."""
_MOST_LATEST = _KEPT + 100
_CHUNK = 4096

Entries = dict[str, tuple[int, int, int]]
"""By key id, the fields of a `KeyedCommit`. The garbage collector passes over plain tuples."""


@dataclass(slots=True)
class Hints:
    """Hints in sorted arrays. A full array is a *chunk*, which never changes and is saved once."""

    newest: "array[int]" = field(default_factory=lambda: array("Q"))
    chunks: "list[tuple[HintChunk, array[int]]]" = field(default_factory=list)
    unread: list[HintChunk] = field(default_factory=list)
    """The chunks that a snapshot names. They are read when a key is first looked for."""

    def add(self, versions: Mapping[str, int]) -> None:
        """`versions` has the last version of each key's commit."""
        hints = [*self.newest, *map(hint, versions, versions.values())]
        while len(hints) >= _CHUNK:
            full = array("Q", sorted(hints[:_CHUNK]))
            covered = list(map(hinted_version, full))
            self.chunks.append((HintChunk(after=min(covered) - 1, until=max(covered)), full))
            del hints[:_CHUNK]
        self.newest = array("Q", sorted(hints))

    def versions(self, id: str) -> list[int]:
        """The versions at which a commit with this key may end. Mostly there is none."""
        lowest = hint(id, 0)
        found = []
        for hints in (self.newest, *(hints for _, hints in self.chunks)):
            at = bisect_left(hints, lowest)
            while at < len(hints) and hints[at] - lowest == hinted_version(hints[at]):
                found.append(hinted_version(hints[at]))
                at += 1
        return sorted(found)


@dataclass(slots=True)
class KeyIndex:
    latest: Entries = field(default_factory=dict)
    older: Hints | None = None
    older_generated: Hints | None = None
    """The hints of generated keys, which no snapshot keeps."""
    takes_generated: bool = False
    has_generated: bool = False
    """Whether it also has the generated keys of commits from before `takes_generated` was set."""

    def find(self, id: str) -> KeyedCommit | None:
        """The commit under this key, if it is one of the latest."""
        return KeyedCommit(*self.latest[id]) if id in self.latest else None

    def hints_for(self, key: Key) -> Hints | None:
        return self.older_generated if key.generated else self.older

    def may_be_older(self, key: Key) -> bool:
        """Whether a key that is not among the latest has to be looked for in the history."""
        if key.generated and not self.has_generated:
            return True
        hints = self.hints_for(key)
        return hints is not None and bool(hints.unread or hints.versions(key.id))

    def oldest_first(self) -> list[tuple[str, tuple[int, int, int]]]:
        """`latest`, sorted. It has no order, since one load can add what another has trimmed."""
        return sorted(self.latest.items(), key=lambda entry: entry[1][2])

    def add(self, id: str, version: int, length: int, end: int) -> None:
        self.latest[id] = version, length, end
        if len(self.latest) > _MOST_LATEST:
            self.trim()

    def trim(self) -> None:
        """Turn the oldest of `latest` into hints, if there are too many."""
        if len(self.latest) <= _MOST_LATEST:
            return
        entries = self.oldest_first()
        self.latest = dict(entries[-_KEPT:])
        given: dict[str, int] = {}
        generated: dict[str, int] = {}
        for id, (version, _, _) in entries[:-_KEPT]:
            (generated if len(id) == COMMIT_ID_LENGTH else given)[id] = version
        self.older = self.older or Hints()
        self.older.add(given)
        if generated:
            self.older_generated = self.older_generated or Hints()
            self.older_generated.add(generated)


def collect_keys(keys: Entries, records: Iterable[tuple[int, Record]], generated: bool) -> None:
    """Add the commits of these numbered records. Of two under one key, the first stays."""
    for version, record in records:
        id = stored_key_id(record, None)
        stamp = read_stamp(record) if id or generated else None
        if stamp is None:
            continue
        id = id or stamp.commit
        end = record.sequence + stamp.size - stamp.place
        if id not in keys:
            keys[id] = version, 1, end
            continue
        last_version, length, _ = keys[id]
        if stamp.place > 1 and last_version + 1 == version:
            keys[id] = version, length + 1, end
