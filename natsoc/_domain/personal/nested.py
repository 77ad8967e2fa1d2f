"""Finding a mark below an event's own fields, where it could not be honoured."""

import dataclasses
import sys
from collections import deque
from functools import lru_cache
from inspect import get_annotations
from typing import Any, get_args, get_origin

from pydantic import BaseModel

from natsoc._domain.personal.personal import Personal
from natsoc._domain.schema import runs_own_code, types_in
from natsoc._errors import InvalidInput

HOW = "mark a whole field of the event itself, as in `name: Annotated[str | None, Personal(None)]`"


def holds_mark(annotation: Any, seen: set[int]) -> bool:
    """Whether an annotation has a mark at any depth.

    The schema cannot always tell: a plain validator takes the types under it out of the schema.
    """
    if isinstance(annotation, Personal) or annotation is Personal:
        return True
    parts = list(get_args(annotation))
    kind = get_origin(annotation) or annotation
    if id(kind) not in seen:
        seen.add(id(kind))
        parts += _parts_of(kind)
    return any(holds_mark(part, seen) for part in parts)


def _parts_of(kind: Any) -> list[Any]:
    if type(kind).__name__ in ("TypeAliasType", "NewType"):
        return [getattr(kind, name, None) for name in ("__value__", "__supertype__")]
    if not isinstance(kind, type):
        return []
    if issubclass(kind, BaseModel):
        fields = kind.model_fields.values()
        return [part for info in fields for part in (info.annotation, *info.metadata)]
    if dataclasses.is_dataclass(kind) or issubclass(kind, dict | tuple):  # TypedDict, NamedTuple
        return [declared(base, name) for base in kind.__mro__ for name in _annotations(base)]
    return []


def declared(cls: type, name: str) -> Any:
    """The annotation that a class itself gives to `name`.

    For text that cannot be evaluated, this gives `Personal` if the text mentions it.
    """
    annotation = _annotations(cls).get(name)
    annotation = getattr(annotation, "__forward_arg__", annotation)
    if not isinstance(annotation, str):
        return annotation
    holder = type(cls.__name__, (), {"__annotations__": {name: annotation}})
    holder.__module__ = cls.__module__
    try:
        return get_annotations(holder, eval_str=True)[name]
    except Exception:
        return Personal if "Personal(" in annotation else None


def _annotations(cls: type) -> dict[str, Any]:
    # From Python 3.14 this call evaluates the annotations, and a name may be undefined.
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return get_annotations(cls, format=Format.FORWARDREF)
    return get_annotations(cls)


def may_hold_any_class(cls: type[BaseModel]) -> bool:
    """Whether a model can write and read back a value of a class that it does not declare."""
    open_ended = {"any", "function-plain", "function-wrap"}
    return runs_own_code(cls) and not open_ended.isdisjoint(types_in(cls))


def refuse_marked_parts(event: BaseModel) -> None:
    """Raise if any value inside the event is of a class that has a mark."""
    waiting: list[Any] = [value for _, value in event]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            waiting += value.values()
        elif isinstance(value, list | tuple | set | frozenset | deque):
            waiting += value
        elif isinstance(value, BaseModel):
            waiting += [part for _, part in value]
        elif dataclasses.is_dataclass(value):
            waiting += [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        kind: type = type(value)
        if _has_mark(kind):
            raise InvalidInput(
                f"{type(event).__name__} has Personal inside its {kind.__name__}; {HOW}"
            )


@lru_cache(maxsize=1024)
def _has_mark(kind: type) -> bool:
    return holds_mark(kind, set())
