"""Looking inside objects, as far as possible without running the application's code."""

import decimal
import re
import string
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial, partialmethod, singledispatchmethod
from types import (
    BuiltinMethodType,
    CellType,
    DynamicClassAttribute,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
)
from typing import Any, TypeVar, get_args, get_origin

from natsoc._cache import Cache

T = TypeVar("T")

_MADE_OF: dict[type, tuple[str, ...]] = {
    partial: ("func", "args", "keywords"),
    partialmethod: ("func", "args", "keywords"),
    MethodType: ("__func__", "__self__"),
    BuiltinMethodType: ("__name__", "__self__"),
    MethodWrapperType: ("__name__", "__self__"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    DynamicClassAttribute: ("fget",),
    cached_property: ("func",),
    singledispatchmethod: ("dispatcher",),
    defaultdict: ("default_factory",),
    re.Pattern: ("pattern", "flags"),
    string.Template: ("template",),
    decimal.Context: ("prec", "rounding", "Emin", "Emax", "clamp"),
}
_NOT_DATA = {"__dict__", "__weakref__", "__pydantic_fields_set__"}

_remembered: Cache[tuple[int, str], tuple[object, Any]] = Cache(10_000)
"""What `as_first_seen` has seen. Each entry keeps its holder alive, so that its id is not reused.
"""


def as_first_seen(holder: object, name: str, value: T) -> T:
    """The `value` of the first call with this holder and name.

    A fold may count or fill a cache, and that must not change the digest.
    """
    key = id(holder), name
    entry = _remembered.get(key, (holder, value))
    _remembered.keep(key, entry)
    first: T = entry[1]
    return first


def parts_of(value: Any) -> list[Any]:
    """What a wrapper, a generic type or another known object of Python's own is made of."""
    kind = type(value)
    if get_origin(value) not in (None, value):
        return [get_origin(value), *get_args(value)]
    if kind.__name__ == "TypeAliasType":
        return [value.__value__]
    for known, names in _MADE_OF.items():
        if issubclass(kind, known):
            return [getattr(value, name) for name in names]
    return []


def attributes_of(value: object) -> dict[str, Any]:
    """From its slots and its `__dict__`, without what a `cached_property` has left there."""
    attributes: dict[str, Any] = {}
    with suppress(AttributeError):
        attributes.update(object.__getattribute__(value, "__dict__"))
    for name, member in _members(type(value)):
        if type(member) is cached_property:
            attributes.pop(name, None)
        elif type(member) is MemberDescriptorType and name not in _NOT_DATA:
            with suppress(AttributeError):
                attributes[name] = member.__get__(value)
    return attributes


def _members(cls: type) -> Iterator[tuple[str, Any]]:
    for base in cls.__mro__[:-1]:
        yield from vars(base).items()


def cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def content_of(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # It is not yet assigned.
        return None


def held_by(value: Any) -> list[Any]:
    """Where a container, or a library's decorator or dispatcher, may keep functions."""
    kind = type(value)
    if issubclass(kind, dict):
        return list(dict.values(value))
    if kind is MappingProxyType:
        return list(value.values())
    if issubclass(kind, tuple | list | set | frozenset):
        return list(value)
    if kind is FunctionType:
        if "registry" in vars(value):  # of singledispatch, whose closure has a cache
            return [vars(value)["registry"]]
        return [vars(value).get("__wrapped__"), *map(content_of, cells_of(value).values())]
    if parts := parts_of(value):
        return parts
    if callable(value) and not issubclass(kind, type):
        return list(attributes_of(value).values())
    return []


def find(value: object, is_wanted: Callable[[Any], bool], depth: int = 5) -> Iterator[Any]:
    """Yield what `is_wanted` among the value and all that it holds, down to `depth`."""
    if is_wanted(value):
        yield value
    elif depth:
        for part in held_by(value):
            yield from find(part, is_wanted, depth - 1)
