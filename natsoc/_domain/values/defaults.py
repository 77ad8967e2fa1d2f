"""Defaults that would give an old event another value at each read."""

from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from datetime import date, time
from types import FunctionType
from typing import Any, NamedTuple

from pydantic import BaseModel

from natsoc._domain.schema import nodes

_CONSTANT = (None, list, dict, set, frozenset, tuple, str, int)
_NO_CLOCK = frozenset(
    {"date", "datetime", "timedelta", "timezone", "dt", "UTC", "utc", "ZoneInfo"}
    | {"min", "max", "replace", "fromisoformat", "fromtimestamp"}
)
"""A function that uses only these names gives a fixed time."""


class FactoryDefault(NamedTuple):
    field: str
    factory: Callable[..., Any]
    takes_data: bool
    model: type[BaseModel] | None
    """That has the field. `None` for a dataclass or a `TypedDict`."""
    keys: tuple[bytes, ...]
    """Each way to write its name in JSON."""

    def filled_in(self, event: BaseModel, data: bytes) -> dict[str, Any] | None:
        """If the event's JSON lacks the field somewhere: the known values beside it."""
        if self.model is None:
            return {} if self._is_missing(event, data) else None
        for holder in [event] if self.model is type(event) else _models_in(event):
            if type(holder) is self.model and self.field not in holder.model_fields_set:
                return vars(holder)
        return None

    def varies(self, others: dict[str, Any]) -> bool:
        """This calls the factory, so ask only once a read has had to call it."""
        arguments = [others] if self.takes_data else []
        try:
            value = self.factory(*arguments)
            if value != self.factory(*arguments):
                return True
        except Exception:
            return not self.takes_data  # It may only lack its data.
        # A coarse clock gives the same answer twice, as a date or as seconds since 1970.
        is_seconds = type(value) in (int, float) and value > 10**9
        return (is_seconds or isinstance(value, date | time)) and self._may_read_clock(value)

    def _is_missing(self, event: BaseModel, data: bytes) -> bool:
        """Only a model remembers which fields it was given."""
        try:
            whole = event.__pydantic_serializer__.to_json(event, by_alias=True, warnings=False)
        except ValueError:  # An event that cannot be written can still be read.
            return False
        return sum(map(whole.count, self.keys)) > sum(map(data.count, self.keys))

    def _may_read_clock(self, value: object) -> bool:
        factory = self.factory
        if not isinstance(factory, FunctionType) or factory.__closure__:
            return True
        harmless = _NO_CLOCK | {"time"} if isinstance(value, time) else _NO_CLOCK
        return any(
            name not in harmless
            and not isinstance(factory.__globals__.get(name), date | time | int)
            for name in factory.__code__.co_names
        )


def factory_defaults(cls: type[BaseModel]) -> Iterator[FactoryDefault]:
    """The fields, at any depth, whose `default_factory` may not always give the same value."""
    for node in nodes(cls.__pydantic_core_schema__):
        if node["type"] not in ("model", "dataclass", "typed-dict"):
            continue
        model = node["cls"] if node["type"] == "model" else None
        fields: Any = next((each["fields"] for each in nodes(node) if _has_fields(each)), {})
        if getattr(model, "__pydantic_root_model__", False):
            continue
        if isinstance(fields, list):
            fields = {field["name"]: field for field in fields}
        for name, field in fields.items():
            schema = field["schema"]
            if (factory := schema.get("default_factory")) not in _CONSTANT:
                names = (name, field.get("validation_alias"), field.get("serialization_alias"))
                keys = {f'"{each}"'.encode() for each in names if isinstance(each, str)}
                takes_data = bool(schema.get("default_factory_takes_data"))
                yield FactoryDefault(name, factory, takes_data, model, tuple(keys))


def _has_fields(node: Any) -> bool:
    return node["type"] in ("model-fields", "dataclass-args", "typed-dict")


def _models_in(value: Any) -> Iterator[BaseModel]:
    parts: Any = ()
    if isinstance(value, BaseModel):
        yield value
        parts = vars(value).values()
    elif isinstance(value, dict):
        parts = value.values()
    elif isinstance(value, list | tuple | set | frozenset):
        parts = value
    elif is_dataclass(value):
        parts = [getattr(value, name, None) for name in value.__dataclass_fields__]
    for part in parts:
        yield from _models_in(part)
