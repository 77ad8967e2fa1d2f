"""Giving times their named zones back, of which JSON keeps only the offset.

A write stores the zones' names beside the JSON: the usual zone for each offset, and the exceptions
for single times. So a zone is found by a time's value and not by its place, and survives a renamed
or moved field. Only equal times with different zones are told apart by their field, and then by
their order.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from copy import copy
from datetime import UTC, datetime, time
from functools import lru_cache
from operator import is_
from types import MappingProxyType
from typing import Any, TypeAlias, TypeVar, cast
from zoneinfo import ZoneInfo

from pydantic import BaseModel

from natsoc._domain.values.parts import COLLECTIONS, MAPPINGS, field_names, parts_of
from natsoc._format.zones import Zones

T = TypeVar("T")
Time: TypeAlias = datetime | time
_ChangeTime: TypeAlias = Callable[[Time, str | None], Time]
"""Gets a time, and the name of the nearest field that holds it, or `None` within a default."""

_EPOCH = datetime.fromtimestamp(0, UTC)
_TIMELESS = frozenset({type(None), bool, int, float, str, bytes})


def zone_name(value: Time) -> str | None:
    """The name of a time's zone, which `zoneinfo` calls `key` and pytz calls `zone`."""
    name = getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)
    return name if isinstance(name, str) else None


def instant(value: Time) -> object:
    """A form of a time that can be compared across zones.

    In an hour that occurs twice, Python's `==` finds a time equal to no time of another zone.
    """
    if isinstance(value, datetime) and value.utcoffset() is not None:
        return value - _EPOCH
    return value


def name_zones(given: object, as_read: object) -> Zones:
    """What `with_zones` needs to turn a copy that went through JSON into the given value."""
    names: defaultdict[object, deque[str | None]] = defaultdict(deque)
    for value, _ in _times_in(given):
        names[instant(value)].append(zone_name(value))
    if not any(map(any, names.values())):
        return {}
    by_offset: defaultdict[str, dict[str, list[str | None]]] = defaultdict(dict)
    by_field: defaultdict[str, dict[str, list[str | None]]] = defaultdict(dict)
    for value, field in _times_in(as_read):
        waiting = names[instant(value)]
        name = waiting.popleft() if waiting else None
        if field is not None and _can_take_zone(value):
            text = value.isoformat()
            by_offset[_offset(value)].setdefault(text, []).append(name)
            by_field[text].setdefault(f"{text} {field}", []).append(name)

    zones: Zones = {}
    for offset, times in by_offset.items():
        counts = Counter(name for each in times.values() for name in each)
        usual, _ = counts.most_common(1)[0]
        if usual:
            zones[offset] = usual
        for text, each in times.items():
            if set(each) != {usual}:
                zones[text] = each
            if len(set(each)) > 1 and len(by_field[text]) > 1:
                zones |= by_field[text]
    return zones


def with_zones(value: T, zones: Zones) -> T:
    """The value with the named zones on its times. Only the parts that change are copied."""
    occurrences = {text: iter(names) for text, names in zones.items() if isinstance(names, list)}

    def restore(value: Time, field: str | None) -> Time:
        if field is None or not _can_take_zone(value):  # A default was not stored.
            return value
        name = zones.get(_offset(value))
        if occurrences:
            text = value.isoformat()
            for key in (text, f"{text} {field}"):
                if key in occurrences:
                    name = next(occurrences[key], None)
        zone = _find_zone(name) if isinstance(name, str) else None
        return value if zone is None else _in_zone(value, zone)

    return cast("T", _change_times(value, "", restore))


def _in_zone(value: Time, zone: ZoneInfo) -> Time:
    if isinstance(value, time):
        return value.replace(tzinfo=zone)
    for fold in (0, 1):  # Around a change of the clocks, a time of day has two offsets.
        same_clock = value.replace(tzinfo=zone, fold=fold)
        if same_clock.utcoffset() == value.utcoffset():
            return same_clock
    try:
        return value.astimezone(zone)  # The zone's rules have changed.
    except OverflowError:
        return value


def _can_take_zone(value: Time) -> bool:
    """Whether a time that was read from JSON may be given a named zone.

    A naive `datetime` may not. A naive time of day may, since it has no offset in a zone whose
    offset changes.
    """
    if isinstance(value, datetime) and value.tzinfo is None:
        return False
    return zone_name(value) is None


def _offset(value: Time) -> str:
    return value.strftime("%z") or "none"


@lru_cache(maxsize=1024)
def _find_zone(name: str) -> ZoneInfo | None:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        return None


def _times_in(value: object) -> list[tuple[Time, str | None]]:
    found: list[tuple[Time, str | None]] = []

    def note(each: Time, field: str | None) -> Time:
        found.append((each, field))
        return each

    _change_times(value, "", note)
    return found


def _change_times(value: Any, field: str | None, change: _ChangeTime) -> Any:
    """The value with `change` applied to every time in it; the same object if none changed."""
    if type(value) in _TIMELESS:
        return value
    if isinstance(value, datetime | time):
        return change(value, field)
    names = field_names(value)
    if names is not None:
        return _change_fields(value, names, field is None, change)
    if isinstance(value, MAPPINGS):
        old = list(value.items())
    elif isinstance(value, set | frozenset):
        old = sorted(value, key=_fixed_order)
    elif isinstance(value, COLLECTIONS):
        old = list(value)
    else:
        return value
    new = [_change_times(item, field, change) for item in old]
    return value if all(map(is_, old, new)) else _with_items(value, new)


def _fixed_order(value: Any) -> str:
    """A key to sort a set's items by, since a set's own order differs between processes."""
    if isinstance(value, datetime | time):
        return str(instant(value))
    parts = [_fixed_order(part) for part in parts_of(value)]
    if isinstance(value, frozenset):
        parts.sort()
    return f"({','.join(parts)})" if parts else repr(value)


def _with_items(value: Any, items: list[Any]) -> Any:
    if isinstance(value, MappingProxyType):
        return MappingProxyType(dict(items))
    if isinstance(value, dict):
        changed = copy(value)
        changed.clear()
        for key, item in items:
            changed[key] = item
        return changed
    if isinstance(value, deque):
        return deque(items, value.maxlen)
    kind = type(value)
    return getattr(kind, "_make", kind)(items)  # `_make` is a named tuple's.


def _change_fields(value: Any, names: list[str], is_default: bool, change: _ChangeTime) -> Any:
    defaults = set(names) if is_default else set()
    if isinstance(value, BaseModel):
        unset = set(names) - value.model_fields_set
        defaults |= {name for name in unset if not type(value).model_fields[name].exclude}
        names = [*names, "__pydantic_extra__", "__pydantic_private__"]
    changed = value
    for name in names:
        old = getattr(value, name, None)
        new = _change_times(old, None if name in defaults else name, change)
        if new is not old:
            if changed is value:
                changed = copy(value)
            object.__setattr__(changed, name, new)
    return changed
