"""Checks of the numbers and times that callers give."""

import math
from datetime import datetime

from natsoc._errors import InvalidInput

MAX_SEQUENCE = 2**63 - 1


def check_count(name: str, value: object, least: int = 0) -> int:
    """Check a sequence, a version or another whole number that a caller gave."""
    if type(value) is bool or not isinstance(value, int) or not least <= value <= MAX_SEQUENCE:
        raise InvalidInput(f"{name} must be a whole number of {least} or more, not {value!r:.60}")
    return int(value)


def check_seconds(name: str, value: float, *, zero: bool = False) -> float:
    valid = isinstance(value, int | float) and math.isfinite(value)
    if not valid or value < 0 or (value == 0 and not zero):
        raise InvalidInput(
            f"{name} must be a positive, finite number of seconds, not {value!r:.60}"
        )
    return value


def check_time(name: str, time: datetime) -> datetime:
    if not isinstance(time, datetime) or time.utcoffset() is None:
        # The value is not quoted: a timer's comes from a state, and may be personal.
        found = "one without" if isinstance(time, datetime) else type(time).__name__
        raise InvalidInput(f"{name} must be a datetime with a time zone, not {found}")
    return time
