"""Keeping cached states out of reach of code that mutates them."""

import dataclasses
from collections.abc import Callable, Collection, Iterable
from copy import deepcopy
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import cached_property, lru_cache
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


class Isolated(Generic[S]):
    """A state that callers' code gets only by `lend`: itself if it is immutable, else a copy."""

    __slots__ = ("_frozen", "_proxies", "value")

    def __init__(self, value: S) -> None:
        self.value = value
        self._frozen = True
        self._proxies: list[MappingProxyType[Any, Any]] = []
        kind: Any = type(value)
        if (fields := _only_fields(kind)) and _ATOMS.issuperset(map(type, fields(value))):
            return  # the most usual kind of state
        pending: list[Any] = [value]
        seen = set()
        while pending:
            kind = type(each := pending.pop())
            parts = _parts(each)
            self._frozen &= parts is not None and not _caches_values(kind)
            if kind is MappingProxyType:
                self._proxies.append(each)
            for part in parts if parts and not _ATOMS.issuperset(map(type, parts)) else ():
                if type(part) not in _ATOMS and id(part) not in seen:
                    seen.add(id(part))
                    pending.append(part)

    def lend(self) -> S:
        if self._frozen:
            return self.value
        copies: dict[int, Any] = {}
        try:
            for proxy in reversed(self._proxies):  # which `deepcopy` cannot copy by itself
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

    def __init__(self, value: S) -> None:
        self.value, self._frozen = value, True


def _parts(value: Any) -> Collection[Any] | None:
    """What an immutable value holds; `None` for any other."""
    kind: Any = type(value)
    if (slots := _frozen_dataclass_slots(kind)) is not None:
        parts = list(getattr(value, "__dict__", {}).values())  # which need not all be fields
        for name in slots:
            parts.append(getattr(value, name, None))
        return parts
    if kind in _ATOMS or isinstance(value, Enum):
        return ()
    if isinstance(value, tuple | frozenset) and not hasattr(value, "__dict__"):
        return value
    if isinstance(value, BaseModel) and value.model_config.get("frozen"):
        hidden = value.__pydantic_private__ or value.__pydantic_extra__
        return None if hidden else value.__dict__.values()
    return [*value, *value.values()] if kind is MappingProxyType else None


@lru_cache(maxsize=256)
def _frozen_dataclass_slots(kind: Any) -> list[str] | None:
    params = getattr(kind, "__dataclass_params__", None)
    if not params or not params.frozen or issubclass(kind, Enum | tuple | frozenset):
        return None
    names = [field.name for field in dataclasses.fields(kind)]
    return [name for name in names if isinstance(getattr(kind, name, None), MemberDescriptorType)]


@lru_cache(maxsize=256)
def _only_fields(kind: Any) -> Callable[[Any], Iterable[Any]] | None:
    """For a frozen dataclass that has either slots or a `__dict__`: a quick way to all it holds."""
    if (slots := _frozen_dataclass_slots(kind)) is None or _caches_values(kind):
        return None
    if kind.__dictoffset__:
        return None if slots else lambda value: vars(value).values()
    return lambda value: [getattr(value, name, None) for name in slots]


@lru_cache(maxsize=256)
def _caches_values(kind: Any) -> bool:
    """A `cached_property` adds a value, perhaps a mutable one, even to a frozen object."""
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return not issubclass(kind, Enum) and any(isinstance(m, cached_property) for m in members)
