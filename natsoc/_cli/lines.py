"""The lines of an export file. This is a stored format: docs/cli.md is its contract."""

import base64
import json
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from natsoc._errors import InvalidInput
from natsoc._log.position import MAX_SEQUENCE, Origin
from natsoc._log.record import ID, TIME, Record, id_of, original_time
from natsoc._log.subjects import check_subject
from natsoc._wire import headers

FORMAT = 1

_NOWHERE = Origin.of("", None)
# ASCII only, which also keeps control characters off a terminal.
dump = json.JSONEncoder(separators=(",", ":")).encode


class _Line(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Opening(_Line):
    natsoc_export: int
    stream: str
    subjects: list[str]


class Closing(_Line):
    natsoc_end: bool
    messages: int


class _Message(_Line):
    sequence: int = Field(ge=1, le=MAX_SEQUENCE)
    subject: str
    time: str
    id: str = Field(min_length=1)
    headers: dict[str, str]
    data: str | None = None
    data_base64: str | None = None


L = TypeVar("L", bound=_Line)


def line_of(record: Record) -> str:
    fields = {
        "sequence": record.sequence,
        "subject": record.subject,
        "time": headers.format_time(original_time(record)),
        "id": id_of(record),
        "headers": record.stored_headers,
    }
    try:
        fields["data"] = record.data.decode()
    except UnicodeDecodeError:
        fields["data_base64"] = base64.b64encode(record.data).decode()
    return dump(fields)


def record_of(fields: dict[str, Any]) -> Record:
    message = validate(_Message, fields)
    if (time := headers.parse_time(message.time)) is None:
        raise InvalidInput(f"time {message.time!r:.50} is not like 2026-01-31T12:00:00.5Z")
    stored = {**message.headers, ID: message.id, TIME: message.time}
    for name, value in stored.items():
        headers.check_header(name, value)
    subject, block = check_subject(message.subject), headers.render(stored)
    return Record(_NOWHERE, subject, _data_of(message), message.sequence, block, time)


def validate(kind: type[L], fields: dict[str, Any]) -> L:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise InvalidInput(f"field {field:.80}: {first['msg'].lower()}") from None


def _data_of(message: _Message) -> bytes:
    if message.data is not None and message.data_base64 is None:
        return message.data.encode()
    if message.data is not None or message.data_base64 is None:
        raise InvalidInput("a message has either data or data_base64")
    try:
        return base64.b64decode(message.data_base64, validate=True)
    except ValueError:
        raise InvalidInput("field data_base64 is not base64") from None
