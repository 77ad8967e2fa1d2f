"""Which keys an aggregate's commits have, in bounded memory.

The latest are kept exactly. Of older ones there are only hints, and the stored history decides:
Bloom filters say quickly that a key is new, and a list of hashes says which commit to read if it
may not be. They take about 16 bytes a key, and stop growing at a million keys. A key that is older
than the list is looked for in the whole history, and so are more and more new ones. Other commands
on the aggregate wait meanwhile.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from struct import Struct

from natsoc._domain.history.tip import Numbered
from natsoc._format.buckets import SNAPSHOT_KEYS
from natsoc._format.commits import COMMIT_ID_LENGTH, read_stamp
from natsoc._format.keys import Key, KeyedCommit, stored_key_id

_KEPT = SNAPSHOT_KEYS + 100
_MOST_LATEST = _KEPT + 100
_FIRST_FILTER_BYTES, _LARGEST_FILTER_BYTES = 2**15, 2**21
_PLACE = Struct("<III")  # a key's hash, and the versions before and after its commit
_MOST_PLACES = 1_000_000


@dataclass(slots=True)
class KeyIndex:
    keeps_older: bool  # With snapshots, only the latest are promised.
    latest: dict[str, KeyedCommit] = field(default_factory=dict)  # by key id
    _filters: list[bytearray] = field(default_factory=list)
    _room: int = 0
    _places: bytearray = field(default_factory=bytearray)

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

    def oldest_first(self) -> list[tuple[str, KeyedCommit]]:
        """`latest` is in no order: of two loads at once, one adds what the other has trimmed."""
        return sorted(self.latest.items(), key=lambda entry: entry[1].end)

    def add(self, id: str, commit: KeyedCommit) -> None:
        self.latest[id] = commit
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
            self._filters.append(bytearray(size))
            self._room = size // 4
        self._room -= 1
        for byte, bit in _bits(id, self._filters[-1]):
            self._filters[-1][byte] |= bit


def collect_keys(keys: dict[str, KeyedCommit], records: Iterable[Numbered]) -> None:
    """Add the commits of `records` to `keys`. Of two under one key, the first stays."""
    for version, record in records:
        stamp = read_stamp(record)
        if stamp and (id := stored_key_id(record, stamp)):
            end, earlier = record.sequence + stamp.size - stamp.place, keys.get(id)
            if earlier is None:
                keys[id] = KeyedCommit(version, 1, end)
            elif stamp.place > 1 and earlier.version + 1 == version:
                keys[id] = KeyedCommit(version, earlier.length + 1, end)


def _short_hash(id: str) -> int:
    return hash(id) % 2**32


def _bits(id: str, filter: bytearray) -> Iterator[tuple[int, int]]:
    step, start = divmod(hash(id), 2**32)
    for n in range(8):
        place = (start + n * (step | 1)) % (8 * len(filter))
        yield place >> 3, 1 << (place & 7)
