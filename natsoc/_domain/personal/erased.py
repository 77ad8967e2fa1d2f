"""Reading an event as an erasure leaves it, and finding whose values it has.

A value from before its field was marked, or got its owner, is under no key of that owner. Nothing
can destroy it, so it is hidden as the event is read.
"""

from collections.abc import Collection, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

from natsoc._domain.event import Event
from natsoc._domain.personal.marks import Mark
from natsoc._domain.values.payload import Payload
from natsoc._errors import InvalidInput
from natsoc._format.ids import id_text
from natsoc._format.tenants import own_id


def read_erased(
    payload: Payload[Any],
    marks: Sequence[Mark],
    data: bytes,
    revision: int,
    id: str,
    erased: Collection[str],
) -> Event:
    """With today's replacements for the values of the `erased` owners, whatever was stored."""
    owners = find_owners(payload, marks, data, revision, id)
    hidden = [mark for mark in marks if owners[mark.field] in erased]
    return _read_without(payload, hidden, data, revision)


def find_owners(
    payload: Payload[Any], marks: Sequence[Mark], data: bytes, revision: int, id: str
) -> dict[str, str | None]:
    """By marked field. `id` is the aggregate's full one."""
    id = own_id(id)
    if not any(mark.owner for mark in marks):
        return {mark.field: id for mark in marks}
    event = _read_without(payload, marks, data, revision)
    return {
        mark.field: _owner_id(getattr(event, mark.owner)) if mark.owner else id for mark in marks
    }


def find_misfiled(
    payload: Payload[Any],
    marks: Sequence[Mark],
    data: bytes,
    revision: int,
    id: str,
    encrypted_for: Collection[str],
) -> list[Mark]:
    """Those whose owner has no key in the event, as after a mark's `owner=` was changed."""
    owners = find_owners(payload, marks, data, revision, id)
    members = from_json(data)
    if revision < payload.revision:
        members = payload.cls.upcast(members, revision)
    present = [mark for mark in marks if any(name in members for name in mark.inputs)]
    return [mark for mark in present if owners[mark.field] not in (None, *encrypted_for)]


def is_plainly_owned(mark: Mark, data: bytes, id: str, owners: Collection[str]) -> bool:
    """For most events, this saves parsing them."""
    if mark.owner is None:
        return own_id(id) in owners
    for owner in owners:
        for form in ('"{}":"{}"', '"{}":{},', '"{}":{}}}'):
            if form.format(mark.owner_member, owner).encode() in data:
                return True
    return False


def _owner_id(value: Any) -> str | None:
    try:
        return id_text(value)
    except InvalidInput:
        return None


def _read_without(
    payload: Payload[Any], marks: Sequence[Mark], data: bytes, revision: int
) -> Event:
    try:
        event: Event = payload.read(
            data, revision, partial(_put_replacements, marks) if marks else None
        )
    except ValidationError:  # A field with a serializer of its own may not take plain JSON.
        event = payload.read(data, revision)
    for mark in marks:
        if mark.field in event.model_fields_set and vars(event)[mark.field] != mark.replacement:
            vars(event)[mark.field] = deepcopy(mark.replacement)
    return event


def _put_replacements(marks: Sequence[Mark], members: dict[str, Any]) -> None:
    for mark in marks:
        if present := [name for name in mark.inputs if name in members]:
            members.update(dict.fromkeys([mark.member, *present], mark.stored))
