"""The headers that say which request an event belongs to, and which event caused it."""

from string import punctuation
from urllib.parse import quote, unquote

from natsoc._format.headers import needle
from natsoc._format.ids import MAX_BYTES
from natsoc._format.record import Record, find_header

CORRELATION = "Natsoc-Correlation"
CAUSATION = "Natsoc-Causation"

_CORRELATION, _CAUSATION = map(needle, (CORRELATION, CAUSATION))
_KEPT = punctuation.replace("%", "")


def header_value(id: str) -> str:
    """Only another writer's id can be too long. Whole, it could fail each write that it causes."""
    return quote(id[:MAX_BYTES], safe=_KEPT)


def stored_correlation(record: Record) -> str | None:
    return _text(find_header(record, _CORRELATION))


def stored_causation(record: Record) -> str | None:
    return _text(find_header(record, _CAUSATION))


def _text(value: bytes | None) -> str | None:
    return unquote(value) if value else None
