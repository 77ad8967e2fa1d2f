"""The header that closes an aggregate. It is on `Removed`, and on any `Erased` after that."""

from typing import NamedTuple

from natsoc._format.headers import needle
from natsoc._format.ids import unescape
from natsoc._format.record import Record, find_header
from natsoc._format.subjects import is_token, matches
from natsoc._format.tenants import SEPARATOR

REMOVED = "Natsoc-Removed"

_REMOVED = needle(REMOVED)


class Removal(NamedTuple):
    """All that a purge needs to know of an aggregate, without the application's code."""

    filter: str
    store_filter: str
    store: str

    @property
    def line(self) -> str:
        return f"{REMOVED}: {' '.join(self)}\r\n"

    @property
    def id(self) -> str:
        """The aggregate's full id. A tenant's token comes before the id's."""
        tokens = self.filter.split(".")
        return SEPARATOR.join(unescape(tokens[place]) for place in self.id_places[-2:])

    @property
    def id_places(self) -> list[int]:
        """Which tokens of a subject tell this aggregate from the others of its store."""
        pairs = zip(self.filter.split("."), self.store_filter.split("."), strict=True)
        return [place for place, (own, shared) in enumerate(pairs) if own != shared]


def read_removal(record: Record) -> Removal | None:
    """A header that is damaged, or was copied to another aggregate's subject, removes nothing."""
    if _REMOVED not in record._block:
        return None
    parts = (find_header(record, _REMOVED) or b"").decode(errors="replace").split(" ")
    if len(parts) != len(Removal._fields):
        return None
    removal = Removal(*parts)
    is_own = _names_one_aggregate(removal) and matches(removal.filter, record.subject)
    return removal if is_own else None


def is_removal(record: Record) -> bool:
    return _REMOVED in record._block and read_removal(record) is not None


def _names_one_aggregate(removal: Removal) -> bool:
    own = removal.filter.split(".")
    shared = removal.store_filter.split(".")
    if len(own) != len(shared) or own == shared or ">" in own[:-1]:
        return False
    return all(is_token(own[place]) and shared[place] == "*" for place in removal.id_places)
