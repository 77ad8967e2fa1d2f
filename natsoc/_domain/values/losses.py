"""How a value differs from its copy that went through JSON.

`==` is too weak for that. It passes over a container's subclass and settings, a zone's rules, an
enum's class, an attribute that is no field, and one list that stands in two places.
"""

import dataclasses
from collections import deque
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel

from natsoc._domain.values.zones import instant, zone_name

_SIMPLE = frozenset({type(None), bool, int, str, bytes, date, timedelta, UUID})
_ABSENT = object()


class Loss(NamedTuple):
    """One difference between a value, `before`, and its copy, `after`."""

    field: str
    """A path such as `lines[].at`. It has no keys or values, since those may be personal."""
    how: str
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{self.field} {self.how}"

    @property
    def keeps_value(self) -> bool:
        return bool(_comparable(self.before) == _comparable(self.after))

    @property
    def is_harmless(self) -> bool:
        """Whether the value comes back equal, and differs only in class or trailing zeros."""
        before = self.before
        after = self.after
        if not self.keeps_value:
            return False
        if isinstance(before, datetime | time):
            is_fixed = before.tzinfo is None or _is_fixed(before.tzinfo)
            name = zone_name(before)
            return is_fixed or (bool(name) and name == zone_name(after))
        return type(before) is not type(after) or isinstance(before, Decimal)


def find_losses(before: Any, after: Any, field: str, *, sharing: bool = False) -> Iterator[Loss]:
    """With `sharing`, a mutable part that stands in two places must come back as one object."""
    return _Comparison(sharing).compare(before, after, field)


class _Comparison:
    def __init__(self, sharing: bool) -> None:
        self._sharing = sharing
        self._seen: dict[int, tuple[Any, Any]] = {}  # Holding the pair keeps its id from reuse.

    def compare(self, before: Any, after: Any, field: str) -> Iterator[Loss]:
        if before is after:
            return
        how = _own_loss(before, after) or self._shared(before, after)
        if how:
            yield Loss(field, how, before, after)
        elif self._is_new_container(before, after):
            yield from self._compare_parts(before, after, field)

    def _shared(self, before: Any, after: Any) -> str:
        if not self._sharing:
            return ""
        earlier = self._seen.get(id(before))
        if earlier is None or earlier[1] is after:
            return ""
        kind: Any = type(before)
        mutable = kind.__hash__ in (None, object.__hash__)
        return "is also held elsewhere in the state, and comes back as a copy" if mutable else ""

    def _is_new_container(self, before: Any, after: Any) -> bool:
        if type(before) in _SIMPLE or type(before) in (float, Decimal, datetime, time):
            return False
        earlier = self._seen.get(id(before))
        self._seen[id(before)] = before, after
        return earlier is None or earlier[1] is not after

    def _compare_parts(self, before: Any, after: Any, field: str) -> Iterator[Loss]:
        if isinstance(before, BaseModel) or dataclasses.is_dataclass(before):
            ours = _attributes(before)
            theirs = _attributes(after)
            for name, value in ours.items():
                # This also computes a `cached_property` that only the original has used.
                copy = theirs[name] if name in theirs else getattr(after, name, _ABSENT)
                yield from self.compare(value, copy, f"{field}.{name}")
        elif type(before) in (list, tuple, dict) or isinstance(before, set | frozenset):
            for one, other in _pair_items(before, after):
                if type(one) not in _SIMPLE or type(one) is not type(other) or one != other:
                    yield from self.compare(one, other, f"{field}[]")
        else:
            yield from self._compare_other(before, after, field)

    def _compare_other(self, before: Any, after: Any, field: str) -> Iterator[Loss]:
        recipe = _recipe(before)
        if recipe is not None:
            for loss in self.compare(recipe, _recipe(after), field):
                yield loss._replace(field=field, how=f"has a part or a setting that {loss.how}")
        elif before != after:
            yield Loss(field, "comes back changed", before, after)


def _own_loss(before: Any, after: Any) -> str:
    """What is lost of the value itself, its parts aside. Empty if nothing is."""
    kind = type(before)
    if after is _ABSENT:
        return "does not come back"
    if kind is not type(after):
        return f"has the type {kind.__name__}, and comes back as {type(after).__name__}"
    if kind in (datetime, time):
        if not _same_zone(before.tzinfo, after.tzinfo):
            return f"comes back without its zone, {before.tzinfo}"
        same = before.isoformat() == after.isoformat()
        same = same and (before.fold == after.fold or before.utcoffset() is not None)
    elif kind in (float, Decimal):
        same = repr(before) == repr(after)
    elif kind in _SIMPLE:
        same = before == after
    elif isinstance(before, deque) and before.maxlen != after.maxlen:
        return "comes back without its maxlen"
    else:
        same = kind not in (list, tuple, dict, set, frozenset) or len(before) == len(after)
    return "" if same else "comes back changed"


def _is_fixed(zone: tzinfo | None) -> bool:
    return zone is not None and zone.utcoffset(None) is not None


def _same_zone(before: Any, after: Any) -> bool:
    """A fixed offset comes back as pydantic's class for it, which behaves the same."""
    if isinstance(before, ZoneInfo) and before.key:
        return isinstance(after, ZoneInfo) and before.key == after.key
    if before is after or not (_is_fixed(before) and _is_fixed(after)):
        return bool(before == after)
    name = after.tzname(None)
    same_name = before.tzname(None) in (None, name, f"UTC{name}")
    return same_name and before.utcoffset(None) == after.utcoffset(None)


def _comparable(value: Any) -> Any:
    return ("instant", instant(value)) if isinstance(value, datetime) else value


def _attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, BaseModel):
        return vars(value) | (value.__pydantic_extra__ or {}) | (value.__pydantic_private__ or {})
    fields = {each.name: getattr(value, each.name, _ABSENT) for each in dataclasses.fields(value)}
    return fields | getattr(value, "__dict__", {})


def _pair_items(before: Any, after: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(before, set | frozenset):
        copies = {_comparable(item): item for item in after}
        yield from ((item, copies.get(_comparable(item), _ABSENT)) for item in before)
        return
    yield from zip(before, after, strict=True)
    if isinstance(before, dict):
        yield from zip(before.values(), after.values(), strict=True)


def _recipe(value: Any) -> list[Any] | None:
    """All that `copy` would make the value from: its arguments, attributes and items."""
    try:
        _, *parts = value.__reduce_ex__(4)
    except TypeError:
        return None
    return [list(part) if isinstance(part, Iterator) else part for part in parts]
