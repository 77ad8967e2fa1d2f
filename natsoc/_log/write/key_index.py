"""Which keys an aggregate's commits have, in bounded memory.

The latest are kept exactly. Of older ones there are only hints, and the stored history decides:
Bloom filters say quickly that a key is new, and a list of hashes says which commit to read if it
may not be. They take about 16 bytes a key, and stop growing at a million keys. A key that is older
than the list is looked for in the whole history, and so are more and more new ones. Other commands
on the aggregate wait meanwhile.

A commit with no key has a generated one, which few callers ever use. Those take no room here until
one of them is asked for.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from struct import Struct

from natsoc._format.buckets import SNAPSHOT_KEYS
from natsoc._format.commits import COMMIT_ID_LENGTH, read_stamp
from natsoc._format.keys import Key, KeyedCommit, stored_key_id
from natsoc._format.record import Record

_KEPT = SNAPSHOT_KEYS + 100
_MOST_LATEST = _KEPT + 100
_FIRST_FILTER_BYTES, _LARGEST_FILTER_BYTES = 2**15, 2**21
_PLACE = Struct("<III")  # a key's hash, and the versions before and after its commit
_MOST_PLACES = 1_000_000

Entries = dict[str, tuple[int, int, int]]
"""By key id, the fields of a `KeyedCommit`. The garbage collector passes over plain tuples."""


@dataclass(slots=True)
class KeyIndex:
    keeps_older: bool  # With snapshots, only the latest are promised.
    latest: Entries = field(default_factory=dict)
    takes_generated: bool = False
    has_generated: bool = False
    """Whether it also has those of the commits from before it took them."""
    _filters: tuple[bytearray, ...] = ()
    _room: int = 0
    _places: bytearray = field(default_factory=bytearray)

    def find(self, id: str) -> KeyedCommit | None:
        """Among the latest."""
        return KeyedCommit(*self.latest[id]) if id in self.latest else None

    def where_older(self, key: Key) -> list[tuple[int, int | None]]:
        """The versions `(after, until)` to read for a key that is not in `latest`; mostly none."""
        places = self._places
        if not places or not (key.generated or self._may_have(key.id)):
            return []
        ranges: list[tuple[int, int | None]] = []
        wanted, at = _short_hash(key.id).to_bytes(4, "little"), -1
        while (at := places.find(wanted, at + 1)) >= 0:
            if at % _PLACE.size == 0:
                ranges.append(_PLACE.unpack_from(places, at)[1:])
        is_full = len(places) == _MOST_PLACES * _PLACE.size
        return [*ranges, (0, None)] if is_full else ranges

    def oldest_first(self) -> list[tuple[str, tuple[int, int, int]]]:
        """`latest` is in no order: of two loads at once, one adds what the other has trimmed."""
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
        for id, (version, length, _) in entries[:-_KEPT] if self.keeps_older else ():
            self._places += _PLACE.pack(_short_hash(id), version - length, version)
            if len(id) != COMMIT_ID_LENGTH:  # Generated keys are rare, and skip the filters.
                self._add_to_filter(id)
        del self._places[: -_MOST_PLACES * _PLACE.size]

    def _may_have(self, id: str) -> bool:
        return any(
            all(filter[byte] & bit for byte, bit in _bits(id, filter)) for filter in self._filters
        )

    def _add_to_filter(self, id: str) -> None:
        size = _FIRST_FILTER_BYTES << len(self._filters)
        if self._room <= 0 and size <= _LARGEST_FILTER_BYTES:
            self._filters += (bytearray(size),)
            self._room = size // 4
        self._room -= 1
        for byte, bit in _bits(id, self._filters[-1]):
            self._filters[-1][byte] |= bit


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


def _short_hash(id: str) -> int:
    return hash(id) % 2**32


def _bits(id: str, filter: bytearray) -> Iterator[tuple[int, int]]:
    step, start = divmod(hash(id), 2**32)
    for n in range(8):
        place = (start + n * (step | 1)) % (8 * len(filter))
        yield place >> 3, 1 << (place & 7)
