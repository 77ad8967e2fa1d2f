"""Reading an event as an erasure leaves it, and finding who owns its marked values.

A value that was stored before its field was marked, or before the mark got its present owner, is
under no key of that owner. Destroying keys cannot erase it, so it is hidden as the event is read.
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
    """Read an event with today's replacements in the fields of the `erased` owners."""
    owners = find_owners(payload, marks, data, revision, id)
    hidden = [mark for mark in marks if owners[mark.field] in erased]
    return _read_without(payload, hidden, data, revision)


def find_owners(
    payload: Payload[Any], marks: Sequence[Mark], data: bytes, revision: int, id: str
) -> dict[str, str | None]:
    """The owner of each marked field. `id` is the aggregate's full id."""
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
    """The marks whose owner has no key in the event, as after a change of a mark's `owner=`."""
    owners = find_owners(payload, marks, data, revision, id)
    members = from_json(data)
    if revision < payload.revision:
        members = payload.cls.upcast(members, revision)
    present = [mark for mark in marks if any(name in members for name in mark.inputs)]
    return [mark for mark in present if owners[mark.field] not in (None, *encrypted_for)]


def is_plainly_owned(mark: Mark, data: bytes, id: str, owners: Collection[str]) -> bool:
    """Whether the raw JSON shows that the mark's owner is one of `owners`.

    This spares most events a parse. If it returns false, `find_misfiled` has to decide.
    """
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
    """Read an event with the replacements in the fields of these marks."""
    try:
        change = partial(_put_replacements, marks) if marks else None
        event: Event = payload.read(data, revision, change)
    except ValidationError:  # A field with a serializer of its own may not take plain JSON.
        event = payload.read(data, revision)
    for mark in marks:
        if mark.field in event.model_fields_set and vars(event)[mark.field] != mark.replacement:
            vars(event)[mark.field] = deepcopy(mark.replacement)
    return event


def _put_replacements(marks: Sequence[Mark], members: dict[str, Any]) -> None:
    for mark in marks:
        present = [name for name in mark.inputs if name in members]
        if present:
            members.update(dict.fromkeys([mark.member, *present], mark.stored))
