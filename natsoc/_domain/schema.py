"""What a type's pydantic schema tells in advance, so that most values need no closer look."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

SchemaNode = Mapping[str, Any]

_SCALARS = {"none", "bool", "int", "str", "bytes", "decimal", "date", "timedelta", "uuid", "enum"}
_FRAMES = {"literal", "nullable", "default", "tagged-union", "model", "model-fields", "model-field"}
_NORMALISED = _SCALARS | _FRAMES | {"tuple", "frozenset", "float", "list", "set", "dict"}
"""Schema types whose values validation turns into a plain type, which JSON gives back exactly."""


def doubtful_fields(cls: type[BaseModel]) -> tuple[str, ...]:
    """The fields that JSON can change in a way that `==` does not show, such as a time's zone."""
    return tuple(
        name
        for name, field in own_fields(cls).items()
        if not all(node["type"] in _NORMALISED and not _hides(node) for node in nodes(field))
    )


def types_in(cls: type[BaseModel]) -> frozenset[str]:
    """pydantic's names for the types at any depth, such as `decimal`."""
    return frozenset(node["type"] for node in nodes(cls.__pydantic_core_schema__))


def runs_own_code(cls: type[BaseModel]) -> bool:
    """Whether reading or writing the model calls application code that can see its values."""
    hooks = ("function", "post_init", "custom_init", "default_factory_takes_data")
    return any(node.get(hook) for node in nodes(cls.__pydantic_core_schema__) for hook in hooks)


def input_names(cls: type[BaseModel], field: str) -> list[str]:
    """The members of its input in which a model looks for a field, in the order it tries them."""
    paths = alias_paths(own_fields(cls)[field])
    if not paths:
        return [field]
    config = cls.model_config
    names = [path[0] for path in paths] if config.get("validate_by_alias", True) else []
    by_name = config.get("populate_by_name") or config.get("validate_by_name")
    return [*names, field] if by_name else names


def alias_paths(field: SchemaNode) -> list[list[Any]]:
    """A field's aliases, each as a path. pydantic stores a name, a path, or a list of paths."""
    alias = field.get("validation_alias")
    if alias is None:
        return []
    if isinstance(alias, str):
        return [[alias]]
    return list(alias) if isinstance(alias[0], list) else [alias]


def model_node(cls: type[BaseModel]) -> SchemaNode:
    return next(node for node in nodes(cls.__pydantic_core_schema__) if node.get("cls") is cls)


def own_fields(cls: type[BaseModel]) -> Mapping[str, SchemaNode]:
    fields: Mapping[str, SchemaNode] = next(
        node["fields"] for node in nodes(model_node(cls)) if "fields" in node
    )
    return fields


def _hides(node: SchemaNode) -> bool:
    """Whether a value of this schema can hold data outside its stored fields."""
    has_extras = node["type"] == "model" and node["cls"].model_config.get("extra") == "allow"
    unstored = node.get("serialization_exclude") or node.get("init") is False
    return bool(has_extras or unstored or node.get("post_init"))


def nodes(schema: Any) -> Iterator[SchemaNode]:
    """A schema, and every schema within it."""
    if isinstance(schema, Mapping):
        if isinstance(schema.get("type"), str):
            yield schema
            schema = [part for key, part in schema.items() if key not in ("default", "metadata")]
        else:
            schema = list(schema.values())
    if isinstance(schema, list | tuple):
        for part in schema:
            yield from nodes(part)
