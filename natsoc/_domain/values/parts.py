"""Going through all that a value holds."""

import dataclasses
from collections import deque
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any

from pydantic import BaseModel

MAPPINGS = (dict, MappingProxyType)
COLLECTIONS = (list, tuple, set, frozenset, deque)


def field_names(value: Any) -> list[str] | None:
    """The names of the fields of a model or a dataclass; `None` for any other value."""
    if isinstance(value, BaseModel):
        return list(type(value).model_fields)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [field.name for field in dataclasses.fields(value)]
    return None


def parts_of(value: Any) -> list[Any]:
    """What a value holds: its fields and extras, its items, or its keys and values."""
    if isinstance(value, MAPPINGS):
        return [part for item in value.items() for part in item]
    if isinstance(value, COLLECTIONS):
        return list(value)
    fields = [getattr(value, name, None) for name in field_names(value) or ()]
    extras = value.__pydantic_extra__ if isinstance(value, BaseModel) else None
    return [*fields, *extras.values()] if extras else fields


def models_in(value: Any) -> Iterator[BaseModel]:
    if isinstance(value, BaseModel):
        yield value
    for part in parts_of(value):
        if type(part) not in (str, int, float, bool):
            yield from models_in(part)
