"""Finding the stored members that no field of today's class reads.

A read cannot tell a field that was renamed from one that was removed, and would give its default.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from pydantic_core import from_json, to_json

from natsoc._domain.event import Event
from natsoc._domain.values.faults import declared_names
from natsoc._domain.values.payload import Payload

_Path = tuple[str | int, ...]


class Dropped:
    """Of one store. Each member's name is judged once for each class."""

    def __init__(self) -> None:
        self._is_read: dict[tuple[type[Event], str], bool] = {}

    def find(self, payload: Payload[Any], event: Event, data: bytes, revision: int) -> set[str]:
        """Their names, such as `address.street`, unless the class lists them as dropped."""
        cls = type(event)
        written = cls.__pydantic_serializer__.to_json(event, by_alias=True, warnings=False)
        if written == data:
            return set()
        stored = from_json(data)
        if revision < payload.revision:
            stored = from_json(to_json(cls.upcast(stored, revision)))
        names = set()
        for path in _missing(stored, from_json(written), ()):
            # A dict's keys are left out: they may be personal.
            holders = [part for part in path[:-1] if part in declared_names(cls)]
            name = ".".join(map(str, [*holders, path[-1]]))
            if (cls, name) not in self._is_read:
                self._is_read[cls, name] = _has_effect(payload, stored, path)
            if not self._is_read[cls, name] and name not in cls.__event_dropped__:
                names.add(name)
        return names


def _missing(stored: Any, written: Any, path: _Path) -> Iterator[_Path]:
    if isinstance(stored, dict) and isinstance(written, dict):
        for name, value in stored.items():
            if name in written:
                yield from _missing(value, written[name], (*path, name))
            else:
                yield *path, name
    elif isinstance(stored, list) and isinstance(written, list):
        for index, pair in enumerate(zip(stored, written, strict=False)):
            yield from _missing(*pair, (*path, index))


def _has_effect(payload: Payload[Any], stored: Any, path: _Path) -> bool:
    """An alias or a validator can read a member that is not written under that name."""
    holder = without = deepcopy(stored)
    for part in path[:-1]:
        holder = holder[part]
    del holder[path[-1]]
    try:
        one, other = (payload.read_plainly(to_json(each)) for each in (stored, without))
    except Exception:
        return True
    return bool(one != other or _given(one) != _given(other))


def _given(event: Event) -> object:
    return event.model_dump(exclude_unset=True, warnings=False)
