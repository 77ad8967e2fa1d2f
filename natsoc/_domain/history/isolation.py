"""Keeping cached states out of reach of code that mutates them."""

import dataclasses
from collections.abc import Collection
from copy import deepcopy
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import lru_cache
from types import MappingProxyType
from typing import Any, TypeVar
from uuid import UUID

from pydantic import BaseModel

from natsoc._errors import InvalidInput

S = TypeVar("S")

_ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, Decimal, Fraction, UUID}
    | {date, datetime, time, timedelta}
)


def is_frozen(value: Any) -> bool:
    """Whether nothing in `value` can change. Such a state is shared; any other is copied."""
    pending, seen = [value], set()
    while pending:
        if (parts := _parts(pending.pop())) is None:
            return False
        if not _ATOMS.issuperset(map(type, parts)):
            for part in parts:
                if type(part) not in _ATOMS and id(part) not in seen:
                    seen.add(id(part))
                    pending.append(part)
    return True


def _parts(value: Any) -> Collection[Any] | None:
    """What an immutable value holds; `None` for any other."""
    kind: Any = type(value)
    if (names := _frozen_fields(kind)) is not None:
        return [getattr(value, name, None) for name in names]
    if kind in _ATOMS or isinstance(value, Enum):
        return ()
    if isinstance(value, tuple | frozenset) and not hasattr(value, "__dict__"):
        return value
    if isinstance(value, BaseModel) and value.model_config.get("frozen"):
        hidden = value.__pydantic_private__ or value.__pydantic_extra__
        return None if hidden else value.__dict__.values()
    return [*value, *value.values()] if kind is MappingProxyType else None


@lru_cache(maxsize=256)
def _frozen_fields(kind: Any) -> tuple[str, ...] | None:
    params = getattr(kind, "__dataclass_params__", None)
    if not params or not params.frozen or issubclass(kind, Enum | tuple | frozenset):
        return None
    return tuple(field.name for field in dataclasses.fields(kind))


def copy_of(state: S) -> S:
    try:
        return deepcopy(state)
    except Exception as error:
        raise InvalidInput(
            f"a state must be immutable or allow copy.deepcopy, and {type(state).__name__} does "
            f"neither: {error}"
        ) from error
