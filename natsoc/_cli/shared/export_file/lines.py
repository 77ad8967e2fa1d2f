"""The lines of an export file. This is a stored format: docs/cli.md is its contract."""

import base64
import json
import re
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from natsoc._checks import MAX_SEQUENCE
from natsoc._errors import DecodeError, InvalidInput
from natsoc._format import headers, times
from natsoc._format.commits import COMMIT, ID, event_id, read_stamp
from natsoc._format.events import stored_revision, stored_version
from natsoc._format.personal import stored_parts
from natsoc._format.record import TIME, Record, find_header, original_time
from natsoc._format.subjects import check_subject
from natsoc._format.tokens import Origin

FORMAT = 1

_COMMIT = headers.needle(COMMIT)
_LOOSE_TIME = re.compile(r"(.{10})[T ](.*?)(?:Z|([+-]\d\d):?(\d\d)?)")
_NOWHERE = Origin.of("", None)  # A record from a file is in no stream.
# ASCII only, which also keeps control characters off a terminal.
dump = json.JSONEncoder(separators=(",", ":")).encode


class _FileLine(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Opening(_FileLine):
    natsoc_export: int
    stream: str
    subjects: list[str]


class Closing(_FileLine):
    natsoc_end: bool
    messages: int


class _MessageLine(_FileLine):
    sequence: int = Field(ge=1, le=MAX_SEQUENCE)
    subject: str
    time: str
    id: str = Field(min_length=1)
    headers: dict[str, str]
    data: str | None = None
    data_base64: str | None = None


L = TypeVar("L", bound=_FileLine)


def format_line(record: Record) -> str:
    fields = {
        "sequence": record.sequence,
        "subject": record.subject,
        "time": times.format_time(original_time(record)),
        "id": event_id(record),
        "headers": record.stored_headers,
    }
    try:
        fields["data"] = record.data.decode()
    except UnicodeDecodeError:
        fields["data_base64"] = base64.b64encode(record.data).decode()
    return dump(fields)


def parse_record(fields: dict[str, Any]) -> Record:
    message = validate(_MessageLine, fields)
    time = _parse_time(message.time)
    stored = {**message.headers, ID: message.id, TIME: times.format_time(time)}
    for name, value in stored.items():
        headers.check_header(name, value)
    subject = check_subject(message.subject)
    block = headers.render(stored)
    record = Record(_NOWHERE, subject, _parse_data(message), message.sequence, block, time)
    check_readable(record)
    return record


def check_readable(record: Record) -> None:
    """Refuse headers that, once stored, would split a commit or keep an aggregate from loading."""
    value = None if read_stamp(record) else find_header(record, _COMMIT)
    if value is not None:
        raise InvalidInput(
            f"header {COMMIT} is {value.decode(errors='replace')!r:.80}, not an id, a place and "
            "a count"
        )
    try:
        stored_version(record)
        stored_revision(record, may_be_encrypted=stored_parts(record) is not None)
    except DecodeError as error:
        raise InvalidInput(str(error)) from None


def validate(kind: type[L], fields: dict[str, Any]) -> L:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        found = f", not {dump(first['input']):.40}" if first["type"].endswith("_type") else ""
        raise InvalidInput(f"field {field:.80}: {first['msg'].lower()}{found}") from None


def _parse_time(text: str) -> int:
    """Parse RFC 3339, or what databases write: a space for the T, and an offset like +00."""
    time = times.parse_time(text)
    loose = _LOOSE_TIME.fullmatch(text[:50]) if time is None else None
    if loose:
        day, clock, hours, minutes = loose.groups()
        time = times.parse_time(f"{day}T{clock}{hours or '+00'}:{minutes or '00'}")
    if time is None:
        raise InvalidInput(f"time {text!r:.50} is not like 2026-01-31T12:00:00.5Z")
    return time


def _parse_data(message: _MessageLine) -> bytes:
    if message.data is not None and message.data_base64 is None:
        return message.data.encode()
    if message.data is not None or message.data_base64 is None:
        raise InvalidInput("a message has either data or data_base64")
    try:
        return base64.b64decode(message.data_base64, validate=True)
    except ValueError:
        raise InvalidInput("field data_base64 is not base64") from None
