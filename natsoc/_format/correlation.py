"""The headers that say which request an event belongs to, and which event caused it."""

from string import punctuation
from urllib.parse import quote, unquote

from natsoc._format.headers import needle
from natsoc._format.ids import MAX_BYTES
from natsoc._format.record import Record, find_header

CORRELATION = "Natsoc-Correlation"
CAUSATION = "Natsoc-Causation"

_CORRELATION = needle(CORRELATION)
_CAUSATION = needle(CAUSATION)
_KEPT = punctuation.replace("%", "")


def header_value(id: str) -> str:
    """An id as a header's value.

    Only another writer's id can be too long. It is cut, or it could fail every write that it
    causes.
    """
    return quote(id[:MAX_BYTES], safe=_KEPT)


def stored_correlation(record: Record) -> str | None:
    return _text(find_header(record, _CORRELATION))


def stored_causation(record: Record) -> str | None:
    return _text(find_header(record, _CAUSATION))


def _text(value: bytes | None) -> str | None:
    return unquote(value) if value else None
