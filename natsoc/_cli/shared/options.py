"""The arguments and options that several commands take, and the parsing of their values."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer

from natsoc._cli.shared.durations import parse_duration, parse_seconds
from natsoc._errors import InvalidInput
from natsoc._format.tokens import Position

A_PLACE = "a sequence or a position token"
A_TIME = "a time with its zone, like 2026-01-31T12:00Z, or an age, like 90s, 15m, 2h or 7d"

StreamName = Annotated[str, typer.Argument(metavar="STREAM", help="The stream's name.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Write one JSON object a line.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Say what would be done, and change nothing.")
]
WaitOption = Annotated[
    float,
    typer.Option(help="How long to wait for answers.", parser=parse_seconds, metavar="DURATION"),
]


def parse_place(option: str, text: str) -> Position | int:
    place = _as_place(text)
    if place is None:
        raise typer.BadParameter(f"{option} takes {A_PLACE}")
    return place


def parse_time(option: str, text: str) -> datetime:
    time = _as_time(text)
    if time is None:
        raise typer.BadParameter(f"{option} takes {A_TIME}")
    return time


def parse_until(text: str, expected: str) -> Position | int | datetime:
    """`--until` takes a number, a position token or a time. `expected` says so in the error."""
    place = _as_place(text)
    if place is not None:
        return place
    time = _as_time(text)
    if time is None:
        raise typer.BadParameter(f"--until takes {expected}")
    return time


def _as_place(text: str) -> Position | int | None:
    try:
        return int(text) if re.fullmatch("[0-9]{1,19}", text) else Position.parse(text)
    except InvalidInput:
        return None


def _as_time(text: str) -> datetime | None:
    age = parse_duration(text)
    try:
        if age is not None:
            return datetime.now(UTC) - timedelta(seconds=age)
        time = datetime.fromisoformat(text)
    except (ValueError, OverflowError):
        return None
    return time if time.tzinfo else None
