"""Finding the stored members that no field of today's class reads.

A read cannot tell a field that was renamed from one that was removed, and would give its default.
A member that the event would not write as it is stored is a suspect. An alias, a validator or the
upcast can still read it, so it is taken out, to see whether the event then reads differently.
"""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any

from pydantic_core import from_json, to_json

from natsoc._domain.event import Event
from natsoc._domain.values.faults import declared_names
from natsoc._domain.values.losses import find_losses
from natsoc._domain.values.payload import Payload

_Path = tuple[str | int, ...]
_ABSENT = object()
_parse = partial(from_json, cache_strings="keys")  # Values seldom repeat.
_MOST_REMEMBERED = 10_000
"""A dict's keys can be suspects too, and have no end."""


class Dropped:
    """Of one store. Each member is judged once for each class and revision."""

    def __init__(self) -> None:
        self._is_read: dict[tuple[type[Event], int, _Path], bool] = {}

    def find(self, payload: Payload[Any], event: Event, data: bytes, revision: int) -> set[str]:
        """Their names, such as `address.street`, unless the class lists them as dropped."""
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

        def is_read(path: _Path) -> bool:
            place = (*(part if part in declared else "*" for part in path[:-1]), path[-1])
            if (cls, revision, place) not in self._is_read:
                if len(self._is_read) == _MOST_REMEMBERED:
                    self._is_read.clear()
                self._is_read[cls, revision, place] = _has_effect(
                    current, path, lambda members: payload.read_plainly(to_json(members))
                ) or _has_effect(
                    stored, path, lambda members: payload.read_plainly(to_json(upcast(members)))
                )
            return self._is_read[cls, revision, place]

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
    holder = without = deepcopy(members)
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
