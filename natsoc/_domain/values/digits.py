"""Reading every digit of a JSON number into a `Decimal`.

natsoc writes a `Decimal` as a string, but other programs write numbers. pydantic's JSON parser
makes those floats first, which keep about 16 digits and no trailing zeros.
"""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, Self

from pydantic import BaseModel

from natsoc._domain.values.losses import find_losses

_FRACTIONS = re.compile(rb"[:,\[]\s*(-?\d+[.eE][-+.eE\d]*)(?=\s*[,\]}])").findall


class _Written(float):
    """A float that shows the digits it was written with. pydantic makes a `Decimal` from those."""

    digits: str

    def __new__(cls, digits: str) -> Self:
        self = super().__new__(cls, digits)
        self.digits = digits
        return self

    def __repr__(self) -> str:
        return self.digits


def has_long_number(data: bytes, *, among_floats: bool) -> bool:
    """Whether the JSON has a number of which a float would drop a digit.

    Text within a string can give a false alarm. `among_floats` says that the class has float fields
    too. A number such as `5.0` is then taken for a float, since a `Decimal` would lose only its
    zero.
    """
    for match in _FRACTIONS(data):
        number = match.decode()
        if _is_long(number) or (number.endswith(".0") and not among_floats):
            return True
    return False


def parse_with_digits(data: bytes) -> Any:
    return json.loads(data, parse_float=_parse_float)


def _parse_float(number: str) -> float:
    if _is_long(number) or number.endswith(".0"):
        return _Written(number)
    return float(number)


def restore_digits(rounded: BaseModel, parsed: Any) -> list[str]:
    """Give a model that was read from JSON the digits in `parsed`. Returns the fields that failed.

    The model is still read from JSON, since unions and strict fields take Python values otherwise.
    """
    exact = rounded.__pydantic_validator__.validate_python(parsed, strict=False)
    failed = []
    for name, value in vars(rounded).items():
        losses = list(find_losses(value, vars(exact)[name], name))
        digits = [loss for loss in losses if type(loss.before) is Decimal]
        if not digits:
            continue
        losses += find_losses(vars(exact)[name], value, name)
        if all(type(loss.before) is Decimal for loss in losses):
            vars(rounded)[name] = vars(exact)[name]
        else:
            # A union such as `float | Decimal` also differs for a string, which lost nothing.
            numbers = set(_written_in(parsed))
            rounded_fields = [loss.field for loss in digits if float(loss.before) in numbers]
            failed += rounded_fields[:1]
    return failed


def loses_value(parsed: Any) -> bool:
    """Whether a float would drop more of some number than its trailing zeros."""
    return any(
        Decimal(each.digits) != Decimal(float.__repr__(each)) for each in _written_in(parsed)
    )


def _written_in(parsed: Any) -> Iterator[_Written]:
    if isinstance(parsed, _Written):
        yield parsed
    elif isinstance(parsed, dict):
        for part in parsed.values():
            yield from _written_in(part)
    elif isinstance(parsed, list | tuple):
        for part in parsed:
            yield from _written_in(part)


def _is_long(number: str) -> bool:
    try:
        return repr(float(number)) != number
    except ValueError:
        return False
