"""Dividing an event into what is stored in the clear, and each owner's values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from natsoc._domain.event import Event
from natsoc._domain.personal.marks import Mark
from natsoc._domain.values.payload import Payload
from natsoc._errors import InvalidInput
from natsoc._format.ids import id_text
from natsoc._format.personal import MOST_HEADER_BYTES


class Split(NamedTuple):
    whole: bytes
    secrets: dict[str, bytes]
    """By owner: a JSON object of the marked members."""
    size: int
    """About how many bytes their header will take."""


def split(
    payload: Payload[Any], marks: Sequence[Mark], id: str, event: Event, whole: bytes
) -> tuple[bytes, Event, Split]:
    """The payload with the replacements in it, the event that this reads as, and the rest."""
    members, by_owner = from_json(whole), dict[str, list[Mark]]()
    marks = [mark for mark in marks if mark.member in members]  # pydantic's MISSING is left out.
    for mark in marks:
        if (owner := _owner(mark, id, event)) is not None:
            by_owner.setdefault(owner, []).append(mark)
    for own in by_owner.values() if len(by_owner) > 1 else ():
        _replace(payload, event, own)  # One of them may be erased alone.
    secrets = {
        owner: to_json({mark.member: members[mark.member] for mark in own})
        for owner, own in by_owner.items()
    }
    # Base64 adds a third, and a key's name is the owner's and the aggregate's id, escaped.
    size = sum(
        len(s) * 4 // 3 + 3 * len(f"{owner}{id}".encode()) + 64 for owner, s in secrets.items()
    )
    if size > MOST_HEADER_BYTES:
        raise InvalidInput(
            f"the Personal fields of {payload.cls.__name__} take about {size:,} bytes when "
            f"encrypted, and {MOST_HEADER_BYTES:,} fit; keep large documents outside the log"
        )
    return *_replace(payload, event, marks), Split(whole, secrets, size)


def join(data: bytes, secrets: Sequence[bytes]) -> tuple[bytes, int]:
    """The event's whole JSON, and how many of its members were secret."""
    marked = from_json(secrets[0])
    for secret in secrets[1:]:
        marked |= from_json(secret)
    return to_json(from_json(data) | marked), len(marked)


def _owner(mark: Mark, id: str, event: Event) -> str | None:
    """`None` if the field has neither an owner nor a value."""
    if mark.owner is None:
        return id
    owner = getattr(event, mark.owner)
    if owner is None and getattr(event, mark.field) == mark.replacement:
        return None
    return id_text(owner, f"{type(event).__name__}.{mark.owner}, the owner of {mark.field},")


def _replace(payload: Payload[Any], event: Event, marks: Sequence[Mark]) -> tuple[bytes, Event]:
    """An event that is invalid with its replacements would break every load after an erasure."""
    replaced = event.model_copy(update={mark.field: mark.replacement for mark in marks})
    try:
        data = payload.to_json(replaced)
        return data, payload.read(data, payload.cls.__event_revision__)
    except Exception as error:
        (why, cause), fields = payload.explain(error), ", ".join(mark.field for mark in marks)
        raise InvalidInput(
            f"{payload.cls.__name__} would not read back with the replacement of {fields} "
            f"({why}); make its validators accept that"
        ) from cause
