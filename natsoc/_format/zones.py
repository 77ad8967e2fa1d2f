"""The names of time zones, which JSON lacks. They are stored beside it."""

import json
from typing import TypeAlias

from pydantic import TypeAdapter

from natsoc._format.headers import needle
from natsoc._format.record import Record, find_header

ZONES = "Natsoc-Zones"

Zones: TypeAlias = dict[str, str | list[str | None]]
"""A key is an offset or a time. An offset gives the zone of all times that have it. A time gives a
zone, or `None`, for each of its occurrences, and wins over its offset."""

_ZONES = needle(ZONES)
check_zones = TypeAdapter(Zones).validate_python


def header_value(zones: Zones) -> str:
    return json.dumps(zones, separators=(",", ":"))


def stored_zones(record: Record) -> Zones | None:
    """Raises a `ValueError` for a damaged header."""
    value = find_header(record, _ZONES)
    return None if value is None else check_zones(json.loads(value))
