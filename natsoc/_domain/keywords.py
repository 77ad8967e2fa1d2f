"""Refusing a keyword that an event's constructor would silently drop.

pydantic ignores unknown keywords, so a misspelt optional field would be lost without a word. A
keyword is accepted if the class declares it. A model validator can also use one that is not
declared, so for such a class the event is built with and without the keyword, to see whether it
makes a difference.
"""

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
    """A validator that turns the check off while pydantic reads through a class's `__init__`."""
    token = _is_reading.set(True)
    try:
        return validate(data)
    finally:
        _is_reading.reset(token)


def own_inits(cls: type[BaseModel]) -> list[Callable[..., None]]:
    """The `__init__` methods that the application has written for the class and its bases."""
    bases = cls.__mro__[: cls.__mro__.index(BaseModel)]
    inits = [vars(base)["__init__"] for base in bases if "__init__" in vars(base)]
    return [init for init in inits if not hasattr(init, "__pydantic_base_init__")]


def check_keywords(
    cls: type[BaseModel], known: set[str], keywords: Mapping[str, Any], build: Build
) -> None:
    """Raise for a keyword that the class does not use.

    `known` is the class's own set of accepted keywords, which this function fills.
    """
    # Four frames up is the constructor's caller, whose locals may resolve a forward reference.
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
    """The names of the class's fields, their aliases, and the parameters of its own `__init__`.

    Computed fields count too, so that an event can be made from another's `model_dump()`.
    """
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
    """Whether a model validator uses the keyword `name`.

    A validator can look the keyword up by name, which `_Watched` notices. Or it can go through all
    keywords, and then the event differs without this one.
    """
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
    # A field that differs between two equal calls, such as a time, proves nothing.
    steady = [field for field in without if without[field] == again.get(field)]
    return given.keys() != without.keys() or any(given[each] != without[each] for each in steady)


def _given_fields(build: Build, keywords: Mapping[str, Any]) -> dict[str, Any] | None:
    """The fields that these keywords set, or `None` if no event can be made from them."""
    try:
        event = build(**{name: _spare(value) for name, value in keywords.items()})
    except Exception:
        return None
    return {name: getattr(event, name) for name in event.model_fields_set}


def _spare(value: Any) -> Any:
    """A copy for a trial, which must not use up or change what the real event is made from."""
    if isinstance(value, Iterator):
        return iter(())
    try:
        return deepcopy(value)
    except Exception:
        return value
