"""Noticing that an event's class copies a marked value into a field that is not marked.

A validator, a serializer or a `default_factory` can do that, and no look at the class can tell.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic_core import from_json, to_json

from natsoc._domain.personal.marks import Mark
from natsoc._domain.values.payload import Payload
from natsoc._errors import InvalidInput


def refuse_copies(
    payload: Payload[Any], marks: Sequence[Mark], whole: Mapping[str, Any], clear: bytes
) -> None:
    """`whole` has the event's members with their values, and `clear` is what would be stored.

    A member that only happens to contain such a value stays as it is when that is replaced.
    """
    values = [whole[mark.member] for mark in marks if whole[mark.member] != mark.stored]
    texts = [text for text in _texts_in(values) if text in clear]
    if not texts:
        return
    replaced = from_json(clear)
    marked = {mark.member for mark in marks}
    for name, value in replaced.items():
        if name in marked or not any(text in to_json(value) for text in texts):
            continue
        for left_out in (None, name):
            with_values = _member_as_read(payload, whole, name, left_out)
            without = _member_as_read(payload, replaced, name, left_out)
            if with_values != without and any(text in with_values for text in texts):
                raise InvalidInput(
                    f"{payload.cls.__name__} copies a Personal field into {name}, where it would "
                    "be stored in the clear; mark that field too, or make it a property"
                )


def _member_as_read(
    payload: Payload[Any], members: Mapping[str, Any], name: str, left_out: str | None
) -> bytes:
    data = to_json({each: value for each, value in members.items() if each != left_out})
    try:
        return to_json(from_json(payload.to_json(payload.read_plainly(data))).get(name))
    except Exception:
        return b""


def _texts_in(value: object) -> Iterator[bytes]:
    """As they stand in JSON."""
    if isinstance(value, dict):
        yield from _texts_in(list(value.values()))
    elif isinstance(value, list):
        for part in value:
            yield from _texts_in(part)
    elif value not in (None, ""):
        yield to_json(value).strip(b'"')
