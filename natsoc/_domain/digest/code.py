"""One digest of some functions, and of all that they reach in the application.

Each function, class and module of the application gets a *label*, which stands for it wherever it
is held, and a *definition*. The digest is of all the definitions. A library's code counts by name.

- A function is its instructions, defaults and closure, and the globals that it loads.
- A module is those of its attributes that any of the code names.
- A class is the same, with its bases, its fields, and the methods that Python or a library calls.

A method that is named may name further ones, so the code is read until no new name turns up.

Too much in the digest costs a replay, and too little gives a wrong state, so what is in doubt is
included. What differs between two processes is left out, or they would share nothing.
"""

import dataclasses
import sys
import types
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from heapq import heappop, heappush
from numbers import Number
from types import FunctionType, ModuleType
from typing import Any

from pydantic import BaseModel, TypeAdapter

from natsoc._domain.digest.application import Application
from natsoc._domain.digest.bytecode import read_bytecode
from natsoc._domain.digest.objects import as_first_seen, cells_of, content_of
from natsoc._domain.digest.schemas import describe_schema
from natsoc._domain.digest.usage import Usage
from natsoc._domain.digest.values import ValueDescriber, hash_texts

_NOT_BEHAVIOUR = frozenset(
    {"__file__", "__path__", "__name__", "__package__", "__module__", "__spec__", "__loader__"}
    | {"__doc__", "__firstlineno__", "__builtins__", "__annotate__", "__annotate_func__"}
)
_READ_BY_OTHERS = ("__match_args__", "__event_revision__", "_fields")
"""Attributes of a class that have an effect although the application does not name them."""
_PLAIN_BASES = {"builtins", "abc", "typing", "collections", "enum", "pydantic", "natsoc"}
"""Packages whose classes call no method of a subclass by a computed name."""
_LAZY_IMPORT = getattr(types, "LazyImportType", None)
_ABSENT = object()


def digest_code(
    functions: Iterable[Callable[..., Any]], events: Mapping[str, Any], state: Any
) -> str:
    """The digest of `functions`, the `events` and the type `state`.

    `events` has the class for each stored name, or `None` for a name that is ignored.
    """
    roots = list(functions)
    application = Application([*roots, *events.values(), state])
    schema = TypeAdapter(state).core_schema
    usage = Usage()
    while True:
        known = usage.copy()
        reader = _CodeReading(application, usage)
        texts = [
            f"{sys.implementation.name} {sys.version_info[:2]}",
            reader.values.describe_all(roots),
            reader.values.describe_table(events),
            describe_schema(schema, reader.values.describe),
            *reader.definitions(),
        ]
        if usage == known:
            return hash_texts(texts)[:16]


class _CodeReading:
    """One reading of the code, which adds to `usage` as it goes."""

    def __init__(self, application: Application, usage: Usage) -> None:
        self.values = ValueDescriber(application, usage, self._label)
        self._application = application
        self._usage = usage
        self._labels: dict[int, tuple[object, str]] = {}
        self._namesakes: Counter[str] = Counter()
        self._undefined: list[tuple[str, Any]] = []
        """The labels that have no definition yet. It is a heap, so that their order is fixed."""

    def definitions(self) -> Iterator[str]:
        while self._undefined:
            label, value = heappop(self._undefined)
            yield label
            if isinstance(value, FunctionType):
                yield hash_texts(self._define_function(value))
            elif isinstance(value, ModuleType):
                yield hash_texts(self._define_module(vars(value)))
            else:
                yield hash_texts(self._define_class(value))

    def _label(self, value: Any) -> str:
        """A label has no module name, which a script lacks. A number tells namesakes apart."""
        if id(value) not in self._labels:
            name = self._name(value)
            label = f"{name} {self._namesakes[name]}"
            self._namesakes[name] += 1
            self._labels[id(value)] = value, label
            heappush(self._undefined, (label, value))
        return self._labels[id(value)][1]

    def _name(self, value: Any) -> str:
        if isinstance(value, ModuleType):
            return "module" if self._application.has_module(value.__name__) else value.__name__
        is_own = self._application.defines(value)
        if isinstance(value, type):
            return value.__name__ if is_own else f"{value.__module__}.{value.__qualname__}"
        if is_own:
            return hash_texts(read_bytecode(value.__code__).steps)
        return f"{value.__globals__.get('__name__')}.{value.__code__.co_qualname}"

    def _define_function(self, function: FunctionType) -> Iterator[str]:
        if not self._application.defines(function):
            yield self.values.describe_held(function)
            return
        code = read_bytecode(function.__code__)
        namespace = function.__globals__
        self._usage.update(code.usage)
        for name in sorted(code.imports):
            yield self.values.describe(self._application.import_module(name, namespace))
        yield self.values.describe_all(function.__defaults__ or ())
        yield self.values.describe_table(function.__kwdefaults__ or {})
        yield self.values.describe(vars(function).get("__wrapped__"))
        for name, cell in cells_of(function).items():
            yield from self._describe_variables(cell, {name: content_of(cell)}, [name])
        yield from self._describe_variables(namespace, namespace, code.globals)
        yield from self._describe_attributes(function, vars(function))
        if "__name__" in self._usage.uses:
            yield function.__name__
        if not code.usage.uses.keys().isdisjoint({"globals", "modules", "eval"}):
            yield from self._define_module(namespace)

    def _define_module(self, namespace: dict[str, Any]) -> Iterator[str]:
        if not self._application.has_module(str(namespace.get("__name__"))):
            return
        # A computed name counts as reaching only constants, code and numbers. A module's other
        # variables hold the state of a running program.
        attributes = {
            name: value
            for name, value in namespace.copy().items()
            if name in self._usage.uses or name.isupper() or _is_code_or_number(value)
        }
        yield from self._describe_attributes(namespace, attributes)
        yield self.values.describe(namespace.get("__getattr__"))

    def _define_class(self, cls: type) -> Iterator[str]:
        if not self._application.defines(cls):
            return
        yield self.values.describe_all([type(cls), *cls.__bases__])
        yield self.values.describe_all(getattr(cls, name, None) for name in _READ_BY_OTHERS)
        yield self.values.describe_all(_fields(cls))
        yield describe_schema(_schema(cls), self.values.describe)
        for name, method in self._hooks(cls):
            yield f"{name} = {self.values.describe(method)}"
        yield from self._describe_attributes(cls, vars(cls))
        if "__subclasses__" in self._usage.uses:
            yield from sorted(map(self.values.describe, type.__subclasses__(cls)))

    def _hooks(self, cls: type) -> Iterator[tuple[str, object]]:
        """The methods that others call: dunders, and overrides such as `upcast`.

        An unknown library's base class may call any, as one that dispatches to `on_<event>` does.
        """
        own = [base for base in cls.__mro__ if self._application.defines(base)]
        others = [base for base in cls.__mro__ if base not in own]
        inherited = {name for base in others for name in vars(base)}
        packages = {base.__module__.partition(".")[0] for base in others}
        calls_any = not packages <= _PLAIN_BASES
        for base in own:
            for name, value in sorted(vars(base).items()):
                is_hook = calls_any or name in inherited or name.startswith("__")
                is_method = callable(value) or hasattr(type(value), "__get__")
                if not is_hook or not is_method or name in _NOT_BEHAVIOUR:
                    continue
                # attrs writes a number into its `__hash__` that differs in each process.
                if name == "__hash__" and "__attrs_attrs__" in vars(base):
                    continue
                if self._application.is_within(value):
                    yield name, value

    def _describe_variables(
        self, holder: object, variables: Mapping[str, Any], names: Iterable[str]
    ) -> Iterator[str]:
        for name, value in self._read(holder, variables, names).items():
            yield f"{name} = {self.values.describe_variable(name, value)}"

    def _describe_attributes(self, holder: object, attributes: Mapping[str, Any]) -> Iterator[str]:
        names = {*attributes, *self._usage.assigned}
        return self.values.describe_named(self._read(holder, attributes, names))

    def _read(
        self, holder: object, variables: Mapping[str, Any], names: Iterable[str]
    ) -> dict[str, Any]:
        """The values of these variables. One that the code assigns keeps its first value."""
        first: dict[str, Any] = as_first_seen(holder, "variables", {})
        found = {}
        for name in sorted(set(names) - _NOT_BEHAVIOUR):
            value = variables.get(name, _ABSENT)
            if type(value) is _LAZY_IMPORT and name in self._usage.uses:
                value = value.resolve()
            if name in self._usage.assigned and not callable(value):
                value = first.setdefault(name, value)
            if value is not _ABSENT:
                found[name] = value
        return found


def _is_code_or_number(value: object) -> bool:
    return callable(value) or issubclass(type(value), Number)


def _schema(cls: type) -> object:
    """The class's pydantic schema; `None` if it has none, as when a field's type is undefined."""
    if issubclass(cls, BaseModel) and not cls.__pydantic_complete__:
        cls.model_rebuild(raise_errors=False)
    schema = vars(cls).get("__pydantic_core_schema__")
    return schema if type(schema) is dict else None


def _fields(cls: type) -> Iterator[object]:
    """What a class declares that neither its schema nor its `__init__` shows."""
    if issubclass(cls, Enum):
        yield from cls.__members__.items()
    elif issubclass(cls, BaseModel):
        for name, private in cls.__private_attributes__.items():
            yield name, private.default, private.default_factory
        for name, info in cls.model_fields.items():
            for mark in info.metadata:
                if type(mark).__module__.startswith("natsoc."):  # as `Personal` is
                    yield name, repr(mark)
    elif dataclasses.is_dataclass(cls):
        for field in dataclasses.fields(cls):
            yield field.name, field.default, field.default_factory, field.metadata
