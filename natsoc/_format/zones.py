"""The names of time zones, which JSON lacks. They are stored beside it."""

import json
from typing import TypeAlias

from pydantic import TypeAdapter

from natsoc._format.headers import needle
from natsoc._format.record import Record, find_header

ZONES = "Natsoc-Zones"

Zones: TypeAlias = dict[str, str | list[str | None]]
"""By an offset, the zone of the times that have it. By a time, the zone or `None` for each of its
occurrences, which wins over its offset's."""

_ZONES = needle(ZONES)
check_zones = TypeAdapter(Zones).validate_python


def header_value(zones: Zones) -> str:
    return json.dumps(zones, separators=(",", ":"))


def stored_zones(record: Record) -> Zones | None:
    """Raises a `ValueError` for a damaged header."""
    value = find_header(record, _ZONES)
    return None if value is None else check_zones(json.loads(value))
