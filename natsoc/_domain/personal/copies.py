"""Noticing that an event's class copies a marked value into a field that is not marked.

A validator, a serializer or a `default_factory` can do that, and no look at the class can tell. So
where a stored member resembles a marked value, the event is read with the value and without it. A
member that only happens to resemble it is the same both times.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic_core import from_json, to_json

from natsoc._domain.personal.marks import Mark
from natsoc._domain.personal.texts import resembles, texts_in
from natsoc._domain.values.payload import Payload
from natsoc._errors import InvalidInput

_LEFT_OUT = object()
_INVALID = object()


def refuse_copies(
    payload: Payload[Any], marks: Sequence[Mark], whole: Mapping[str, Any], clear: bytes
) -> None:
    """Raise if a marked value would also be stored in the clear.

    `whole` has the event's members with their real values, and `clear` is what would be stored.
    """
    values = [whole[mark.member] for mark in marks if whole[mark.member] != mark.stored]
    texts = list(texts_in(values))
    replaced = from_json(clear)
    marked = {mark.member for mark in marks}
    suspects = [name for name, value in replaced.items() if resembles(value, texts)]
    if not suspects:
        return
    for name in suspects:
        if name not in marked and _is_copy(payload, whole, replaced, name, texts):
            raise InvalidInput(
                f"{payload.cls.__name__} copies a Personal field into {name}, where it would be "
                "stored in the clear; mark that field too, make it a property, or if it is not "
                "personal, compute it outside the class"
            )
    for mark in marks:
        stored = replaced[mark.member]
        is_plain = mark.stored is not None or mark.replacement is None
        given = mark.stored if is_plain else stored
        as_read = _member_as_read(payload, replaced, mark.member, given)
        if as_read not in (stored, _INVALID) and resembles([stored, as_read], texts):
            raise InvalidInput(
                f"{payload.cls.__name__}.{mark.field} is Personal, but the class brings its value "
                "back in place of the replacement; keep that value in no other field or attribute"
            )


def _is_copy(
    payload: Payload[Any],
    whole: Mapping[str, Any],
    replaced: Mapping[str, Any],
    name: str,
    texts: Sequence[str],
) -> bool:
    for given in _as_given(replaced[name], texts):
        with_values = _member_as_read(payload, whole, name, given)
        without = _member_as_read(payload, replaced, name, given)
        if with_values not in (without, _INVALID) and resembles(with_values, texts):
            return True
    return False


def _as_given(value: object, texts: Sequence[str]) -> Iterator[object]:
    """What the caller may have given for a member, since a class may fill only what is blank."""
    yield value
    yield _LEFT_OUT
    for blank in (_LEFT_OUT, None, ""):
        yield _blanked(value, texts, blank)


def _blanked(value: object, texts: Sequence[str], blank: object) -> object:
    if isinstance(value, dict):
        members = {name: _blanked(part, texts, blank) for name, part in value.items()}
        return {name: part for name, part in members.items() if part is not _LEFT_OUT}
    if isinstance(value, list):
        parts = [_blanked(part, texts, blank) for part in value]
        return [part for part in parts if part is not _LEFT_OUT]
    return blank if resembles(value, texts) else value


def _member_as_read(
    payload: Payload[Any], members: Mapping[str, Any], name: str, given: object
) -> object:
    """Member `name` after a trial read in which it is `given`; `_INVALID` if that read fails."""
    members = {**members, name: given}
    data = to_json({each: value for each, value in members.items() if value is not _LEFT_OUT})
    try:
        return from_json(payload.to_json(payload.read_plainly(data))).get(name)
    except Exception:
        return _INVALID
