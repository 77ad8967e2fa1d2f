"""Giving times their named zones back, of which JSON keeps only the offset.

Zones are found by a time's value and not by its place, so they survive a renamed or moved field.
"""

import dataclasses
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from copy import copy
from datetime import UTC, datetime, time
from functools import lru_cache
from operator import is_
from typing import Any, TypeAlias, TypeVar, cast
from zoneinfo import ZoneInfo

from pydantic import BaseModel

from natsoc._format.zones import Zones

T = TypeVar("T")
Time: TypeAlias = datetime | time

_EPOCH = datetime.fromtimestamp(0, UTC)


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
    for value in _times_in(given):
        names[instant(value)].append(zone_name(value))
    by_offset: defaultdict[str, dict[str, list[str | None]]] = defaultdict(dict)
    for value in _times_in(as_read):
        waiting = names[instant(value)]
        name = waiting.popleft() if waiting else None
        if _can_take_zone(value):
            by_offset[_offset(value)].setdefault(value.isoformat(), []).append(name)

    zones: Zones = {}
    for offset, times in by_offset.items():
        ((usual, _),) = Counter(name for each in times.values() for name in each).most_common(1)
        if usual:
            zones[offset] = usual
        zones |= {text: each for text, each in times.items() if set(each) != {usual}}
    return zones


def with_zones(value: T, zones: Zones) -> T:
    """Only the parts that have such a time are copied."""
    occurrences = {text: iter(names) for text, names in zones.items() if isinstance(names, list)}

    def restore(value: Time) -> Time:
        if not _can_take_zone(value):
            return value
        own = occurrences.get(value.isoformat()) if occurrences else None
        name = next(own, None) if own else zones.get(_offset(value))
        zone = _find_zone(name) if isinstance(name, str) else None
        if zone is None:
            return value
        same_clock = value.replace(tzinfo=zone)
        if isinstance(value, time) or same_clock.utcoffset() == value.utcoffset():
            return same_clock
        return value.astimezone(zone)  # The hour occurs twice, or the zone's rules have changed.

    return cast("T", _change_times(value, restore))


def _can_take_zone(value: Time) -> bool:
    """A time of day has no offset in a named zone, so JSON gives it none."""
    if isinstance(value, time):
        return value.tzinfo is None
    return value.tzinfo is not None and zone_name(value) is None


def _offset(value: Time) -> str:
    return value.strftime("%z") or "none"


@lru_cache(maxsize=1024)
def _find_zone(name: str) -> ZoneInfo | None:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        return None


def _times_in(value: object) -> list[Time]:
    found: list[Time] = []

    def note(each: Time) -> Time:
        found.append(each)
        return each

    _change_times(value, note)
    return found


def _change_times(value: Any, change: Callable[[Time], Time]) -> Any:
    if isinstance(value, datetime | time):
        return change(value)
    if isinstance(value, BaseModel):
        return _change_fields(value, list(type(value).model_fields), change)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _change_fields(value, [field.name for field in dataclasses.fields(value)], change)
    if not isinstance(value, dict | list | tuple | set | frozenset | deque):
        return value
    old = list(value.items() if isinstance(value, dict) else value)
    new = [_change_times(item, change) for item in old]
    if all(map(is_, old, new)):
        return value
    if isinstance(value, dict):
        changed = copy(value)
        changed.clear()
        for key, item in new:
            changed[key] = item
        return changed
    if isinstance(value, deque):
        return deque(new, value.maxlen)
    kind = type(value)
    return getattr(kind, "_make", kind)(new)  # `_make` is a named tuple's.


def _change_fields(value: Any, names: list[str], change: Callable[[Time], Time]) -> Any:
    changed = value
    for name in names:
        old = getattr(value, name, None)
        new = _change_times(old, change)
        if new is not old:
            changed = copy(value) if changed is value else changed
            object.__setattr__(changed, name, new)
    return changed
