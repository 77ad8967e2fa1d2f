"""The headers that make a message an event: version, revision, type and metadata."""

import json
from collections.abc import Mapping
from typing import Any

from natsoc._errors import DecodeError, InvalidInput
from natsoc._format.headers import needle
from natsoc._format.record import Record, find_header, header_searcher

VERSION = "Natsoc-Version"
REVISION = "Natsoc-Revision"
METADATA = "Natsoc-Metadata"
TYPE = "Natsoc-Type"
ENCRYPTED = " personal"
"""Follows the revision of an event with encrypted fields. A reader that knows nothing of encryption
then stops, instead of taking the fields' replacements for their values."""
NO_KEYRING = "it has encrypted fields, but its store has no keyring, or their header is gone"
MAX_DEPTH = 200
"""How deeply metadata may be nested. A reader may have little of its stack left."""

_VERSION = needle(VERSION)
_REVISION = needle(REVISION)
_METADATA = needle(METADATA)
_ENCRYPTED = ENCRYPTED.encode()
_search_revision = header_searcher(REVISION, b"")
_search_version = header_searcher(VERSION, rb"[1-9][0-9]{0,17}")


def encode_metadata(metadata: Mapping[str, Any] | None) -> str | None:
    if metadata is None:
        return None
    if not isinstance(metadata, Mapping):
        raise InvalidInput(f"metadata must be a mapping, not {type(metadata).__name__}")
    try:
        text = json.dumps(dict(metadata), allow_nan=False, separators=(",", ":"))
        if text.count("[") + text.count("{") > MAX_DEPTH and _depth(dict(metadata)) > MAX_DEPTH:
            raise ValueError(f"it is nested over {MAX_DEPTH} deep")
        if json.loads(text) != dict(metadata):
            raise ValueError("it would read back changed (a tuple, or a key that is not text)")
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"metadata must be plain JSON: {error}") from None
    return text if metadata else None


def _depth(value: object) -> int:
    """How deeply lists and dicts are nested. It goes level by level, with no recursion."""
    depth = 0
    level = [value]
    while containers := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    return depth


def stored_metadata(record: Record) -> dict[str, Any]:
    try:
        metadata = json.loads(find_header(record, _METADATA) or b"{}")
    except (ValueError, RecursionError):
        metadata = None
    if not isinstance(metadata, dict):
        raise undecodable(record, f"its {METADATA} header is not a JSON object")
    return metadata


def has_version(record: Record) -> bool:
    """Every event that natsoc writes has one. Another program's need not."""
    return _search_version(record._block) is not None


def stored_version(record: Record) -> int | None:
    match = _search_version(record._block)
    if match is None:
        return None
    if plain := match[1]:
        return int(plain)
    return _number(record, find_header(record, _VERSION) or b"", VERSION)


def next_version(record: Record, previous: int) -> int:
    """The version of the event that follows version `previous`. A jump means missing events."""
    return stored_version(record) or previous + 1


def stored_revision(record: Record, may_be_encrypted: bool = False) -> int:
    if _search_revision(record._block) is None:
        return 1
    value = find_header(record, _REVISION) or b""
    if value.endswith(_ENCRYPTED):
        if not may_be_encrypted:
            raise undecodable(record, NO_KEYRING)
        value = value.removesuffix(_ENCRYPTED)
    return _number(record, value, REVISION)


def is_encrypted(record: Record) -> bool:
    return (find_header(record, _REVISION) or b"").endswith(_ENCRYPTED)


def _number(record: Record, value: bytes, name: str) -> int:
    number = int(value) if len(value) < 19 and value.isdigit() else 0
    if number:
        return number
    raise undecodable(record, f"its {name} header is {value!r:.40}, not a number from 1")


def undecodable(record: Record, why: str) -> DecodeError:
    return DecodeError(
        f"cannot read the event at sequence {record.sequence} on {record.subject}: {why}",
        subject=record.subject,
        sequence=record.sequence,
    )
