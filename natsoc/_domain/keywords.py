"""Refusing a keyword that an event's constructor would pass over."""

from collections.abc import Mapping
from difflib import get_close_matches
from inspect import signature
from typing import Any

from pydantic import BaseModel

from natsoc._domain.schema import input_names, own_fields
from natsoc._errors import InvalidInput


def check_keywords(
    cls: type[BaseModel], known: set[str], arguments: tuple[Any, ...], keywords: Mapping[str, Any]
) -> None:
    """`known` has those that the class is known to use. Any others that it uses are added."""
    if cls.model_config.get("extra") in ("allow", "forbid"):
        return
    if not cls.__pydantic_complete__ and not cls.model_rebuild(raise_errors=False):
        return  # pydantic says what is undefined.
    if not known:
        known.update(_declared(cls))
    for name in keywords.keys() - known:
        if not _has_effect(cls, name, arguments, keywords):
            similar = get_close_matches(name, known, n=1)
            cure = f"did you mean {similar[0]}?" if similar else "leave it out"
            raise InvalidInput(f"{cls.__name__} takes no {name!r:.80}; {cure}")
        known.add(name)


def _declared(cls: type[BaseModel]) -> set[str]:
    """Computed fields count, so that an event can be made from another's `model_dump()`."""
    names = set(cls.model_computed_fields)
    for name in own_fields(cls):
        names.update(input_names(cls, name))
    if cls.__pydantic_custom_init__:
        parameters = signature(cls.__init__).parameters.values()
        names.update(each.name for each in parameters if each.kind is not each.VAR_KEYWORD)
    return names


def _has_effect(
    cls: type[BaseModel], name: str, arguments: tuple[Any, ...], keywords: Mapping[str, Any]
) -> bool:
    """A validator of the whole model, or an `__init__`, can take names that are no field's."""
    validators = cls.__pydantic_decorators__
    if not (
        cls.__pydantic_custom_init__ or validators.model_validators or validators.root_validators
    ):
        return False
    others = {other: value for other, value in keywords.items() if other != name}
    given = _given_fields(cls, arguments, keywords)
    return given is not None and given != _given_fields(cls, arguments, others)


def _given_fields(
    cls: type[BaseModel], arguments: tuple[Any, ...], keywords: Mapping[str, Any]
) -> object:
    """`None` if it cannot be made."""
    event = object.__new__(cls)
    try:
        cls.__init__(event, *arguments, **keywords)
    except Exception:
        return None
    return {name: getattr(event, name) for name in event.model_fields_set}
