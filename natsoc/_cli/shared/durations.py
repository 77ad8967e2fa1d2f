"""Lengths of time, as the `nats` command takes them: `500ms`, `1.5s`, `1h30m`."""

import re
from itertools import pairwise

import typer

_SECONDS = {
    "ns": 1e-9,
    "us": 1e-6,
    "\N{MICRO SIGN}s": 1e-6,
    "\N{GREEK SMALL LETTER MU}s": 1e-6,
    "ms": 1e-3,
    "s": 1,
    "m": 60,
    "h": 3600,
    "d": 86_400,
}
_PART = rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_SECONDS)})"


def parse_duration(text: str) -> float | None:
    """The duration in seconds, or `None` if `text` is not a duration."""
    if not re.fullmatch(rf"\+?(?:{_PART})+", text):
        return None
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, text))


def format_duration(seconds: float) -> str:
    """Write a duration in its two largest units, such as `4m10s`, or in seconds if it is short."""
    if seconds < 60:
        return f"{seconds:.1f}s" if 0 < seconds < 10 else f"{int(seconds)}s"
    large, small = next(pair for pair in pairwise("dhms") if seconds >= _SECONDS[pair[0]])
    whole, rest = divmod(seconds, _SECONDS[large])
    return f"{int(whole)}{large}{int(rest / _SECONDS[small])}{small}"


def parse_seconds(value: str | float) -> float:
    """An option's value: a duration, or a plain number of seconds."""
    try:
        seconds = parse_duration(str(value))
        return float(value) if seconds is None else seconds
    except ValueError:
        raise typer.BadParameter("give seconds, or a duration like 500ms, 5s or 1m30s") from None
