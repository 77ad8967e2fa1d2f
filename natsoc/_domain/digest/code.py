"""Describing some functions, and all that they reach in the application, as one digest.

The *application* is the top-level packages of those functions and of the events. Anything from
outside it counts by its name alone.

Each value gets a *description*: text that is the same in every process that has the same code. That
of a function has its instructions, defaults and closure. The globals that it loads, and the
attributes of classes and modules, get *definitions* of their own, so that circles end. An attribute
counts if any of the code has its name in it. The digest is of all the definitions.

An error either way is possible. Too much in the digest only costs a replay; too little gives a
wrong state. So when in doubt, a thing is included.
"""

import dataclasses
import re
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date, time, timedelta, tzinfo
from enum import Enum
from functools import cached_property, partial, partialmethod, singledispatchmethod
from hashlib import sha256
from importlib import import_module
from importlib.util import resolve_name
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from numbers import Number
from operator import attrgetter, itemgetter, methodcaller
from types import (
    BuiltinFunctionType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, get_args, get_origin
from uuid import UUID

from pydantic import BaseModel, TypeAdapter

from natsoc._domain.digest.bytecode import read_bytecode

_NEVER_THE_APPLICATION = (sys.stdlib_module_names - {"__main__"}) | {"natsoc", "pydantic"}
_PLAIN = (
    *(type(None), Number, str, bytes, range, UUID, date, time, timedelta, tzinfo),
    *(IPv4Address, IPv4Network, IPv6Address, IPv6Network, attrgetter, itemgetter, methodcaller),
)
_WRAPPED = {
    partial: ("func", "args", "keywords"),
    partialmethod: ("func", "args", "keywords"),
    MethodType: ("__func__", "__self__"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget", "fset"),
    cached_property: ("func",),
    singledispatchmethod: ("dispatcher",),
    re.Pattern: ("pattern", "flags"),
}
_ALWAYS_NAMED = {"upcast", "model_post_init", "_missing_", "__match_args__"}
_FINDS_NAMES = {"getattr", "vars", "globals", "__dict__", "methodcaller", "getmembers"}
"""Code with one of these can reach a function or a number by a name that it puts together."""
_PLACES = {"__file__", "__path__", "__name__", "__module__", "__doc__", "__spec__", "__loader__"}
_NO_VALUES = {"__dict__", "__weakref__", "__pydantic_fields_set__"}
_NOT_BEHAVIOUR = {"metadata", "ref", "schema_ref"}
"""Parts of a pydantic schema with descriptions and addresses."""

_first_seen: dict[tuple[int, str], tuple[object, Any]] = {}
"""The mutable values as this process first read them, since a fold may fill a cache or count. Each
is with its holder, whose id is in the key."""


def digest_code(
    functions: Iterable[Callable[..., Any]], events: Mapping[str, Any], state: Any
) -> str:
    """`events` has the class for each stored name, or `None` if that is ignored."""
    roots = [*functions]
    packages = {name for root in [*roots, *events.values(), state] for name in _packages_of(root)}
    schema = TypeAdapter(state).core_schema
    names = _ALWAYS_NAMED
    while True:  # An attribute that is named may be a method, which names further ones.
        reader = _Reader(packages - _NEVER_THE_APPLICATION, names)
        reader.define("Python", repr((sys.implementation.name, sys.version_info[:2])))
        reader.define("functions", reader.describe_all(roots))
        reader.define("events", reader.describe_pairs(sorted(events.items())))
        reader.define("state", reader.describe_schema(schema))
        digest = reader.finish()
        if reader.names_found == names:
            return digest[:16]
        names = reader.names_found


class _Reader:
    def __init__(self, packages: set[str], names: set[str]) -> None:
        """Of the attributes, it follows those with these `names`."""
        self.names_found = set(names)
        self._packages = packages
        self._names = names
        self._finds_names = not names.isdisjoint(_FINDS_NAMES)
        self._definitions: set[str] = set()
        self._described: dict[int, tuple[object, str]] = {}
        self._waiting: deque[Callable[[], None]] = deque()

    def define(self, name: str, description: str) -> None:
        self._definitions.add(f"{name} = {description}")

    def finish(self) -> str:
        while self._waiting:
            self._waiting.popleft()()
        return _hash(*sorted(self._definitions))

    def _define_later(self, name: str, value: object) -> None:
        self._waiting.append(lambda: self.define(name, self.describe(value)))

    def _define_named(self, holder: str, attributes: Mapping[str, Any]) -> None:
        for name, value in self._named(attributes):
            self._define_later(f"{holder}.{name}", value)

    def _named(self, attributes: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        for name, value in list(attributes.items()):
            may_be_found = self._finds_names and not name.startswith("__")
            is_found = may_be_found and (isinstance(value, Number) or self._is_own_routine(value))
            if is_found or (name in self._names and name not in _PLACES):
                yield name, value

    def _is_own(self, module: object) -> bool:
        return str(module).partition(".")[0] in self._packages

    def _is_own_routine(self, value: object) -> bool:
        is_routine = isinstance(value, (FunctionType, *_WRAPPED))
        return is_routine and any(map(self._is_own, _packages_of(value)))

    # Descriptions

    def describe(self, value: Any) -> str:
        if type(value) in (str, bytes, float, bool, type(None)):
            return repr(value)
        if id(value) not in self._described:
            self._described[id(value)] = value, "itself"
            self._described[id(value)] = value, _hash(*self._parts_of(value))
        return self._described[id(value)][1]

    def describe_all(self, values: Iterable[object]) -> str:
        return _hash(*map(self.describe, values))

    def describe_pairs(self, pairs: Iterable[tuple[object, object]]) -> str:
        return _hash(*sorted(map(self.describe_all, pairs)))

    def describe_schema(self, schema: object) -> str:
        """pydantic's own account of a type: its fields, defaults, rules and validators."""
        if isinstance(schema, list | tuple):
            return _hash(*map(self.describe_schema, schema))
        if not isinstance(schema, dict):
            return self.describe(schema)
        is_node = isinstance(schema.get("type"), str)
        parts: list[str] = []
        for name, part in schema.items():
            if is_node and name == "definitions":
                parts += map(self.describe_schema, part)
            elif is_node and name == "schema_ref":
                parts.append(re.sub(r"[\w.<>]*\.|:\d+", "", part))
            elif not is_node or name not in _NOT_BEHAVIOUR:
                parts.append(_hash(self.describe(name), self.describe_schema(part)))
        return _hash(*sorted(parts))

    def _parts_of(self, value: Any) -> Iterator[str]:
        kind = type(value)
        if kind is FunctionType:
            yield from self._parts_of_function(value)
        elif get_origin(value) is not None:
            yield self.describe_all([get_origin(value), *get_args(value)])
        elif issubclass(kind, type):
            yield self._name_class(value)
        elif issubclass(kind, ModuleType):
            yield self._name_module(value)
        elif kind is BuiltinFunctionType:
            yield value.__qualname__
            yield self.describe(value.__self__)
        else:
            yield self.describe(kind)
            yield from self._contents_of(value)
            yield from self._attributes_of(value)

    def _parts_of_function(self, function: FunctionType) -> Iterator[str]:
        attributes = vars(function)
        yield self.describe(attributes.get("__wrapped__"))
        yield self.describe_pairs(attributes.get("registry", {}).items())  # of singledispatch
        namespace = function.__globals__
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if not self._is_own(namespace.get("__name__")):
            yield f"{namespace.get('__name__')}.{function.__code__.co_qualname}"
            # A library's decorator may have no `__wrapped__`.
            yield self.describe_all(filter(self._is_own_routine, map(_content_of, cells.values())))
            return

        code = read_bytecode(function.__code__)
        self.names_found |= code.names
        name = _hash(*map(self.describe_all, code.steps))
        yield name
        yield self.describe_all(function.__defaults__ or ())
        yield self.describe_pairs((function.__kwdefaults__ or {}).items())
        for variable, cell in cells.items():
            read = partial(_content_of, cell)
            yield self.describe(_first(cell, "", read) if variable in code.assigned else read())
        for variable in sorted(code.globals - _PLACES):
            read = partial(namespace.get, variable)
            value = _first(namespace, variable, read) if variable in code.assigned else read()
            self._define_later(f"{name} {variable}", value)
        for module in sorted(code.imports):
            self._define_later(f"{name} {module}", self._import(module, namespace))
        self._define_named(name, attributes)
        if "globals" in code.globals:
            self._define_named(name, namespace)

    def _import(self, module: str, namespace: Mapping[str, Any]) -> ModuleType | None:
        """For an `import` inside a function."""
        with suppress(ImportError):
            name = resolve_name(module, namespace.get("__package__"))
            return import_module(name) if self._is_own(name) else None
        return None

    def _name_module(self, module: ModuleType) -> str:
        if not self._is_own(module.__name__):
            return module.__name__
        name = module.__name__.rpartition(".")[2]
        self._define_named(name, vars(module))
        return name

    def _name_class(self, cls: type) -> str:
        if not self._is_own(cls.__module__):
            return f"{cls.__module__}.{cls.__qualname__}"
        self._waiting.append(partial(self._define_class, cls))
        return cls.__name__

    def _define_class(self, cls: Any) -> None:
        name = cls.__name__
        attributes = dict(vars(cls))
        self.define(f"{name} bases", self.describe_all(cls.__bases__))
        for attribute, value in vars(cls).items():
            # Python calls these by itself.
            if attribute.startswith("__") and isinstance(value, (FunctionType, *_WRAPPED)):
                self._define_later(f"{name}.{attribute}", attributes.pop(attribute))
        if issubclass(cls, BaseModel):
            cls.model_rebuild(raise_errors=False)
            self.define(f"{name} schema", self.describe_schema(cls.__pydantic_core_schema__))
            self._define_later(f"{name} revision", getattr(cls, "__event_revision__", None))
            for attribute, private in cls.__private_attributes__.items():
                self._define_later(
                    f"{name}.{attribute}", (private.default, private.default_factory)
                )
        elif issubclass(cls, Enum):
            members = [(member.name, member.value) for member in cls.__members__.values()]
            self._define_later(f"{name} members", tuple(members))
        elif dataclasses.is_dataclass(cls):
            fields = [(f.name, f.default, f.default_factory) for f in dataclasses.fields(cls)]
            self._define_later(f"{name} fields", tuple(fields))
        elif issubclass(cls, tuple) and hasattr(cls, "_fields"):
            self._define_later(f"{name} fields", (cls._fields, cls._field_defaults))
        self._define_named(name, attributes)

    def _contents_of(self, value: Any) -> Iterator[str]:
        kind = type(value)
        if issubclass(kind, Enum):
            yield f"{value.name} {self.describe(value.value)}"
        elif issubclass(kind, int):
            yield hex(value)
        elif issubclass(kind, _PLAIN):
            yield re.sub(r" at 0x\w+", "", repr(value))
        elif issubclass(kind, tuple):
            yield self.describe_all(value)
        elif issubclass(kind, list | deque | bytearray):
            yield self.describe_all(_first(value, "items", partial(list, value)))
        elif issubclass(kind, set | frozenset):
            yield from sorted(map(self.describe, _first(value, "items", partial(list, value))))
        elif issubclass(kind, dict | MappingProxyType):
            yield self.describe_pairs(_first(value, "items", lambda: list(value.items())))
            yield self.describe(value.default_factory if isinstance(value, defaultdict) else None)
        for wrapper, names in _WRAPPED.items():
            if issubclass(kind, wrapper):
                yield self.describe_all(getattr(value, name) for name in names)

    def _attributes_of(self, value: Any) -> Iterator[str]:
        kind = type(value)
        if issubclass(kind, Enum):
            self._define_named(f"{kind.__name__}.{value.name}", vars(value))
            return
        if wrapped := _own_attributes(value).get("__wrapped__"):  # as of `functools.cache`
            yield self.describe(wrapped)
        is_record = issubclass(kind, BaseModel | SimpleNamespace) or dataclasses.is_dataclass(kind)
        if not is_record and not self._is_own(kind.__module__):
            return
        attributes = _first(value, "attributes", partial(_own_attributes, value))
        yield self.describe_pairs(attributes.items() if is_record else self._named(attributes))


def _first(holder: object, name: str, read: Callable[[], Any]) -> Any:
    if (id(holder), name) not in _first_seen:
        _first_seen[id(holder), name] = holder, read()
    return _first_seen[id(holder), name][1]


def _content_of(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # It is not yet assigned.
        return None


def _own_attributes(value: object) -> dict[str, Any]:
    """Without calling any of its code."""
    attributes = {}
    for base in type(value).__mro__:
        for name, member in vars(base).items():
            if isinstance(member, MemberDescriptorType) and name not in _NO_VALUES:
                with suppress(AttributeError):
                    attributes[name] = member.__get__(value)
    with suppress(AttributeError):
        attributes |= object.__getattribute__(value, "__dict__")
    return attributes


def _packages_of(value: Any) -> Iterator[str]:
    """Of a function or a class, and of those that it wraps."""
    if isinstance(value, FunctionType):
        parts = [vars(value).get("__wrapped__"), *vars(value).get("registry", {}).values()]
        if not any(parts):
            yield str(value.__globals__.get("__name__")).partition(".")[0]
    elif isinstance(value, tuple(_WRAPPED)):
        names = next(names for kind, names in _WRAPPED.items() if isinstance(value, kind))
        parts = [getattr(value, name) for name in names]
    elif isinstance(value, tuple | dict):
        parts = list(filter(callable, value.values() if isinstance(value, dict) else value))
    elif get_origin(value) is not None:
        parts = [get_origin(value), *get_args(value)]
    else:
        yield (value if isinstance(value, type) else type(value)).__module__.partition(".")[0]
        parts = [_own_attributes(value).get("__wrapped__")]
    for part in parts:
        if part is not None:
            yield from _packages_of(part)


def _hash(*parts: str) -> str:
    return sha256("\n".join(parts).encode(errors="surrogatepass")).hexdigest()
