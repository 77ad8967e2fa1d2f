"""Finding the stored members that no field of today's class reads.

If a field was renamed, a read ignores the stored member and gives the new field its default, with
no error. To find such members, the decoded event is written again. A member that does not come out
as it was stored is a suspect. An alias, a validator or the upcast may still read it, so the suspect
is taken out of the stored data. If the event reads the same without it, nothing reads it.
"""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any

from pydantic_core import from_json, to_json

from natsoc._cache import Cache
from natsoc._domain.event import Event
from natsoc._domain.values.faults import declared_names
from natsoc._domain.values.losses import find_losses
from natsoc._domain.values.payload import Payload

_Path = tuple[str | int, ...]
"""The names and list indexes that lead to a member."""
_ABSENT = object()
_parse = partial(from_json, cache_strings="keys")  # Values seldom repeat.
_MOST_REMEMBERED = 10_000
"""Bounds the cache of judgements, since each key of a dict can be a suspect too."""


class Dropped:
    """Finds the unread members in one store's events.

    Each member is judged once for each class and revision.
    """

    def __init__(self) -> None:
        self._is_read: Cache[tuple[type[Event], int, _Path], bool] = Cache(_MOST_REMEMBERED)

    def find(self, payload: Payload[Event], event: Event, data: bytes, revision: int) -> set[str]:
        """The unread members' names, such as `address.street`, except those in `dropped=`."""
        cls = type(event)
        written = _written(event)
        if written == data and revision == payload.revision:
            return set()
        stored = _parse(data)
        declared = declared_names(cls)
        names = set()

        def upcast(members: Any) -> Any:
            if revision == payload.revision:
                return members
            return _parse(to_json(cls.upcast(deepcopy(members), revision)))

        def read_current(members: Any) -> Event:
            return payload.read_plainly(to_json(members))

        def read_stored(members: Any) -> Event:
            return read_current(upcast(members))

        def is_read(path: _Path) -> bool:
            # All the items of a list, and all the values of a dict, share one judgement.
            holders = [part if part in declared else "*" for part in path[:-1]]
            key = (cls, revision, (*holders, path[-1]))
            judgement = self._is_read.use(key)
            if judgement is None:
                judgement = _has_effect(current, path, read_current) or _has_effect(
                    stored, path, read_stored
                )
                self._is_read.keep(key, judgement)
            return judgement

        current = upcast(stored)
        for path in _unread(current, _parse(written), (), declared, is_read):
            # A dict's keys are left out: they may be personal.
            holders = [part for part in path[:-1] if part in declared]
            names.add(".".join(map(str, [*holders, path[-1]])))
        return names.difference(cls.__event_dropped__)


def _written(event: Event) -> bytes:
    try:
        return event.__pydantic_serializer__.to_json(event, by_alias=True, warnings=False)
    except ValueError:  # An event that cannot be written can still be read.
        return b"null"


def _unread(
    stored: Any, written: Any, path: _Path, declared: set[str], is_read: Callable[[_Path], bool]
) -> Iterator[_Path]:
    """Compare the `stored` data with the `written` one, and give the paths that nothing reads."""
    if isinstance(stored, list):
        items = dict(enumerate(written)) if isinstance(written, list) else {}
        for index, item in enumerate(stored):
            yield from _unread(item, items.get(index), (*path, index), declared, is_read)
    elif isinstance(stored, dict):
        members = written if isinstance(written, dict) else {}
        for name, value in stored.items():
            counterpart = members.get(name, _ABSENT)
            if counterpart == value:
                continue
            is_suspect = counterpart is _ABSENT or name in declared
            if is_suspect and not is_read((*path, name)):
                yield *path, name
            else:
                yield from _unread(value, counterpart, (*path, name), declared, is_read)


def _has_effect(members: Any, path: _Path, read: Callable[[Any], Event]) -> bool:
    """Whether the event reads differently, or not at all, without the member at `path`."""
    without = deepcopy(members)
    holder = without
    try:
        for part in path[:-1]:
            holder = holder[part]
        del holder[path[-1]]
    except (LookupError, TypeError):
        return False
    try:
        one = read(members)
        other = read(without)
        return _given(one) != _given(other) or any(find_losses(one, other, ""))
    except Exception:
        return True


def _given(event: Event) -> str:
    return event.model_dump_json(exclude_unset=True, warnings=False)
