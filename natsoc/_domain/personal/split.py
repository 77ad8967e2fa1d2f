"""Dividing an event into what is stored in the clear, and each owner's values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from natsoc._domain.event import Event
from natsoc._domain.personal.copies import refuse_copies
from natsoc._domain.personal.marks import Mark
from natsoc._domain.values.payload import Payload
from natsoc._domain.values.zones import name_zones, with_zones
from natsoc._errors import InvalidInput
from natsoc._format.ids import id_text
from natsoc._format.personal import MARKED, MOST_HEADER_BYTES, marked_value
from natsoc._format.tenants import own_id
from natsoc._format.zones import ZONES, Zones, header_value


class Split(NamedTuple):
    """An event with marked fields, divided for storing."""

    data: bytes
    """The JSON that is stored, with the replacements in it."""
    shown: Event
    """The event that `data` reads as."""
    headers: dict[str, str]
    whole: bytes
    """The JSON with the real values, which is never stored."""
    secrets: dict[str, bytes]
    """By owner: a JSON object of the marked members."""
    size: int
    """About how many bytes the secrets will take in their header."""


def split(
    payload: Payload[Any],
    marks: Sequence[Mark],
    id: str,
    event: Event,
    whole: bytes,
    has_zones: bool,
) -> Split:
    members = from_json(whole)
    by_owner: dict[str, list[Mark]] = {}
    marks = [mark for mark in marks if mark.member in members]  # pydantic's MISSING is left out.
    for mark in marks:
        owner = _owner(mark, id, event)
        if owner is not None:
            by_owner.setdefault(owner, []).append(mark)
    if len(by_owner) > 1:
        # One owner may be erased alone, so the event must be valid with only their replacements.
        for own in by_owner.values():
            _replace(payload, event, own)
    headers = {MARKED: marked_value(tuple(mark.member for mark in marks))}
    zones: dict[str, Zones] = {}
    if has_zones:
        zones, clear_zones = _divide_zones(marks, event, payload.read(whole, payload.revision))
        if clear_zones:
            headers[ZONES] = header_value(clear_zones)
    secrets = {}
    for owner, own in by_owner.items():
        secret = {mark.member: members[mark.member] for mark in own}
        own_zones = {mark.member: zones[mark.member] for mark in own if mark.member in zones}
        if own_zones:
            secret[ZONES] = own_zones
        secrets[owner] = to_json(secret)
    # Base64 adds a third, and a key's name is the owner's and the aggregate's id, escaped.
    size = sum(
        len(secret) * 4 // 3 + 3 * len(f"{owner}{id}".encode(errors="replace")) + 64
        for owner, secret in secrets.items()
    )
    if size > MOST_HEADER_BYTES:
        raise InvalidInput(
            f"the Personal fields of {payload.cls.__name__} take about {size:,} bytes when "
            f"encrypted, and {MOST_HEADER_BYTES:,} fit; keep large documents outside the log"
        )
    data, shown = _replace(payload, event, marks)
    if payload.runs_own_code:
        refuse_copies(payload, marks, members, data)
    return Split(data, shown, headers, whole, secrets, size)


def join(data: bytes, secrets: Sequence[bytes]) -> tuple[bytes, dict[str, Zones]]:
    """The event's whole JSON, and the zones of each secret member."""
    members = from_json(data)
    zones: dict[str, Zones] = {}
    for secret in secrets:
        members |= from_json(secret)
        zones |= members.pop(ZONES, ())
    return to_json(members), zones


def restore_zones(
    event: Event, marks: Sequence[Mark], clear: Zones, secret: dict[str, Zones]
) -> None:
    """Give the times of an event that has just been read their zones, in place.

    If a secret member has been renamed since, its zones are tried on all the other fields.
    """
    values = vars(event)
    own = {mark.field: secret.pop(mark.member) for mark in marks if mark.member in secret}
    for zones in secret.values():
        clear = zones | clear
    others = {name: value for name, value in values.items() if name not in own}
    values.update(with_zones(others, clear))
    for name, zones in own.items():
        values[name] = with_zones(values[name], zones)


def _divide_zones(
    marks: Sequence[Mark], event: Event, as_read: Event
) -> tuple[dict[str, Zones], Zones]:
    """The zones of each marked member, and the zones of all other members together.

    A marked member's zones are encrypted with it, since a zone can say where a person lives.
    """
    marked = {mark.field for mark in marks}
    names = [name for name in type(event).model_fields if name not in marked]
    clear = name_zones(
        [getattr(event, name) for name in names], [getattr(as_read, name) for name in names]
    )
    secret = {}
    for mark in marks:
        value = getattr(as_read, mark.field)
        own = name_zones(getattr(event, mark.field), value)
        # With no entry, a marked time would get the zone of a clear one that has its offset.
        if own or with_zones(value, clear) is not value:
            secret[mark.member] = own
    return secret, clear


def _owner(mark: Mark, id: str, event: Event) -> str | None:
    """The id of a marked field's owner; `None` if the field has neither an owner nor a value."""
    if mark.owner is None:
        return own_id(id)
    owner = getattr(event, mark.owner)
    if owner is None and getattr(event, mark.field) == mark.replacement:
        return None
    return id_text(owner, f"{type(event).__name__}.{mark.owner}, the owner of {mark.field},")


def _replace(payload: Payload[Any], event: Event, marks: Sequence[Mark]) -> tuple[bytes, Event]:
    """The event's JSON with the replacements of `marks`, and the event that this reads as.

    It raises if that event is invalid, since every load after an erasure would then fail.
    """
    replaced = event.model_copy(update={mark.field: mark.replacement for mark in marks})
    try:
        data = payload.to_json(replaced)
        return data, payload.read(data, payload.cls.__event_revision__)
    except Exception as error:
        why, cause = payload.explain(error)
        fields = ", ".join(mark.field for mark in marks)
        raise InvalidInput(
            f"{payload.cls.__name__} would not read back with the replacement of {fields} "
            f"({why}); make its validators accept that"
        ) from cause
