"""Keeping cached states out of reach of code that mutates them.

A cached state is shared by every call on its aggregate. So each new state is inspected: if it is
immutable throughout, callers get the state itself, and otherwise each gets a deep copy.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterator
from copy import deepcopy
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import cached_property, lru_cache
from itertools import compress, zip_longest
from operator import attrgetter, not_
from types import MappingProxyType, MemberDescriptorType
from typing import Any, Generic, TypeVar
from uuid import UUID

from pydantic import BaseModel

from natsoc._errors import InvalidInput

S = TypeVar("S")

_ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, Decimal, Fraction, UUID}
    | {date, datetime, time, timedelta}
)

_Opener = Callable[[Any], Collection[Any] | None]
"""Returns the values that a value holds, or `None` if the value can be mutated."""


class Isolated(Generic[S]):
    """A cached state, which the application's code gets only through `lend`."""

    __slots__ = ("_spare", "is_frozen", "value")

    def __init__(self, value: S, earlier: "Isolated[S] | None" = None) -> None:
        """The parts that `value` shares with an immutable `earlier` state are not inspected."""
        self.value = value
        known_frozen = earlier.value if earlier and earlier.is_frozen else None
        self.is_frozen: bool = _is_frozen(value, known_frozen)
        self._spare: list[S] | None = None

    def lend(self) -> S:
        """The state itself if it is immutable, or else a copy."""
        if self.is_frozen:
            return self.value
        return self._spare.pop() if self._spare else self._copy()

    def copy_ahead(self) -> None:
        """Make the copy for the next `lend`, so as to raise now if the state cannot be copied."""
        self._spare = [self._copy()]

    def _copy(self) -> S:
        copies: dict[int, Any] = {}
        try:
            # `deepcopy` cannot copy a `MappingProxyType`, so it is handed a copy of each.
            for proxy in reversed(_proxies_in(self.value)):
                copies[id(proxy)] = MappingProxyType(deepcopy(dict(proxy), copies))
            return deepcopy(self.value, copies)
        except Exception as error:
            raise InvalidInput(
                f"a state must be immutable or allow copy.deepcopy, and "
                f"{type(self.value).__name__} does neither: {error}"
            ) from error


class Trusted(Isolated[S]):
    """A state that the application has promised not to mutate."""

    __slots__ = ()

    def __init__(self, value: S, earlier: Isolated[S] | None = None) -> None:
        self.value = value
        self.is_frozen = True


def _is_frozen(new: Any, old: Any) -> bool:
    """Whether `new` is immutable throughout.

    `old` is known to be. Each part of `new` is compared with the part in the same place of `old`,
    and what they share is skipped.
    """
    pending: list[tuple[Any, Any]] = []
    seen = {id(old)}
    while True:
        kind: Any = type(new)
        open_up, caches_values = _describe(kind)
        parts = open_up(new)
        if parts is None or caches_values:
            return False
        if not _ATOMS.issuperset(map(type, parts)):
            old_parts = open_up(old) if type(old) is kind else None
            for part, old_part in _changed_parts(parts, old_parts or ()):
                if type(part) not in _ATOMS and id(part) not in seen:
                    seen.add(id(part))
                    pending.append((part, old_part))
        if not pending:
            return True
        new, old = pending.pop()


def _changed_parts(parts: Collection[Any], old_parts: Collection[Any]) -> Iterator[tuple[Any, Any]]:
    """The `parts` that are not among `old_parts`, each with the old part in its place.

    This runs for every command, so it uses iterators that loop in C.
    """
    old_ids = set(map(id, old_parts))
    is_new = map(not_, map(old_ids.__contains__, map(id, parts)))
    return compress(zip_longest(parts, old_parts), is_new)


def _proxies_in(state: Any) -> list[MappingProxyType[Any, Any]]:
    """The read-only mappings that are reached through immutable values, outermost first."""
    proxies = []
    pending = [state]
    seen = set()
    while pending:
        value = pending.pop()
        kind: Any = type(value)
        if kind is MappingProxyType:
            proxies.append(value)
        open_up, _ = _describe(kind)
        for part in open_up(value) or ():
            if type(part) not in _ATOMS and id(part) not in seen:
                seen.add(id(part))
                pending.append(part)
    return proxies


@lru_cache(maxsize=256)
def _describe(kind: Any) -> tuple[_Opener, bool]:
    """How to open a value of this type, and whether the type has a `cached_property`.

    A `cached_property` adds a value, perhaps a mutable one, even to a frozen object.
    """
    if kind in _ATOMS or issubclass(kind, Enum):
        return lambda _: (), False
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return _opener(kind), any(isinstance(member, cached_property) for member in members)


def _opener(kind: Any) -> _Opener:
    if issubclass(kind, tuple | frozenset):
        return lambda value: None if kind.__dictoffset__ else value
    if kind is MappingProxyType:
        return lambda value: [*value, *value.values()]
    if issubclass(kind, BaseModel) and kind.model_config.get("frozen"):
        return _open_model
    params = getattr(kind, "__dataclass_params__", None)
    if not params or not params.frozen:
        return lambda _: None
    names = [field.name for field in dataclasses.fields(kind)]
    slots = [name for name in names if isinstance(getattr(kind, name, None), MemberDescriptorType)]

    def open_slots(value: Any) -> list[Any]:
        return [getattr(value, name, None) for name in slots]

    if not kind.__dictoffset__:
        is_always_set = all(field.init for field in dataclasses.fields(kind))
        return attrgetter(*slots) if is_always_set and len(slots) > 1 else open_slots
    if not slots:
        # An instance can have attributes that are not fields.
        return lambda value: vars(value).values()
    return lambda value: [*vars(value).values(), *open_slots(value)]


def _open_model(model: BaseModel) -> Collection[Any] | None:
    has_hidden = model.__pydantic_private__ or model.__pydantic_extra__
    return None if has_hidden else model.__dict__.values()
