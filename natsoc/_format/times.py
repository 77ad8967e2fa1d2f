"""Times as the server and the headers write them: nanoseconds since 1970, or RFC 3339."""

import re
from datetime import UTC, datetime, timedelta

_TIME = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[+-]\d\d:\d\d)", re.ASCII)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def parse_time(text: str) -> int | None:
    """RFC 3339 to nanoseconds since 1970, or `None` if it is no such time."""
    match = _TIME.fullmatch(text)
    if not match:
        return None
    try:
        whole = datetime.fromisoformat(match[1] + match[3]).astimezone(UTC)
    except (ValueError, OverflowError):
        return None
    return to_nanoseconds(whole) + int((match[2] or "").ljust(9, "0"))


def format_time(nanoseconds: int) -> str:
    whole = to_datetime(nanoseconds).isoformat()[:19]
    return f"{whole}.{nanoseconds % 10**9:09d}Z"


def to_datetime(nanoseconds: int) -> datetime:
    return _EPOCH + timedelta(microseconds=nanoseconds // 1000)


def to_nanoseconds(time: datetime) -> int:
    return (time - _EPOCH) // timedelta(microseconds=1) * 1000
