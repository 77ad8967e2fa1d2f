"""Reading an event as an erasure leaves it, and finding the marked values that are in the clear.

A value is in the clear if its field was marked only after the event had been written. No key can
destroy it, so it is hidden as the event is read.
"""

from collections.abc import Collection, Iterator, Sequence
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

_EMPTY: tuple[object, ...] = (None, "", [], {})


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
    """By marked field. `id` is the aggregate's."""
    if not any(mark.owner for mark in marks):
        return {mark.field: id for mark in marks}
    event = _read_without(payload, marks, data, revision)
    return {
        mark.field: _owner_id(getattr(event, mark.owner)) if mark.owner else id for mark in marks
    }


def find_clear(
    payload: Payload[Any],
    marks: Sequence[Mark],
    data: bytes,
    revision: int,
    marked: Collection[str],
) -> list[Mark]:
    """Those that `data` has a value for. The members that were `marked` have only replacements."""
    stored = {name: value for name, value in from_json(data).items() if name not in marked}
    current = stored
    if revision < payload.revision:
        try:
            current = payload.cls.upcast(deepcopy(stored), revision)
        except Exception:  # It may need the members that were left out.
            current = stored
    clear = []
    for mark in marks:
        value = next((current[name] for name in mark.inputs if name in current), None)
        if value in _EMPTY or value == mark.stored:
            continue
        # An upcast may have made it up.
        if current is stored or _is_taken_from(value, stored):
            clear.append(mark)
    return clear


def _is_taken_from(value: object, stored: object) -> bool:
    texts = list(_texts_in(stored))
    return any(new in old or old in new for new in _texts_in(value) for old in texts)


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(part)
    elif value not in _EMPTY:
        yield str(value).casefold()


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
