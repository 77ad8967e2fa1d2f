"""What a type's pydantic schema tells in advance, so that most values need no closer look."""

from collections.abc import Callable, Iterator, Mapping
from datetime import date, time
from typing import Any, NamedTuple

from pydantic import BaseModel

Node = Mapping[str, Any]

_SCALARS = {"none", "bool", "int", "str", "bytes", "decimal", "date", "timedelta", "uuid", "enum"}
_FRAMES = {"literal", "nullable", "default", "tagged-union", "model", "model-fields", "model-field"}
_NORMALISED = _SCALARS | _FRAMES | {"tuple", "frozenset", "float", "list", "set", "dict"}
"""Validation turns any value of these into the plain type, which JSON gives back."""
_CONSTANT = (None, list, dict, set, frozenset, tuple, str, int)


class FactoryDefault(NamedTuple):
    field: str
    factory: Callable[[], Any]
    keys: tuple[bytes, ...]
    """For a field of a nested type, each way to write its name in JSON. Else empty."""

    def varies(self) -> bool:
        """This calls the factory, so ask only once a read has had to call it."""
        try:
            value = self.factory()
            # A coarse clock gives the same answer twice, as a date or as seconds since 1970.
            is_seconds = type(value) in (int, float) and value > 10**9
            return is_seconds or isinstance(value, date | time) or bool(value != self.factory())
        except Exception:
            return True


def doubtful_fields(cls: type[BaseModel]) -> tuple[str, ...]:
    """The fields of a validated model that can lose something although they come back equal."""
    return tuple(
        name
        for name, field in own_fields(cls).items()
        if not all(node["type"] in _NORMALISED and not _hides(node) for node in nodes(field))
    )


def types_in(cls: type[BaseModel]) -> frozenset[str]:
    """pydantic's names for the types at any depth, such as `decimal`."""
    return frozenset(node["type"] for node in nodes(cls.__pydantic_core_schema__))


def factory_defaults(cls: type[BaseModel]) -> Iterator[FactoryDefault]:
    """The fields, at any depth, whose `default_factory` may not always give the same value."""
    own = own_fields(cls)
    for node in nodes(cls.__pydantic_core_schema__):
        fields = node.get("fields")
        if node["type"] == "dataclass-args":
            fields = {field["name"]: field for field in node["fields"]}
        for name, field in fields.items() if isinstance(fields, dict) else ():
            factory = field["schema"].get("default_factory")
            if factory not in _CONSTANT and not field["schema"].get("default_factory_takes_data"):
                names = (name, field.get("validation_alias"), field.get("serialization_alias"))
                keys = {f'"{each}"'.encode() for each in names if isinstance(each, str)}
                yield FactoryDefault(name, factory, () if fields is own else tuple(keys))


def model_node(cls: type[BaseModel]) -> Node:
    return next(node for node in nodes(cls.__pydantic_core_schema__) if node.get("cls") is cls)


def own_fields(cls: type[BaseModel]) -> Mapping[str, Node]:
    fields: Mapping[str, Node] = next(n["fields"] for n in nodes(model_node(cls)) if "fields" in n)
    return fields


def _hides(node: Node) -> bool:
    """Whether it can hold something that is no stored field."""
    has_extras = node["type"] == "model" and node["cls"].model_config.get("extra") == "allow"
    unstored = node.get("serialization_exclude") or node.get("init") is False
    return bool(has_extras or unstored or node.get("post_init"))


def nodes(schema: Any) -> Iterator[Node]:
    """A schema, and every schema within it."""
    if isinstance(schema, Mapping):
        if isinstance(schema.get("type"), str):
            yield schema
            schema = [part for key, part in schema.items() if key not in ("default", "metadata")]
        else:
            schema = list(schema.values())
    for part in schema if isinstance(schema, list | tuple) else ():
        yield from nodes(part)
