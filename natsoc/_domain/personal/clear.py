"""Finding the marked values that a stored payload has in the clear.

This happens when a field is marked after its event was written. An upcast or a validator may since
have renamed or reshaped the value. It may also make a value up, and then nothing is on disk. To
tell these apart, each stored member is changed a little, to see whether the value changes with it.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from string import ascii_letters, digits
from typing import Any

from pydantic_core import from_json, to_json

from natsoc._domain.personal.marks import Mark
from natsoc._domain.personal.texts import resembles, texts_in
from natsoc._domain.values.payload import Payload

_EMPTY: tuple[object, ...] = (None, "", [], {})
_NEIGHBOURS = str.maketrans(
    digits + ascii_letters, "1212345678" + ascii_letters[1:] + ascii_letters[0]
)


def find_clear(
    payload: Payload[Any],
    marks: Sequence[Mark],
    data: bytes,
    revision: int,
    marked: Collection[str],
) -> list[Mark]:
    """The marks for which `data` has a value.

    `marked` names the members that were marked when it was written, which hold only replacements.
    """
    stored = from_json(data)
    unmarked = [name for name in stored if name not in marked]
    clear = []
    for mark in marks:
        field = _StoredField(payload, mark, revision)
        try:
            value = field.value_in(stored)
        except Exception:  # An upcast may not take an old replacement.
            value = _member(mark, stored)
        if value in _EMPTY or value == mark.stored:
            continue
        is_as_stored = any(name in mark.inputs and stored[name] == value for name in unmarked)
        if is_as_stored or any(field.comes_from(name, stored, value) for name in unmarked):
            clear.append(mark)
    return clear


@dataclass(frozen=True, slots=True)
class _StoredField:
    """Works out what one marked field would be, from the members of a stored payload."""

    payload: Payload[Any]
    mark: Mark
    revision: int

    def value_in(self, members: dict[str, Any]) -> object:
        payload = self.payload
        if self.revision < payload.revision:
            members = payload.cls.upcast(deepcopy(members), self.revision)
        value = _member(self.mark, members)
        if value is None and payload.runs_own_code:  # A validator may take it from an old name.
            with suppress(Exception):
                event = payload.read_plainly(to_json(members))
                if self.mark.field in event.model_fields_set:
                    return from_json(payload.to_json(event)).get(self.mark.member)
        return value

    def comes_from(self, name: str, stored: dict[str, Any], value: object) -> bool:
        """Whether the field's `value` changes with the stored member `name`."""
        for how_many in (1, 0):
            try:
                if self.value_in(stored | {name: _nudged(stored[name], how_many)}) != value:
                    return True
            except Exception:
                if resembles(value, list(texts_in(stored[name]))):
                    return True
        return False


def _member(mark: Mark, members: dict[str, Any]) -> object:
    return next((members[name] for name in mark.inputs if name in members), None)


def _nudged(value: object, how_many: int) -> object:
    """A different value of the same form.

    The last `how_many` characters of each text are changed; with 0, all of them are.
    """
    match value:
        case dict():
            return {name: _nudged(part, how_many) for name, part in value.items()}
        case list():
            return [_nudged(part, how_many) for part in value]
        case bool():
            return not value
        case int() | float():
            return value + 1 if how_many else value * 2
        case str():
            end = value[-how_many:]
            changed = end.translate(_NEIGHBOURS)
            return value[:-how_many] + (changed if changed != end else "x")
    return value
