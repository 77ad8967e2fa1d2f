"""Finding defaults that would give an old event another value at each read.

If a field with a `default_factory` such as `uuid4` is added to an event class, the stored events
lack it, and each read would make up a new value. Such a read is refused.
"""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import BaseModel
from pydantic_core import from_json

from natsoc._domain.schema import alias_paths, nodes
from natsoc._domain.values.parts import models_in

_CONSTANT = (None, list, dict, set, frozenset, tuple, str, int)
_SOURCES = frozenset(
    {"now", "utcnow", "today", "random", "getrandbits", "urandom", "getpid", "gethostname"}
)
"""Built-in functions that can give the same answer twice in a row, and another one later."""


@dataclass(slots=True, kw_only=True, eq=False)
class FactoryDefault:
    """A field, at any depth of an event, whose default comes from a `default_factory`."""

    field: str
    factory: Callable[..., Any]
    takes_data: bool
    model: type[BaseModel] | None
    """The model that has the field. `None` if a dataclass or a `TypedDict` has it."""
    is_nested: bool
    member: str
    """The name that the field is written under in JSON."""
    keys: frozenset[str]
    """Every name that the field is read from."""
    siblings: frozenset[str]
    """The names in JSON of all the fields of its class."""
    is_known_to_vary: bool = False

    def filled_in(self, event: BaseModel, data: bytes) -> dict[str, Any] | None:
        """`None` unless the read used this default. If it did, the values of the fields beside it.

        Those are known only for a model, and otherwise the result is empty.
        """
        if self.model is None:
            return {} if self._is_missing(event, data) else None
        holders = models_in(event) if self.is_nested else [event]
        for holder in holders:
            if type(holder) is self.model and self.field not in holder.model_fields_set:
                return vars(holder)
        return None

    def varies(self, others: dict[str, Any]) -> bool:
        """Whether the factory gives different values.

        This calls the factory, so ask only once a read has had to call it anyway.
        """
        if not self.is_known_to_vary:
            make = partial(self.factory, others) if self.takes_data else self.factory
            try:
                self.is_known_to_vary = bool(make() != make()) or _asks_a_source(make)
            except Exception:
                # A factory that takes the other fields may have failed only because they are
                # unknown.
                return not self.takes_data
        return self.is_known_to_vary

    def _is_missing(self, event: BaseModel, data: bytes) -> bool:
        """Only a model remembers what it was given, so compare the stored JSON with the whole."""
        try:
            whole = event.__pydantic_serializer__.to_json(
                event, by_alias=True, round_trip=True, warnings=False
            )
        except ValueError:  # An event that cannot be written can still be read.
            return False
        return whole != data and self._is_missing_in(from_json(data), from_json(whole))

    def _is_missing_in(self, stored: Any, whole: Any) -> bool:
        if isinstance(stored, list) and isinstance(whole, list):
            return any(map(self._is_missing_in, stored, whole))
        if not (isinstance(stored, dict) and isinstance(whole, dict)):
            return False
        is_its_class = self.member in whole and self.siblings.issuperset(whole)
        if is_its_class and self.keys.isdisjoint(stored):
            return True
        renamed = [part for name, part in stored.items() if name not in whole]
        for name, part in whole.items():
            candidates = [stored[name]] if name in stored else renamed
            if any(self._is_missing_in(candidate, part) for candidate in candidates):
                return True
        return False


def _asks_a_source(make: Callable[[], object]) -> bool:
    """Whether a factory reads a clock, a random source or a context variable.

    Calling it twice is not enough to tell: `date.today` gives one answer all day.
    """
    called: list[object] = [make]
    while isinstance(called[0], partial):  # A profiler sees only the calls that Python code makes.
        called[0] = called[0].func

    def note(_: object, kind: str, function: object) -> None:
        if kind == "c_call":
            called.append(function)

    def watch() -> None:
        sys.setprofile(note)
        try:
            make()
        finally:
            sys.setprofile(None)

    # A thread of its own leaves the application's profiler in place.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(copy_context().run, watch).result()
    return any(map(_is_source, called))


def _is_source(function: object) -> bool:
    if isinstance(getattr(function, "__self__", None), ContextVar):
        return True
    if not isinstance(function, type(len)):
        return False
    return function.__name__ in _SOURCES or function.__module__ == "time"


def factory_defaults(cls: type[BaseModel]) -> Iterator[FactoryDefault]:
    """The fields, at any depth, whose `default_factory` may not always give the same value."""
    schema = cls.__pydantic_core_schema__
    may_hold_itself = any(node["type"] == "definition-ref" for node in nodes(schema))
    for node in nodes(schema):
        if node["type"] not in ("model", "dataclass", "typed-dict") or node.get("root_model"):
            continue
        model = node["cls"] if node["type"] == "model" else None
        fields: Any = next((each["fields"] for each in nodes(node) if _has_fields(each)), {})
        if isinstance(fields, list):
            fields = {field["name"]: field for field in fields}
        members = {name: field.get("serialization_alias", name) for name, field in fields.items()}
        for name, field in fields.items():
            default = field["schema"]
            factory = default.get("default_factory")
            if factory in _CONSTANT:
                continue
            yield FactoryDefault(
                field=name,
                factory=factory,
                takes_data=bool(default.get("default_factory_takes_data")),
                model=model,
                is_nested=model is not cls or may_hold_itself,
                member=members[name],
                keys=frozenset([name, *(path[0] for path in alias_paths(field))]),
                siblings=frozenset(members.values()),
            )


def _has_fields(node: Any) -> bool:
    return node["type"] in ("model-fields", "dataclass-args", "typed-dict")
