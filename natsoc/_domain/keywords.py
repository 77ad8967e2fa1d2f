"""Refusing a keyword that an event's constructor would pass over."""

from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from copy import deepcopy
from difflib import get_close_matches
from inspect import signature
from typing import Any

from pydantic import BaseModel

from natsoc._domain.schema import input_names, own_fields
from natsoc._errors import InvalidInput

_is_reading: ContextVar[bool] = ContextVar("natsoc_is_reading", default=False)

Build = Callable[..., BaseModel]


def read_leniently(cls: type[BaseModel], data: Any, validate: Callable[[Any], Any]) -> Any:
    """A validator for a class with its own `__init__`, to which pydantic gives what it reads."""
    token = _is_reading.set(True)
    try:
        return validate(data)
    finally:
        _is_reading.reset(token)


def own_inits(cls: type[BaseModel]) -> list[Callable[..., None]]:
    """The `__init__` methods that the application has given it."""
    bases = cls.__mro__[: cls.__mro__.index(BaseModel)]
    inits = [vars(base)["__init__"] for base in bases if "__init__" in vars(base)]
    return [init for init in inits if not hasattr(init, "__pydantic_base_init__")]


def check_keywords(
    cls: type[BaseModel], known: set[str], keywords: Mapping[str, Any], build: Build
) -> None:
    """`known` has those that the class is known to use. Any others that it uses are added."""
    # At that depth is the constructor's caller, whose local names may be the missing ones.
    if cls.model_rebuild(raise_errors=False, _parent_namespace_depth=4) is False:
        return  # pydantic says what is undefined.
    if cls.model_config.get("extra") in ("allow", "forbid"):
        return
    if cls.__pydantic_custom_init__ and _is_reading.get():
        return
    if not known:
        known.update(_declared(cls))
    for name in [name for name in keywords if name not in known]:
        if not _is_used(cls, name, keywords, build):
            similar = get_close_matches(name, known, n=1)
            cure = f"did you mean {similar[0]}?" if similar else "leave it out"
            raise InvalidInput(f"{cls.__name__} takes no {name!r:.80}; {cure}")
        known.add(name)


def _declared(cls: type[BaseModel]) -> set[str]:
    """Computed fields count, so that an event can be made from another's `model_dump()`."""
    names: set[str] = set()
    for name, computed in cls.model_computed_fields.items():
        names.update([name, computed.alias or name])
    for name in own_fields(cls):
        names.update(input_names(cls, name))
    for init in own_inits(cls):
        _, *parameters = signature(init).parameters.values()
        names.update(each.name for each in parameters if each.kind is not each.VAR_KEYWORD)
    return names


class _Watched(str):
    """A key that notices when it is looked up."""

    was_found = False
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        is_equal = str.__eq__(self, other) is True
        self.was_found |= is_equal
        return is_equal


def _is_used(cls: type[BaseModel], name: str, keywords: Mapping[str, Any], build: Build) -> bool:
    """Code that sees all keywords can look one up by its name, or go through them all."""
    validators = cls.__pydantic_decorators__
    if not (validators.model_validators or validators.root_validators):
        return False
    others = {other: value for other, value in keywords.items() if other != name}
    watched = _Watched(name)
    given = _given_fields(build, {**others, watched: keywords[name]})
    if watched.was_found:
        return True
    without = _given_fields(build, others)
    again = _given_fields(build, others)
    if given is None or without is None or again is None:
        return (given is None) != (without is None)
    steady = [field for field in without if without[field] == again.get(field)]
    return given.keys() != without.keys() or any(given[each] != without[each] for each in steady)


def _given_fields(build: Build, keywords: Mapping[str, Any]) -> dict[str, Any] | None:
    """`None` if it cannot be made."""
    try:
        event = build(**{name: _spare(value) for name, value in keywords.items()})
    except Exception:
        return None
    return {name: getattr(event, name) for name in event.model_fields_set}


def _spare(value: Any) -> Any:
    """An experiment must not use up or change what the real event is made from."""
    if isinstance(value, Iterator):
        return iter(())
    try:
        return deepcopy(value)
    except Exception:
        return value
