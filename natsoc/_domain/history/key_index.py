"""Which keys an aggregate's commits have, in bounded memory.

The latest are kept exactly. Older ones go into Bloom filters, at four bytes each, which can only
say that a key may be there; the stored history then decides. Past a million keys the filters stop
growing, and send more and more new keys to the history too.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from natsoc._domain.history.tip import Numbered
from natsoc._format.buckets import SNAPSHOT_KEYS
from natsoc._format.commits import COMMIT_ID_LENGTH, read_stamp
from natsoc._format.keys import Key, KeyedCommit, stored_key_id

_KEPT = SNAPSHOT_KEYS + 100
_MOST_LATEST = _KEPT + 100
_FIRST_FILTER_BYTES, _LARGEST_FILTER_BYTES = 2**15, 2**21


@dataclass(slots=True)
class KeyIndex:
    keeps_older: bool  # With snapshots, only the latest are promised.
    latest: dict[str, KeyedCommit] = field(default_factory=dict)  # by key id
    has_older: bool = False
    _filters: list[bytearray] = field(default_factory=list)
    _room: int = 0

    def may_be_older(self, key: Key) -> bool:
        # A generated key is repeated so rarely that commits without a key are left out.
        return key.generated or any(
            all(filter[byte] & bit for byte, bit in _bits(key.id, filter))
            for filter in self._filters
        )

    def oldest_first(self) -> list[tuple[str, KeyedCommit]]:
        """`latest` is in no order: of two loads at once, one adds what the other has trimmed."""
        return sorted(self.latest.items(), key=lambda entry: entry[1].end)

    def add(self, id: str, commit: KeyedCommit) -> None:
        self.latest[id] = commit
        if len(self.latest) > _MOST_LATEST:
            self.trim()

    def trim(self) -> None:
        """Move the oldest of `latest` to the filters, if there are too many."""
        if len(self.latest) <= _MOST_LATEST:
            return
        entries = self.oldest_first()
        self.latest, self.has_older = dict(entries[-_KEPT:]), self.keeps_older
        for id, _ in entries[:-_KEPT] if self.keeps_older else ():
            if len(id) != COMMIT_ID_LENGTH:
                self._add_older(id)

    def _add_older(self, id: str) -> None:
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


def _bits(id: str, filter: bytearray) -> Iterator[tuple[int, int]]:
    step, start = divmod(hash(id), 2**32)
    for n in range(8):
        place = (start + n * (step | 1)) % (8 * len(filter))
        yield place >> 3, 1 << (place & 7)
