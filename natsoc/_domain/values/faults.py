"""What is wrong with an event's data, in words that hold none of its values."""

from functools import cache

from pydantic import BaseModel, ValidationError

from natsoc._domain.schema import alias_paths, nodes

_FIELDS_SHOWN = 5


class Changed(ValueError):
    """A write or a read would change an event. The text names only fields and types."""


def describe_fault(error: BaseException, cls: type[BaseModel]) -> str:
    """Say what is wrong without quoting a value.

    In a path, `*` stands for whatever the class does not declare, such as an index or a dict's key.
    """
    if not isinstance(error, ValidationError):
        return str(error) if isinstance(error, Changed) else type(error).__name__
    declared = declared_names(cls)
    faults = set()
    for each in error.errors():
        path = ".".join(str(part) if part in declared else "*" for part in each["loc"])
        faults.add(f"{path}: {each['type']}" if path else each["type"])
    more = ", ..." if len(faults) > _FIELDS_SHOWN else ""
    return ", ".join(sorted(faults)[:_FIELDS_SHOWN]) + more


@cache
def declared_names(cls: type[BaseModel]) -> set[str]:
    """The names and aliases of the class's fields, at any depth."""
    names = []
    for node in nodes(cls.__pydantic_core_schema__):
        names += [node.get("name"), node.get("serialization_alias"), *node.get("fields", ())]
        names += [part for path in alias_paths(node) for part in path]
    return {name for name in names if isinstance(name, str)}
