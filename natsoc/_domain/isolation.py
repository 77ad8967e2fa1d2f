"""Keeping cached states out of reach of code that mutates them."""

import dataclasses
from copy import deepcopy
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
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
    kind = type(value)
    if kind in _ATOMS or isinstance(value, Enum):
        return True
    if isinstance(value, tuple | frozenset) and not hasattr(value, "__dict__"):
        parts: Any = value
    elif (params := getattr(kind, "__dataclass_params__", None)) and params.frozen:
        names = [field.name for field in dataclasses.fields(value)]
        parts = [getattr(value, name, None) for name in names]
    elif isinstance(value, BaseModel) and value.model_config.get("frozen"):
        if value.__pydantic_private__ or value.__pydantic_extra__:
            return False
        parts = value.__dict__.values()
    else:
        return False
    return _ATOMS.issuperset(map(type, parts)) or all(map(is_frozen, parts))


def copy_of(state: S) -> S:
    try:
        return deepcopy(state)
    except Exception as error:
        raise InvalidInput(
            f"a state must be immutable or allow copy.deepcopy, and {type(state).__name__} does "
            f"neither: {error}"
        ) from error
