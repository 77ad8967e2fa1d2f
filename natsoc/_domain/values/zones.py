"""Giving times their named zones back, of which JSON keeps only the offset.

Zones are found by a time's value and not by its place, so they survive a renamed or moved field.
Only equal times with different zones are told apart by their field, and then by their order.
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
"""It gets a time, and the name of the nearest field that holds it: `None` within a default."""

_EPOCH = datetime.fromtimestamp(0, UTC)
_TIMELESS = frozenset({type(None), bool, int, float, str, bytes})


def zone_name(value: Time) -> str | None:
    """`zoneinfo` calls it the key, and pytz the zone."""
    name = getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)
    return name if isinstance(name, str) else None


def instant(value: Time) -> object:
    """In an hour that occurs twice, a time is equal to none of another zone. Its instant is."""
    return (
        value - _EPOCH if isinstance(value, datetime) and value.utcoffset() is not None else value
    )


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
        ((usual, _),) = Counter(name for each in times.values() for name in each).most_common(1)
        if usual:
            zones[offset] = usual
        for text, each in times.items():
            if set(each) != {usual}:
                zones[text] = each
            if len(set(each)) > 1 and len(by_field[text]) > 1:
                zones |= by_field[text]
    return zones


def with_zones(value: T, zones: Zones) -> T:
    """Only the parts that have such a time are copied."""
    occurrences = {text: iter(names) for text, names in zones.items() if isinstance(names, list)}

    def restore(value: Time, field: str | None) -> Time:
        if field is None or not _can_take_zone(value):  # A default was not stored.
            return value
        name = zones.get(_offset(value))
        if occurrences:
            text = value.isoformat()
            for key in (text, f"{text} {field}"):
                name = next(occurrences[key], None) if key in occurrences else name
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
    """A time of day has no offset in a zone whose offset changes, so JSON gives it none."""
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
    if type(value) in _TIMELESS:
        return value
    if isinstance(value, datetime | time):
        return change(value, field)
    if (names := field_names(value)) is not None:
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
    """A set's own order differs between processes."""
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
            changed = copy(value) if changed is value else changed
            object.__setattr__(changed, name, new)
    return changed
