"""Describing a value as text that is the same in every process that has the same code."""

import os
import re
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import is_dataclass
from datetime import tzinfo
from enum import Enum
from hashlib import sha256
from operator import attrgetter, itemgetter, methodcaller
from pathlib import PurePath
from types import (
    FunctionType,
    MappingProxyType,
    MethodDescriptorType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

from pydantic import BaseModel, TypeAdapter

from natsoc._domain.digest.application import Application
from natsoc._domain.digest.objects import as_first_seen, attributes_of, find, held_by, parts_of
from natsoc._domain.digest.schemas import describe_schema
from natsoc._domain.digest.usage import LOOKUP, Usage

_HAS_A_TELLING_REPR = tzinfo | MethodDescriptorType | WrapperDescriptorType
_ADDRESS = re.compile(r" at 0x\w+")


def hash_texts(texts: Iterable[str]) -> str:
    return sha256("\n".join(texts).encode(errors="surrogatepass")).hexdigest()


class ValueDescriber:
    """Describes values. A function, a class or a module is described by what `label` gives."""

    def __init__(self, application: Application, usage: Usage, label: Callable[[Any], str]) -> None:
        self._application = application
        self._usage = usage
        self._label = label
        self._described: dict[int, tuple[object, str]] = {}
        """Descriptions by `id`. Each keeps its value alive, so that the id is not reused."""
        self._depth = 0

    def describe(self, value: Any) -> str:
        kind = type(value)
        if kind is str:
            self._usage.add_text(value)
        if value is None or kind in (str, bytes, float, bool):
            return repr(value)
        if kind is int:
            return hex(value)  # `repr` refuses a long one.
        if issubclass(kind, FunctionType | type | ModuleType):
            return self._label(value)
        if id(value) not in self._described:
            self._depth += 1
            # A value that holds itself finds this placeholder.
            self._described[id(value)] = value, f"the enclosing value {self._depth}"
            self._described[id(value)] = value, hash_texts(self._describe_object(value))
            self._depth -= 1
        return self._described[id(value)][1]

    def describe_all(self, values: Iterable[object]) -> str:
        return hash_texts(map(self.describe, values))

    def describe_table(self, table: Mapping[Any, Any]) -> str:
        """Describe a mapping without its order, which may follow that of a set or of imports."""
        by_key = [(self.describe(key), value) for key, value in list(table.items())]
        by_key.sort(key=itemgetter(0))
        return hash_texts(sorted(f"{key}: {self.describe(value)}" for key, value in by_key))

    def describe_variable(self, name: str, value: Any) -> str:
        """As much of the value as the code can see through this name."""
        uses = self._usage.of(name)
        if type(value) is dict and uses <= {LOOKUP, "get"}:
            return self.describe_table(value)
        # Only the attributes in use count: the rest of a settings object differs from host to host.
        if _is_record(value):
            attributes = _first_attributes(value)
            if uses <= attributes.keys():
                used = {use: attributes[use] for use in uses}
                return hash_texts([self.describe(type(value)), *self.describe_named(used)])
        return self.describe(value)

    def describe_named(self, attributes: Mapping[str, Any]) -> Iterator[str]:
        """The attributes that the code may read."""
        for name in sorted(attributes):
            value = attributes[name]
            if name in self._usage.uses or self._may_be_computed(name, value):
                yield f"{name} = {self.describe_variable(name, value)}"

    def describe_held(self, wrapper: object) -> str:
        """Describe the application's code and values inside a library's function or callable."""
        held = [each for each in held_by(wrapper) if self._application.is_within(each)]
        texts = []
        # Taking them as first seen leaves out what the wrapper has cached since.
        for each in as_first_seen(wrapper, "held", held):
            is_table = type(each) in (dict, MappingProxyType)
            texts.append(self.describe_table(each) if is_table else self.describe(each))
        self._include_functions(held)
        return hash_texts(texts)

    def _may_be_computed(self, name: str, value: object) -> bool:
        is_reserved = name.startswith("_") and name.endswith("_")
        # Which submodules a package has depends on what the process has imported.
        is_module = issubclass(type(value), ModuleType)
        return self._usage.computes_names and not is_reserved and not is_module

    def _describe_object(self, value: Any) -> Iterator[str]:
        kind = type(value)
        is_own = self._application.defines(value)
        parts = parts_of(value)
        yield self.describe(kind)
        yield self.describe_all(parts)
        if issubclass(kind, Enum):
            yield self.describe_all([value._name_, value._value_])
        elif issubclass(kind, TypeAdapter):
            yield describe_schema(value.core_schema, self.describe)
        elif issubclass(kind, attrgetter | itemgetter | methodcaller):
            yield self.describe(value.__reduce__())
        else:
            contents = self._describe_contents(value)
            if contents is not None:
                yield contents
            elif not parts and not _is_record(value):
                yield self._describe_by_library(value)

        if _is_record(value):
            yield self.describe_table(_first_attributes(value))
        elif is_own:
            yield from self.describe_named(_first_attributes(value))
            yield self.describe(attributes_of(value).get("__wrapped__"))
        elif callable(value) and not parts:
            yield self.describe_held(value)

    def _describe_contents(self, value: Any) -> str | None:
        """Describe the items of a container. Returns `None` for any other value."""
        kind = type(value)
        is_library = not self._application.defines(value) and value is not os.environ
        if issubclass(kind, tuple | list | deque | UserList):
            return self.describe_all(self._first_items(value, value))
        if issubclass(kind, set | frozenset) or (is_library and issubclass(kind, Set)):
            return hash_texts(sorted(map(self.describe, self._first_items(value, value))))
        if issubclass(kind, dict | UserDict | ChainMap) or (
            is_library and issubclass(kind, Mapping)
        ):
            return self.describe_all(self._first_items(value, value.items()))
        return None

    def _first_items(self, container: object, items: Iterable[object]) -> list[object]:
        now = list(items)
        if issubclass(type(container), tuple | frozenset):
            return now
        first = as_first_seen(container, "items", now)
        if len(now) != len(first):
            self._include_functions(now)
        return first

    def _include_functions(self, held: list[object]) -> None:
        """Include every function in a registry, which a later import may have added to."""
        for function in find(held, self._is_own_function):
            self._label(function)

    def _is_own_function(self, value: object) -> bool:
        return type(value) is FunctionType and self._application.defines(value)

    def _describe_by_library(self, value: Any) -> str:
        """Describe a library's object by its `repr`, if it stands for a value.

        A class that defines equality does, such as `Decimal`. A logger does not.
        """
        base: Any = next(
            each for each in type(value).__mro__ if not self._application.defines(each)
        )
        has_values = base.__eq__ is not object.__eq__ or issubclass(base, _HAS_A_TELLING_REPR)
        is_place = value is os.environ or (issubclass(base, PurePath) and value.is_absolute())
        if is_place or not has_values:
            return ""
        return _ADDRESS.sub("", base.__repr__(value))


def _is_record(value: object) -> bool:
    """Whether all of a value's attributes count, as a library may copy, compare or dump them."""
    kind = type(value)
    return issubclass(kind, BaseModel | SimpleNamespace) or is_dataclass(kind)


def _first_attributes(value: object) -> dict[str, Any]:
    return as_first_seen(value, "attributes", attributes_of(value))
